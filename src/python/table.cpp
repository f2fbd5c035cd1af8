// The table of operators as Python sees it: their parameters, the shapes of their results, and their sample calls.
#include "ops/table.hpp"

#include <fmt/format.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "op/verifier.hpp"
#include "op/workbench.hpp"
#include "python/arguments.hpp"
#include "python/bindings.hpp"

namespace kachel::detail::python {
namespace {

using namespace nb::literals;

/// These are in the order of op::Slot's alternatives.
constexpr std::array<const char*, std::variant_size_v<op::Slot>> kKinds{
    "array", "arrays",         "weight", "integer", "optional integer", "integers",
    "float", "optional float", "flag",   "text",    "optional type",    "choice"};
constexpr std::array kRoles{"value", "input", "output", "result", "updated"};

struct ParameterInfo {
  std::string_view name;
  std::string_view kind;
  std::string_view role;
  bool is_optional;
};

std::vector<ParameterInfo> parameters_of(const op::Operator& entry) {
  const op::OwnedCall call(entry);
  std::vector<ParameterInfo> all;
  for (const op::Parameter& parameter : entry.parameters()) {
    if (parameter.is_cpp_only) continue;
    all.push_back({parameter.name, parameter.is_named ? "named arrays" : kKinds.at(call[parameter].index()),
                   kRoles.at(static_cast<std::size_t>(parameter.role)), parameter.is_optional});
  }
  return all;
}

nb::object evaluate(const op::Formula& formula, const ArgumentReader& reader) {
  using Step = op::Formula::Step;
  if (formula.step == Step::constant) return nb::int_(formula.number);
  if (formula.step == Step::extent) return reader.source_of(*formula.array).attr("array").attr("shape")[formula.number];
  const nb::object left = evaluate(*formula.left, reader);
  const nb::object right = evaluate(*formula.right, reader);
  switch (formula.step) {
    case Step::add: return left + right;
    case Step::subtract: return left - right;
    case Step::multiply: return left * right;
    default: return left.floor_div(right);
  }
}

using NewResult = std::tuple<Type, nb::typed<nb::list, nb::any>, IntTuple>;

std::vector<NewResult> new_results(const op::Operator& entry, const nb::tuple& arguments) {
  const op::OwnedCall call(entry);
  const ArgumentReader reader(call, arguments);
  op::ShapeTrace trace;
  op::check_arguments(call, &trace);
  std::vector<NewResult> results;
  call.for_each_array([&](const op::Parameter&, const op::Array& array) {
    const auto traced = std::ranges::find(trace.results, &array, &op::ShapeTrace::Result::array);
    if (traced == trace.results.end()) return;
    nb::typed<nb::list, nb::any> shape;
    for (const op::Size& size : traced->shape) {
      shape.append(size.formula == nullptr ? nb::int_(size.value) : evaluate(*size.formula, reader));
    }
    results.emplace_back(array.type, shape, to_tuple(traced->order));
  });
  return results;
}

/// Turns the arguments of a sample into Python's, with arrays of a framework that hold random values.
class SampleWriter {
 public:
  SampleWriter(const op::CallRef& call, Framework& framework, Device device, std::uint64_t seed, bool small_integers)
      : call_(call), framework_(framework), device_(device), seed_(seed), small_integers_(small_integers) {}

  nb::object operator()(op::Array* array) { return *array ? filled(*array) : nb::none(); }
  nb::object operator()(op::WeightArgument* weight) { return nb::cast(weight->info); }
  nb::object operator()(Extents* values) { return to_tuple(*values); }

  nb::object operator()(op::ArrayList* arrays) {
    nb::list list;
    for (const op::Array& array : *arrays) list.append(filled(array));
    return list;
  }

  nb::object operator()(std::optional<Type>* type) { return *type ? nb::cast(name_of(**type)) : nb::none(); }

  nb::object operator()(const op::Choice& choice) {
    const std::string_view name = choice.names[*choice.value];
    return name == "none" ? nb::none() : nb::cast(name);
  }

  template <class Value>
  nb::object operator()(Value* value) {
    return nb::cast(*value);
  }

  template <class Value>
  nb::object operator()(std::optional<Value>* value) {
    return *value ? nb::cast(**value) : nb::none();
  }

 private:
  nb::object filled(const op::Array& input) {
    Tensor tensor(nullptr, input.type, device_, input.shape, input.strides);
    nb::object array = framework_.allocate(tensor);
    std::vector<char> values(region_of(tensor).bytes);
    op::fill_input(call_, input, {values.data(), tensor.type, {}, tensor.shape, tensor.strides},
                   op::random_bits(seed_, -++arrays_), small_integers_);
    if (!values.empty())
      target_for(device_).upload(tensor.data, values.data(), values.size(), framework_.stream(device_));
    return array;
  }

