// The one way from Python to an operator: read the arguments, check, allocate the results, launch.
#include <nanobind/stl/string_view.h>

#include "op/merge.hpp"
#include "ops/table.hpp"
#include "python/arguments.hpp"
#include "python/bindings.hpp"

namespace kachel::detail::python {
namespace {

using namespace nb::literals;

/// While this is set, a call compiles its kernels and adds their number here, and launches nothing.
thread_local int* warmed_kernels = nullptr;

class PythonCall {
 public:
  PythonCall(const op::CallRef& call, const nb::tuple& arguments) : call_(call), reader_(call, arguments) {}

  nb::object run(std::string_view config) {
    const Device device = op::check_arguments(call_);
    op::check_addresses(call_);
    if (reader_.framework() == nullptr) {
      call_.entry().check_constraints(config);
      return gather_results();
    }
    nb::object results = gather_results();
    if (warmed_kernels != nullptr) {
      const nb::gil_scoped_release without_gil;
      *warmed_kernels += op::warm_up_call(call_, {.config = config});
    } else {
      launch(device, config);
    }
    return results;
  }

 private:
  Framework& framework() const {
    if (reader_.framework() == nullptr) throw nb::type_error("the call has no array of a framework to take after");
    return *reader_.framework();
  }

  nb::object result_for(op::Array& array) {
    return array.is_fresh() ? framework().allocate(array) : nb::borrow(reader_.source_of(array));
  }

  nb::object result_for(const op::Parameter& parameter) {
    const op::Slot slot = call_[parameter];
    if (const auto* array = std::get_if<op::Array*>(&slot)) return result_for(**array);
    nb::list list;
    for (op::Array& array : *std::get<op::ArrayList*>(slot)) list.append(result_for(array));
    return list;
  }

  /// Several results come as a tuple, and none as None.
  nb::object gather_results() {
    const op::Parameters& parameters = call_.entry().parameters();
    const auto count = std::ranges::count_if(parameters, &op::Parameter::is_returned);
    if (count == 0) return nb::none();
    if (count == 1) return result_for(*std::ranges::find_if(parameters, &op::Parameter::is_returned));
    nb::object results = nb::steal(PyTuple_New(count));
    Py_ssize_t index = 0;
    for (const op::Parameter& parameter : parameters) {
      if (parameter.is_returned()) PyTuple_SetItem(results.ptr(), index++, result_for(parameter).release().ptr());
    }
    return results;
  }

  /// A copy and one launch are far quicker than a launch for each step of the leading dimensions.
  void stage(const op::Parameter& parameter, op::Array& array) {
    if (parameter.is_written()) {
      array.strides = dense_strides(array.shape);
      staged_outputs_.emplace_back(reader_.source_of(array), framework().allocate(array));
    } else {
      reader_.read_again(array, framework().python().attr("contiguous")(reader_.source_of(array)));
    }
  }

  void* allocate_scratch(Device device, std::size_t bytes) {
    const nb::gil_scoped_acquire gil;
    Tensor memory(nullptr, Type::uint8, device, {static_cast<std::int64_t>(bytes)});
    scratch_.push_back(framework().allocate(memory));
    return memory.data;
  }

  void launch(Device device, std::string_view config) {
    bool has_given_results = false;
    call_.for_each_array([&](const op::Parameter& parameter, op::Array& array) {
      if (array.is_fresh()) return;
      has_given_results = has_given_results || parameter.is_written();
      if (parameter.is_by_rows && array.rank() > 2 && !op::as_one_matrix(array)) stage(parameter, array);
    });
    const op::RunOptions options{
        .stream = framework().stream(device), .config = config, .allocate = [this, device](std::size_t bytes) {
          return allocate_scratch(device, bytes);
        }};
    {
      const nb::gil_scoped_release without_gil;
      op::launch_checked(call_, op::target_of(call_, device, {}), options);
    }
    // The scratch and the copies go back to the allocator with this object, which is safe once the work is in order.
    framework().finish(device);
    for (const auto& [out, dense] : staged_outputs_) framework().python().attr("assign")(out, dense);
    if (!has_given_results) return;
    call_.for_each_array([&](const op::Parameter& parameter, const op::Array& array) {
      if (parameter.is_written() && !array.is_fresh()) framework().mark_written(reader_.source_of(array));
    });
  }

  op::CallRef call_;
  ArgumentReader reader_;
  std::vector<std::pair<nb::handle, nb::object>> staged_outputs_;
  std::vector<nb::object> scratch_;
};

nb::any run(const op::Operator& entry, const nb::tuple& arguments, std::string_view config) {
  nb::object results;
  const auto body = [&](void* call) { results = PythonCall({entry, call}, arguments).run(config); };
  entry.with_new_call(std::cref(body));
  return nb::steal<nb::any>(results.release());
}

int warm_up_calls(const nb::typed<nb::callable, nb::object()>& calls) {
  int count = 0;
  int* const outer = std::exchange(warmed_kernels, &count);
  const auto restore = [outer](const int* /*count*/) { warmed_kernels = outer; };
  const std::unique_ptr<int, decltype(restore)> scope(&count, restore);
  calls();
  return count;
}

}  // namespace

void bind_call(nb::module_& module) {
  module.def("run", &run, "operator"_a, "arguments"_a, "config"_a,
             "Runs an operator on one argument for each of its parameters, and returns its results.");
  module.def("warm_up_calls", &warm_up_calls, "calls"_a,
             "Makes each operator that `calls` runs compile its kernels in place of running, and counts those.");
}

}  // namespace kachel::detail::python
