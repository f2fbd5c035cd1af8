// grouped_matmul: products that each have their own sizes, in few launches.
#include "ops/gemm/function.hpp"
#include "ops/gemm/matmul_entry.hpp"
#include "ops/table.hpp"

namespace kachel::detail::op {
namespace {

struct GroupedMatmul : MatmulSettings {
  ArrayList list_of_a = {};
  ArrayList list_of_b = {};
  ArrayList bias = {};  ///< In C++, single groups may lack theirs.
  ArrayList out = {};

  static constexpr std::string_view kName = "grouped_matmul";

  static Parameters parameters() {
    using Self = GroupedMatmul;
    return after({input("list_of_a", &Self::list_of_a), input("list_of_b", &Self::list_of_b),
                  input("bias", &Self::bias).optional(), output("out", &Self::out)});
  }

  Array bias_of(std::size_t group) const { return bias.empty() ? Array() : bias[group]; }

  void check_length(std::string_view name, const ArrayList& list) const {
    if (list.size() == list_of_a.size()) return;
    throw BadCall(
        fmt::format("{} has {} arrays and list_of_a {}. Give one for each group", name, list.size(), list_of_a.size()));
  }

  void check(Results& results) {
    if (out.empty()) out.resize(list_of_a.size());
    check_length("list_of_b", list_of_b);
    check_length("out", out);
    if (!bias.empty()) check_length("bias", bias);
    for (std::size_t i = 0; i < out.size(); ++i) {
      out[i].name = {"out", static_cast<int>(i)};
      check_rank(list_of_a[i].name, list_of_a[i], 2);
      check_rank(list_of_b[i].name, list_of_b[i], 2);
      check_product(results, list_of_a[i], list_of_b[i], bias_of(i), out[i]);
    }
  }

  void launch(Launcher& launcher) const {
    std::vector<Call> calls;
    calls.reserve(out.size());
    for (std::size_t i = 0; i < out.size(); ++i) {
      if (!has_no_elements(out[i].shape))
        calls.push_back(first_product(list_of_a[i], list_of_b[i], bias_of(i), out[i]));
    }
    launch_grouped(launcher, calls);
  }

  ExpectedRow reference(const Array& result, const Extents& index) const {
    const auto group = static_cast<std::size_t>(&result - out.data());
    return expected_row(list_of_a[group], list_of_b[group], bias_of(group), result, index);
  }

  double operations() const {
    double count = 0;
    for (std::size_t i = 0; i < list_of_a.size(); ++i) {
      count += 2 * static_cast<double>(count_elements(list_of_a[i].shape)) * static_cast<double>(list_of_b[i].shape[1]);
    }
    return count;
  }

  double error_bound() const {
    double bound = 0;
    for (std::size_t i = 0; i < out.size(); ++i) {
      bound = std::max(bound, bound_of_product(list_of_a[i], list_of_b[i], out[i]));
    }
    return bound;
  }

  /// The groups are aligned, so that they share one kernel.
  static GroupedMatmul sample(Sampler& draw) {
    GroupedMatmul call;
    for (std::int64_t groups = draw.is_large() ? draw.between(4, 16) : draw.between(1, 3); groups > 0; --groups) {
      const std::int64_t k = 8 * draw.extent({12, 64, 512, 8});
      call.list_of_a.push_back(Sampler::array(Type::bf16, {draw.extent({70, 64, 2048}), k}));
      call.list_of_b.push_back(Sampler::array(Type::bf16, {k, 8 * draw.extent({9, 64, 256, 8})}));
    }
    return call;
  }
};

}  // namespace

Operators grouped_matmul_operators() { return operators_of<GroupedMatmul>(); }

}  // namespace kachel::detail::op

void kachel::grouped_matmul(std::span<const Group> groups, const MatmulOptions& options) {
  if (options.bias) throw BadCall("options.bias is set, but groups differ in N. Give each group its own bias");
  if (options.batch.count != 1) {
    throw BadCall(fmt::format("options.batch.count is {}. Leave it at 1, and add more groups", options.batch.count));
  }
  if (detail::has_functions(options)) throw BadCall("options has a prologue or an epilogue. Use matmul for each group");
  detail::op::GroupedMatmul call{detail::op::MatmulSettings::of(options)};
  for (const Group& group : groups) {
    call.list_of_a.emplace_back(group.a);
    call.list_of_b.emplace_back(group.b);
    call.bias.emplace_back(group.bias);
    call.out.emplace_back(group.out);
  }
  detail::op::run_call(call, {.stream = options.stream, .config = options.config, .target = options.target});
}