  const op::CallRef& call_;
  Framework& framework_;
  Device device_;
  std::uint64_t seed_;
  bool small_integers_;
  int arrays_ = 0;
};

nb::typed<nb::list, nb::any> sample(const op::Operator& entry, std::uint64_t seed, nb::handle like, bool large,
                                    bool small_integers) {
  const op::OwnedCall call = op::OwnedCall::sample(entry, seed, large ? op::SampleSize::large : op::SampleSize::small);
  Framework& framework = framework_of("like", like);
  Tensor model;
  framework.read("like", like, model);
  SampleWriter writer(call, framework, model.device, seed, small_integers);
  nb::typed<nb::list, nb::any> arguments;
  for (const op::Parameter& parameter : entry.parameters()) {
    if (!is_passed(parameter)) continue;
    const std::span<op::Array> arrays = call.arrays_of(parameter);
    const bool is_left_out = arrays.empty() && (parameter.is_optional || parameter.is_written());
    nb::object argument = is_left_out ? nb::none() : std::visit(writer, call[parameter]);
    if (parameter.is_named) {
      const nb::dict named;
      for (std::size_t i = 0; i < arrays.size(); ++i) named[nb::cast(arrays[i].name.base)] = argument[i];
      argument = named;
    }
    arguments.append(argument);
  }
  return arguments;
}

std::string find_fault(const op::Operator& entry, const nb::tuple& arguments,
                       const nb::typed<nb::list, nb::any>& results, bool exact) {
  const op::OwnedCall call(entry);
  ArgumentReader reader(call, arguments);
  const Device device = op::check_arguments(call);
  const op::Verifier verifier = [&] {
    const nb::gil_scoped_release without_gil;
    return op::Verifier(call, op::target_of(call, device, {}));
  }();
  std::size_t next = 0;
  call.for_each_array([&](const op::Parameter& parameter, op::Array& array) {
    if (!parameter.is_written()) return;
    if (parameter.is_returned() && !array.is_fresh()) {
      throw BadCall("out is given, and its old values are gone. Leave it out");
    }
    if (next == results.size()) {
      throw BadCall(fmt::format("results has {} arrays, and none for {}. Give each that the call writes", next,
                                array.name.text()));
    }
    const Tensor described = array;
    reader.read_again(array, results[next++]);
    check_shape(array.name, array, described.shape, "the result's shape");
  });
  const nb::gil_scoped_release without_gil;
  return verifier.verify(call, exact).failure;
}

std::pair<double, double> work_of(const op::Operator& entry, const nb::tuple& arguments) {
  const op::OwnedCall call(entry);
  const ArgumentReader reader(call, arguments);
  op::check_arguments(call);
  return {entry.operations(call.arguments()), op::bytes_moved(call)};
}

std::size_t count_launches(const op::Operator& entry, const nb::tuple& arguments) {
  const op::OwnedCall call(entry);
  const ArgumentReader reader(call, arguments);
  return op::rehearse(call, {}).steps.size();
}

}  // namespace

void bind_table(nb::module_& module) {
  nb::class_<ParameterInfo>(module, "Parameter")
      .def_ro("name", &ParameterInfo::name)
      .def_ro("kind", &ParameterInfo::kind)
      .def_ro("role", &ParameterInfo::role, "An \"output\" may be given as out, and a \"result\" is never passed.")
      .def_ro("is_optional", &ParameterInfo::is_optional);
  nb::class_<op::Operator>(module, "Operator")
      .def_prop_ro("name", &op::Operator::name)
      .def_prop_ro("parameters", &parameters_of)
      .def("new_results", &new_results, "arguments"_a,
           "Checks a call whose arrays are Views, and gives the type, the shape and the order in memory of each result "
           "that it allocates. A shape is made of the entries of each `view.array.shape`, which may be symbolic.")
      .def(
          "sample", &sample, "seed"_a, "like"_a, "large"_a = false, "small_integers"_a = false,
          "Draws the arguments of a call, with arrays of the framework and the device of `like`. A weight comes as its "
          "WeightInfo, for the caller to pack.")
      .def(
          "find_fault", &find_fault, "arguments"_a, "results"_a, "exact"_a = false,
          "Holds a flat list of the results of a call without out against the fp64 reference. Names the first wrong "
          "element, or returns an empty string. An array that the call updates counts as a result, and `arguments` has "
          "its old values.")
      .def("launches", &count_launches, "arguments"_a, "How many kernels the call launches, with no arrays staged.")
      .def("work", &work_of, "arguments"_a, "The call's arithmetic operations, and the bytes that it must move.");
  module.def("operators", &op::all_operators, nb::rv_policy::reference);
}

}  // namespace kachel::detail::python
