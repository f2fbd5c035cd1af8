#include "op/own_kernel.hpp"

#include <fmt/format.h>

#include <cstring>

#include "op/declared_array.hpp"
#include "runtime/compile_for.hpp"
#include "runtime/launch_options.hpp"
#include "sim/checked_scope.hpp"

namespace kachel::detail::op {
namespace {

Declaration declaration_in(std::string_view binary) {
  Declaration declaration;
  const std::size_t start = binary.find({reinterpret_cast<const char*>(declaration.mark), sizeof declaration.mark});
  if (start == std::string_view::npos || binary.size() - start < sizeof declaration) {
    throw Error("the compiled kernel lacks the declaration of its Arguments");
  }
  std::memcpy(&declaration, binary.data() + start, sizeof declaration);
  return declaration;
}

/// A call is a run of these, one for each parameter, which uses the member of its own kind.
struct OwnArgument {
  Array array;
  std::int64_t integer = 0;
  float real = 0;
  bool flag = false;
};

Parameter parameter_for(std::string_view name, const Declared& declared) {
  switch (declared.kind) {
    case Declared::Kind::array:
    case Declared::Kind::map:
      return declared.written ? updated(name, &OwnArgument::array) : input(name, &OwnArgument::array);
    case Declared::Kind::signed_integer:
    case Declared::Kind::unsigned_integer: return value(name, &OwnArgument::integer);
    case Declared::Kind::real: return value(name, &OwnArgument::real);
    case Declared::Kind::flag: return value(name, &OwnArgument::flag);
    default:
      throw BadCall(
          fmt::format("the kernel's argument {} has a type that a call cannot be checked against. Declare it as "
                      "InArray, OutArray, InMap, OutMap, int, long, u32, float or bool",
                      name));
  }
}

Parameters own_parameters(std::span<const std::string> names, const Declaration& declaration) {
  Parameters all;
  for (int i = 0; i < declaration.count; ++i) all.push_back(parameter_for(names[i], declaration.members[i]));
  if (std::ranges::none_of(all, &Parameter::is_written)) {
    throw BadCall("the kernel's Arguments have nothing that it may write. Declare a result as OutArray or OutMap");
  }
  for (const char* name : {"blocks", "cluster", "shared_bytes"}) all.push_back(value(name, &OwnArgument::integer));
  for (const char* name : {"overlap", "persistent"}) all.push_back(value(name, &OwnArgument::flag));
  for (std::size_t i = 0; i < all.size(); ++i) all[i].offset += static_cast<std::ptrdiff_t>(i * sizeof(OwnArgument));
  return all;
}

LaunchOptions launch_options_in(const OwnArgument* options) {
  return {.blocks = options[0].integer,
          .cluster = static_cast<int>(options[1].integer),
          .shared_bytes = static_cast<int>(options[2].integer),
          .overlap = options[3].flag,
          .persistent = options[4].flag};
}

template <class Integer>
void check_fits(std::string_view name, std::int64_t number) {
  if (std::in_range<Integer>(number)) return;
  throw BadCall(fmt::format("{} is {}, but must be from {} to {}", name, number, std::numeric_limits<Integer>::min(),
                            std::numeric_limits<Integer>::max()));
}

void check_argument(std::string_view name, const OwnArgument& argument, const Declared& declared) {
  if (argument.array) check_declared_form(name, argument.array, declared);
  if (declared.kind == Declared::Kind::unsigned_integer) check_fits<u32>(name, argument.integer);
  if (declared.kind == Declared::Kind::signed_integer && declared.number_bytes == 4) {
    check_fits<int>(name, argument.integer);
  }
}

/// Every target is little-endian, so a narrower integer is the start of a wider one.
void write_argument(const OwnArgument& argument, const Declared& declared, void* member) {
  if (argument.array) return write_declared_array(argument.array.name, argument.array, declared, member);
  const void* number = &argument.integer;
  if (declared.kind == Declared::Kind::real) number = &argument.real;
  if (declared.kind == Declared::Kind::flag) number = &argument.flag;
  std::memcpy(member, number, declared.number_bytes);
}

class OwnPlan final : public AnyPlan {
 public:
  explicit OwnPlan(const KernelSource& source) : source_(source) {}

