// Kernels of a user's own, and the two errors that are their author's.
#include "op/own_kernel.hpp"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "python/bindings.hpp"
#include "python/framework.hpp"
#include "runtime/compile_for.hpp"
#include "sim/check/sites.hpp"
#include "sim/finding.hpp"

namespace kachel::detail::python {
namespace {

using namespace nb::literals;

int device_of_array(std::string_view name, nb::handle array) {
  Tensor tensor;
  framework_of(name, array).read(name, array, tensor);
  return index_of(tensor.device);
}

std::tuple<int, int, int, std::vector<std::string>> resources_of(const op::OwnKernel& kernel, std::string_view gpu) {
  const KernelResources used = compile_for(gpu, kernel.source()).resources;
  return {used.registers, used.spill_bytes, used.stack_frame_bytes, used.notes};
}

}  // namespace

void bind_own_kernel(nb::module_& module) {
  const nb::exception<CompileError> compile_error(module, "CompileError", PyExc_RuntimeError);
  const nb::exception<sim::Finding> finding(module, "Finding", PyExc_RuntimeError);
  module.attr("debug_build_folder") = sim::kDebugBuildFolder;
  module.def("device_of", &device_of_array, "name"_a, "array"_a);
  nb::class_<op::OwnKernel>(module, "OwnKernel")
      .def(
          "__init__",
          [](op::OwnKernel* self, std::string symbol, std::string text, std::vector<std::string> names) {
            new (self) op::OwnKernel({std::move(symbol), std::move(text)}, std::move(names));
          },
          "symbol"_a, "text"_a, "names"_a)
      .def(
          "operator_on",
          [](op::OwnKernel& kernel, int device) { return &kernel.operator_on(target_for(device_at(device))); },
          "device"_a, nb::rv_policy::reference_internal, WithoutGil())
      .def("resources", &resources_of, "gpu"_a, WithoutGil());
}

}  // namespace kachel::detail::python
