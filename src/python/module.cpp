// kachel._native: the host interface on views. The CMake target kachel_stub writes its stub anew.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <exception>
#include <memory>
#include <utility>

#include "kachel/kachel.hpp"
#include "python/bindings.hpp"
#include "python/interrupt.hpp"
#include "python/view.hpp"
#include "runtime/nvrtc.hpp"
#include "runtime/target.hpp"

namespace kachel::detail::python {
namespace {

using namespace nb::literals;

/// For a device on which the caller's framework has no arrays.
std::pair<nb::object, std::uintptr_t> allocate(std::size_t bytes, int device) {
  using Memory = std::shared_ptr<void>;
  auto memory = std::make_unique<Memory>(target_for(device_at(device)).allocate(std::max<std::size_t>(bytes, 1)));
  const auto address = reinterpret_cast<std::uintptr_t>(memory->get());
  const nb::capsule owner(memory.release(), [](void* held) noexcept { delete static_cast<Memory*>(held); });
  return {owner, address};
}

void upload(const View& to, std::uintptr_t host_address, std::size_t bytes, std::uintptr_t stream) {
  if (bytes > 0) target_for(to.device()).upload(to.data(), pointer_at(host_address), bytes, stream_at(stream));
}

void download(std::uintptr_t host_address, const View& source, std::size_t bytes, std::uintptr_t stream) {
  if (bytes == 0) return;
  target_for(source.device()).download(pointer_at(host_address), source.data(), bytes, stream_at(stream));
}

/// nanobind itself turns every other kachel::Error into a RuntimeError.
void translate_bad_call(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const BadCall& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  }
}

void bind_enums(nb::module_& module) {
  nb::enum_<Type> types(module, "Type");
  for (const Type type : {Type::fp32, Type::fp16, Type::bf16, Type::fp8, Type::bf8, Type::fp8_fnuz, Type::bf8_fnuz,
                          Type::int8, Type::uint8, Type::e8m0, Type::int32}) {
    types.value(name_of(type), type);
  }
  nb::enum_<Activation> activations(module, "Activation");
  for (int index = 0; index < kActivationCount; ++index) {
    const auto activation = static_cast<Activation>(index);
    activations.value(name_of(activation), activation);
  }
}

void bind_view(nb::module_& module) {
  nb::class_<View>(module, "View")
      .def(nb::init<nb::object, std::uintptr_t, Type, int, const Integers&, const std::optional<Integers>&>(),
           "array"_a, "address"_a, "type"_a, "device"_a, "shape"_a, "strides"_a.none())
      .def_static("from_dlpack", &View::from_dlpack, "array"_a, "capsule"_a, "type"_a,
                  nb::sig("def from_dlpack(array: object, capsule: object, type: Type) -> View"))
      .def_prop_ro("array", [](const View& view) { return nb::borrow<nb::any>(view.array()); })
      .def_prop_ro("address", [](const View& view) { return reinterpret_cast<std::uintptr_t>(view.data()); })
      .def_prop_ro("type", &View::type)
      .def_prop_ro("device", [](const View& view) { return index_of(view.device()); })
      .def_prop_ro("shape", [](const View& view) { return to_tuple(view.shape()); })
      .def_prop_ro("strides", [](const View& view) { return to_tuple(view.strides()); })
      .def_prop_ro("collapses", &View::collapses);
}

void bind_runtime(nb::module_& module) {
  module.def("allocate", &allocate, "size"_a, "device"_a);
  module.def("upload", &upload, "to"_a, "host_address"_a, "size"_a, "stream"_a, WithoutGil());
  module.def("download", &download, "host_address"_a, "source"_a, "size"_a, "stream"_a, WithoutGil());
  module.def("synchronize", [](int device) { target_for(device_at(device)).synchronize(); }, "device"_a, WithoutGil());
  module.def("use_amd_gpus", [] { use_gpus_of(Device::Kind::hip); });
  module.def("add_nvrtc_folder", [](const nb::bytes& folder) { add_nvrtc_folder(folder.c_str()); }, "folder"_a);
}

}  // namespace
}  // namespace kachel::detail::python

NB_MODULE(_native, module) {
  // A model in a global variable rightly holds its weights until the process ends.
  nanobind::set_leak_warnings(false);
  nanobind::register_exception_translator(kachel::detail::python::translate_bad_call);
  kachel::detail::python::handle_signals_during_calls();
  module.attr("version") = KACHEL_VERSION;
  kachel::detail::python::bind_enums(module);
  kachel::detail::python::bind_view(module);
  kachel::detail::python::bind_weight(module);
  kachel::detail::python::bind_weight_forms(module);
  kachel::detail::python::bind_table(module);
  kachel::detail::python::bind_call(module);
  kachel::detail::python::bind_own_kernel(module);
  kachel::detail::python::bind_runtime(module);
}
