// kachel._native: the host interface on views. python/kachel/_native.pyi describes it.
#include <fmt/format.h>
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <exception>
#include <limits>
#include <memory>
#include <utility>

#include "kachel/kachel.hpp"
#include "python/ops.hpp"
#include "python/product.hpp"
#include "python/view.hpp"
#include "runtime/nvrtc.hpp"
#include "runtime/target.hpp"

namespace kachel::python {
namespace {

using namespace nb::literals;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

Stream stream_at(std::uintptr_t address) {
  return reinterpret_cast<Stream>(address);  // NOLINT(performance-no-int-to-ptr): frameworks give it as an integer
}

/// A reference that the library may copy and drop on any thread, with or without the GIL.
std::shared_ptr<PyObject> share(nb::object object) {
  return {object.release().ptr(), [](PyObject* released) {
            if (!nb::is_alive()) return;
            const nb::gil_scoped_acquire gil;
            if (gil.is_valid()) Py_DECREF(released);
          }};
}

/// `allocate` takes a number of bytes and returns the View of a new array. None leaves the memory to the library.
Allocator allocator_from(nb::object allocate) {
  if (allocate.is_none()) return {};
  return [function = share(std::move(allocate))](std::size_t bytes) {
    const nb::gil_scoped_acquire gil;
    nb::object view = nb::handle(function.get())(bytes);
    void* data = nb::cast<const View&>(view).data();
    return std::shared_ptr<void>(share(std::move(view)), data);
  };
}

std::optional<ConstMatrix> scales_from(const View* scales) {
  if (scales == nullptr) return std::nullopt;
  return scales->as_matrix("scales");
}

std::optional<ConstVector> bias_from(const View* bias) {
  if (bias == nullptr) return std::nullopt;
  return bias->as_vector("bias");
}

PackedWeight pack_view(const View& weight, Format format, std::optional<std::int64_t> group_size, const View* scales,
                       std::uintptr_t stream, nb::object allocate) {
  const PackOptions options{.group_size = group_size,
                            .scales = scales_from(scales),
                            .stream = stream_at(stream),
                            .allocator = allocator_from(std::move(allocate))};
  const nb::gil_scoped_release no_gil;
  return pack(weight.as_matrix("weight"), format, options);
}

PackedWeight copy_to(const PackedWeight& weight, int device, nb::object allocate) {
  const Allocator allocator = allocator_from(std::move(allocate));
  const nb::gil_scoped_release no_gil;
  return weight.to(device_at(device), allocator);
}

void update(PackedWeight& packed, const View& weight, const View* scales, std::uintptr_t stream) {
  packed.update(weight.as_matrix("weight"), {.scales = scales_from(scales), .stream = stream_at(stream)});
}

/// For a weight on a GPU whose framework has no arrays there. `host` is dense.
void unpack_to_host(const PackedWeight& weight, const Matrix& host) {
  const std::size_t bytes = sizeof(float) * static_cast<std::size_t>(host.rows * host.cols);
  if (bytes == 0) return;
  detail::Target& target = detail::target_for(weight.device());
  const std::shared_ptr<void> values = target.allocate(bytes);
  target.synchronize();  // an update may be under way on any stream
  weight.unpack({values.get(), Type::fp32, weight.device(), host.rows, host.cols});
  target.download(host.data, values.get(), bytes, nullptr);
}

void unpack(const PackedWeight& weight, const View& out, std::uintptr_t stream) {
  if (out.device() == weight.device()) {
    weight.unpack(out.as_matrix("out"), stream_at(stream));
  } else {
    unpack_to_host(weight, out.as_matrix("out"));
  }
}

nb::tuple to_tuple(const Extents& extents) {
  nb::list list;
  for (const std::int64_t extent : extents) list.append(extent);
  return nb::tuple(list);
}

/// Refuses a wrong x in the terms of its own shape, and before anything is copied or allocated for it.
nb::tuple result_shape(const PackedWeight& weight, const View& x) {
  if (x.shape().empty() || x.shape().back() != weight.info().k) {
    throw BadCall(fmt::format("x has shape {} and w has shape ({}, {}): the last dimension of x must be {}",
                              to_string(x.shape()), weight.info().n, weight.info().k, weight.info().k));
  }
  if (x.rows() > std::numeric_limits<std::int32_t>::max()) {
    throw BadCall(fmt::format("x has shape {}, which is 2^31 rows or more: split it", to_string(x.shape())));
  }
  if (x.device() != weight.device()) {
    throw BadCall(fmt::format("x is on {0} and w is on {1}: move x, or use w.to(\"{0}\")",
                              detail::to_string(x.device()), detail::to_string(weight.device())));
  }
  Extents shape = x.shape();
  shape.back() = weight.info().n;
  return to_tuple(shape);
}

void run_linear(const PackedWeight& weight, const View& x, const View* bias, const View& out, Activation activation,
                std::string config, std::uintptr_t stream) {
  const LinearOptions options{
      .bias = bias_from(bias), .activation = activation, .config = std::move(config), .stream = stream_at(stream)};
  linear(x.as_rows("x"), weight, out.as_rows("out"), options);
}

int compile_for(const PackedWeight& weight, Type x_type, Type out_type, Activation activation, std::string config) {
  return warm_up(weight, x_type, out_type, {.activation = activation, .config = std::move(config)});
}

void construct_product(Product* product, const View& a, const View& b, const View* bias, const View& out,
                       Activation activation, float alpha, float beta, bool fast_math, std::string config,
                       std::uintptr_t stream) {
  new (product) Product(a, b, out,
                        {.bias = bias_from(bias),
                         .activation = activation,
                         .alpha = alpha,
                         .beta = beta,
                         .fast_math = fast_math,
                         .config = std::move(config),
                         .stream = stream_at(stream)});
}

void multiply_groups(const std::vector<const View*>& a, const std::vector<const View*>& b,
                     const std::vector<const View*>& biases, const std::vector<const View*>& out, Activation activation,
                     float alpha, float beta, bool fast_math, std::string config, std::uintptr_t stream) {
  std::vector<Group> groups;
  groups.reserve(a.size());
  for (std::size_t i = 0; i < a.size(); ++i) {
    groups.push_back({a[i]->as_matrix("a"), b.at(i)->as_matrix("b"), out.at(i)->as_matrix("out"),
                      bias_from(biases.empty() ? nullptr : biases.at(i))});
  }
  grouped_matmul(groups, {.activation = activation,
                          .alpha = alpha,
                          .beta = beta,
                          .fast_math = fast_math,
                          .config = std::move(config),
                          .stream = stream_at(stream)});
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
  for (const Type type :
       {Type::fp32, Type::fp16, Type::bf16, Type::fp8, Type::bf8, Type::int8, Type::uint8, Type::int32}) {
    types.value(name_of(type), type);
  }
  nb::enum_<Activation> activations(module, "Activation");
  for (int index = 0; index < kActivationCount; ++index) {
    const auto activation = static_cast<Activation>(index);
    activations.value(name_of(activation), activation);
  }
  nb::enum_<Format>(module, "Format")
      .value("bf16", Format::bf16)
      .value("fp16", Format::fp16)
      .value("int4", Format::int4);
}

void bind_view(nb::module_& module) {
  nb::class_<View>(module, "View")
      .def(nb::init<nb::object, std::uintptr_t, Type, int, Extents, std::optional<Extents>>(), "array"_a, "address"_a,
           "type"_a, "device"_a, "shape"_a, "strides"_a.none())
      .def_static("from_dlpack", &View::from_dlpack, "array"_a, "capsule"_a, "type"_a)
      .def_prop_ro("array", &View::array)
      .def_prop_ro("address", [](const View& view) { return reinterpret_cast<std::uintptr_t>(view.data()); })
      .def_prop_ro("type", &View::type)
      .def_prop_ro("element_bytes", [](const View& view) { return bits_of(view.type()) / 8; })
      .def_prop_ro("device", [](const View& view) { return index_of(view.device()); })
      .def_prop_ro("shape", [](const View& view) { return to_tuple(view.shape()); })
      .def_prop_ro("strides", [](const View& view) { return to_tuple(view.strides()); })
      .def_prop_ro("collapses", &View::collapses);
}

void bind_weight(nb::module_& module) {
  nb::class_<PackedWeight>(module, "Weight")
      .def_prop_ro("shape", [](const PackedWeight& weight) { return nb::make_tuple(weight.info().n, weight.info().k); })
      .def_prop_ro("format", [](const PackedWeight& weight) { return weight.info().format; })
      .def_prop_ro("group_size", [](const PackedWeight& weight) { return weight.info().group_size; })
      .def_prop_ro("device", [](const PackedWeight& weight) { return index_of(weight.device()); })
      .def("result_shape", &result_shape, "x"_a)
      .def("linear", &run_linear, "x"_a, "bias"_a.none(), "out"_a, "activation"_a, "config"_a, "stream"_a, WithoutGil())
      .def("warm_up", &compile_for, "x_type"_a, "out_type"_a, "activation"_a, "config"_a, WithoutGil())
      .def("unpack", &unpack, "out"_a, "stream"_a, WithoutGil())
      .def("update", &update, "weight"_a, "scales"_a.none(), "stream"_a, WithoutGil())
      .def("to", &copy_to, "device"_a, "allocate"_a.none());
  module.def("pack", &pack_view, "weight"_a, "format"_a, "group_size"_a.none(), "scales"_a.none(), "stream"_a,
             "allocate"_a.none());
}

void bind_product(nb::module_& module) {
  module.def("product_shape", [](const View& a, const View& b) { return to_tuple(product_shape(a, b)); }, "a"_a, "b"_a);
  module.def("grouped_matmul", &multiply_groups, "a"_a, "b"_a, "biases"_a, "out"_a, "activation"_a, "alpha"_a, "beta"_a,
             "fast_math"_a, "config"_a, "stream"_a, WithoutGil());
  nb::class_<Product>(module, "Product")
      .def("__init__", &construct_product, "a"_a, "b"_a, "bias"_a.none(), "out"_a, "activation"_a, "alpha"_a, "beta"_a,
           "fast_math"_a, "config"_a, "stream"_a)
      .def_prop_ro("calls", &Product::calls)
      .def("workspace_bytes", &Product::workspace_bytes, WithoutGil())
      .def("run", &Product::run, "workspace"_a.none(), WithoutGil());
}

void bind_runtime(nb::module_& module) {
  module.def(
      "synchronize", [](int device) { detail::target_for(device_at(device)).synchronize(); }, "device"_a, WithoutGil());
  module.def("add_nvrtc_folder", [](const nb::bytes& folder) { detail::add_nvrtc_folder(folder.c_str()); }, "folder"_a);
}

}  // namespace
}  // namespace kachel::python

NB_MODULE(_native, module) {
  // A model in a global variable rightly holds its weights until the process ends.
  nanobind::set_leak_warnings(false);
  nanobind::register_exception_translator(kachel::python::translate_bad_call);
  module.attr("version") = KACHEL_VERSION;
  kachel::python::bind_enums(module);
  kachel::python::bind_view(module);
  kachel::python::bind_weight(module);
  kachel::python::bind_product(module);
  kachel::python::bind_ops(module);
  kachel::python::bind_runtime(module);
}