  bool is_tuned() const override { return false; }
  std::string config_text() const override { return {}; }
  KernelSource source(std::string_view /*text*/) const override { return source_; }
  std::optional<TuningProblem> tuning(const Hardware& /*hardware*/, std::string_view /*constraints*/,
                                      std::string_view /*text*/) const override {
    return std::nullopt;
  }

 private:
  const KernelSource& source_;
};

class OwnOperator final : public Operator {
 public:
  OwnOperator(const KernelSource& source, std::span<const std::string> names, const Declaration& declaration,
              const Target& target)
      : Operator(source.name, own_parameters(names, declaration)),
        plan_(source),
        declaration_(declaration),
        target_(target) {}

  std::shared_ptr<void> copy(const void* call) const override {
    const auto arguments = std::make_shared<std::vector<OwnArgument>>(parameters().size());
    if (call != nullptr) std::copy_n(of(call), arguments->size(), arguments->begin());
    return {arguments, arguments->data()};
  }
  void with_new_call(const std::function<void(void*)>& body) const override { body(copy(nullptr).get()); }

  void check(void* call, Results& /*results*/) const override {
    const int count = declaration_.count;
    for (int i = 0; i < count; ++i) check_argument(parameters()[i].name, of(call)[i], declaration_.members[i]);
    for (const int i : {count + 1, count + 2}) check_fits<int>(parameters()[i].name, of(call)[i].integer);
  }

  void launch(const void* call, Launcher& launcher) const override {
    const Launch shape = checked_launch({declaration_.threads, declaration_.blocks_per_sm, declaration_.shared_bytes},
                                        launch_options_in(of(call) + declaration_.count), target_);
    alignas(TensorMap) std::array<char, Declaration::kMostBytes> arguments = {};
    for (int i = 0; i < declaration_.count; ++i) {
      write_argument(of(call)[i], declaration_.members[i], arguments.data() + declaration_.members[i].offset);
    }
    const sim::CheckedScope checked;
    launcher.launch(plan_, {shape.blocks, shape.threads, shape.cluster, shape.shared_bytes, shape.overlap}, arguments);
  }

  // The rest serves the tuner and the verifier, which know nothing of what such a kernel computes.
  void check_constraints(std::string_view /*constraints*/) const override {}
  std::shared_ptr<void> sample(Sampler& /*sampler*/) const override { throw Error("a user's kernel has no samples"); }
  ExpectedRow reference(const void* /*call*/, const Array& /*result*/, const Extents& /*index*/) const override {
    throw Error("a user's kernel has no reference");
  }
  double operations(const void* /*call*/) const override { return 0; }
  std::optional<double> error_bound(const void* /*call*/) const override { return std::nullopt; }
  std::optional<double> sample_value(const void* /*call*/, const Array& /*input*/, std::int64_t /*index*/,
                                     double /*uniform*/) const override {
    return std::nullopt;
  }
  std::vector<KernelSource> kernels_for_other_sizes(const void* /*call*/, const Hardware& /*hardware*/,
                                                    std::string_view /*constraints*/) const override {
    return {};
  }

 private:
  static const OwnArgument* of(const void* call) { return static_cast<const OwnArgument*>(call); }

  OwnPlan plan_;
  Declaration declaration_;
  const Target& target_;
};

}  // namespace

const Operator& OwnKernel::operator_on(const Target& target) {
  return *operators_.get(&target, [&] {
    const Declaration declaration = declaration_in(binary_for(target, source_));
    if (std::cmp_not_equal(declaration.count, names_.size())) throw Error("the kernel's members and names differ");
    return std::make_unique<OwnOperator>(source_, names_, declaration, target);
  });
}

}  // namespace kachel::detail::op
