// Packed weights.
#include "ops/weight/weight.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <memory>
#include <utility>

#include "kachel/kachel.hpp"
#include "ops/weight/dequantize.hpp"
#include "python/bindings.hpp"

namespace kachel::detail::python {
namespace {

using namespace nb::literals;

/// A deleter that names its object, so that a weight's memory leads back to the array that holds it.
struct Release {
  PyObject* object;

  void operator()(PyObject* /*object*/) const {
    if (!nb::is_alive()) return;
    const nb::gil_scoped_acquire gil;
    if (gil.is_valid()) Py_DECREF(object);
  }
};

/// A reference that the library may copy and drop on any thread, with or without the GIL.
std::shared_ptr<PyObject> share(nb::object object) {
  PyObject* const released = object.release().ptr();
  return {released, Release{released}};
}

/// `allocate` takes a number of bytes and returns the View of a new array.
Allocator allocator_from(nb::object allocate) {
  return [function = share(std::move(allocate))](std::size_t bytes) {
    const nb::gil_scoped_acquire gil;
    nb::object view = nb::handle(function.get())(bytes);
    void* data = nb::cast<const View&>(view).data();
    return std::shared_ptr<void>(share(std::move(view)), data);
  };
}

template <class Result = ConstMatrix>
std::optional<Result> optional_rows(std::string_view name, const View* view) {
  if (view == nullptr) return std::nullopt;
  return Result(view->as_rows(name));
}

PackedWeight pack_views(const View& weight, const View* scales, const View* zeros, const View* global_scale,
                        const View* group_index, Format format, std::int64_t group_rows,
                        std::optional<std::int64_t> group_size, bool sparse, bool gated, bool symmetric,
                        std::optional<Type> activations, std::uintptr_t stream, nb::object allocate) {
  const PackOptions options{.group_size = group_size,
                            .group_rows = group_rows,
                            .scales = optional_rows("scales", scales),
                            .zeros = optional_rows("zeros", zeros),
                            .global_scale = optional_vector("global_scale", global_scale),
                            .group_index = optional_vector("group_index", group_index),
                            .experts = weight.shape().size() == 3 ? std::optional(weight.shape()[0]) : std::nullopt,
                            .sparse = sparse,
                            .gated = gated,
                            .stream = stream_at(stream),
                            .allocator = allocator_from(std::move(allocate)),
                            .symmetric = symmetric,
                            .activations = activations};
  const nb::gil_scoped_release no_gil;
  return pack(weight.as_rows("weight"), format, options);
}

void update(PackedWeight& packed, const View& weight, const View* scales, const View* zeros, const View* global_scale,
            std::uintptr_t stream, nb::object allocate) {
  const UpdateOptions options{.scales = optional_rows("scales", scales),
                              .zeros = optional_rows("zeros", zeros),
                              .global_scale = optional_vector("global_scale", global_scale),
                              .stream = stream_at(stream),
                              .allocator = allocator_from(std::move(allocate))};
  const nb::gil_scoped_release no_gil;
  packed.update(weight.as_rows("weight"), options);
}

PackedWeight copy_to(const PackedWeight& weight, int device, nb::object allocate) {
  const Allocator allocator = allocator_from(std::move(allocate));
  const nb::gil_scoped_release no_gil;
  return weight.to(device_at(device), allocator);
}

PackedWeight stack_weights(const std::vector<PackedWeight>& weights, std::uintptr_t stream, nb::object allocate) {
  const StackOptions options{stream_at(stream), allocator_from(std::move(allocate))};
  const nb::gil_scoped_release no_gil;
  return stack(weights, options);
}

PackedWeight concat_weights(const std::vector<PackedWeight>& weights, bool gated, std::uintptr_t stream,
                            nb::object allocate) {
  const ConcatOptions options{gated, stream_at(stream), allocator_from(std::move(allocate))};
  const nb::gil_scoped_release no_gil;
  return concat(weights, options);
}

void unpack(const PackedWeight& weight, const View& out, std::uintptr_t stream) {
  weight.unpack(out.as_rows("out"), stream_at(stream));
}

void dequantize_columns(const PackedWeight& weight, const View& out, std::int64_t first_col, std::uintptr_t stream) {
  dequantize(weight.internals(), out.as_rows("out"), first_col, stream_at(stream));
}

/// Where in its memory a permuted weight has the plain column, or -1, of each packed one.
std::optional<std::size_t> columns_offset(const PackedWeight& weight) {
  return weight.internals().is_permuted() ? std::optional(weight.internals().offsets.column_of) : std::nullopt;
}

void unpack_parts(const PackedWeight& weight, const View* codes, const View* scales, const View* zeros,
                  const View* global_scale, std::uintptr_t stream) {
  weight.unpack_parts({.codes = optional_rows<Matrix>("codes", codes),
                       .scales = optional_rows<Matrix>("scales", scales),
                       .zeros = optional_rows<Matrix>("zeros", zeros),
                       .global_scale = optional_rows<Matrix>("global_scale", global_scale)},
                      stream_at(stream));
}

nb::bytes group_index_bytes(const PackedWeight& weight) {
  return nb::bytes(weight.group_index().data(), weight.group_index().size_bytes());
}

/// What `allocate` returned for the weight's memory.
nb::object allocation_of(const PackedWeight& weight) {
  return nb::borrow(std::get_deleter<Release>(weight.internals().memory)->object);
}

/// The returned tensor keeps the weight alive.
nb::ndarray<nb::pytorch, std::uint8_t> memory_as_tensor(const nb::pointer_and_handle<PackedWeight>& weight) {
  const Device device = weight.p->device();
  const int gpu = device.kind == Device::Kind::hip ? nb::device::rocm::value : nb::device::cuda::value;
  const int kind = device == Device::cpu() ? nb::device::cpu::value : gpu;
  return {weight.p->internals().memory.get(),
          {weight.p->bytes()},
          weight.h,
          {},
          nb::dtype<std::uint8_t>(),
          kind,
          device.index};
}

Extents shape_of(const WeightInfo& info) {
  return info.experts ? Extents{*info.experts, info.n, info.k} : Extents{info.n, info.k};
}

int compile_for(const PackedWeight& weight, Type x_type, std::int64_t x_group_size, Type out_type,
                Activation activation, bool fast_math, std::string config) {
  return warm_up(
      weight, x_type, out_type,
      {.activation = activation, .x_group_size = x_group_size, .fast_math = fast_math, .config = std::move(config)});
}

void bind_info(nb::module_& module) {
  nb::enum_<Format>(module, "Format")
      .value("bf16", Format::bf16)
      .value("fp16", Format::fp16)
      .value("int4", Format::int4)
      .value("fp8", Format::fp8)
      .value("bf8", Format::bf8)
      .value("int8", Format::int8)
      .value("mxfp4", Format::mxfp4)
      .value("nvfp4", Format::nvfp4);
  nb::class_<WeightInfo>(module, "WeightInfo")
      .def_prop_ro("shape", [](const WeightInfo& info) { return to_tuple(shape_of(info)); })
      .def_ro("format", &WeightInfo::format)
      .def_ro("group_size", &WeightInfo::group_size)
      .def_ro("group_rows", &WeightInfo::group_rows)
      .def_ro("scale_rows", &WeightInfo::scale_rows)
      .def_ro("scale_cols", &WeightInfo::scale_cols)
      .def_ro("scale_type", &WeightInfo::scale_type)
      .def_ro("has_zeros", &WeightInfo::has_zeros)
      .def_ro("sparse", &WeightInfo::sparse)
      .def_ro("gated", &WeightInfo::gated)
      .def_ro("two_level", &WeightInfo::two_level);
}

}  // namespace

void bind_weight(nb::module_& module) {
  bind_info(module);
  nb::class_<PackedWeight>(module, "Weight")
      .def_prop_ro("info", &PackedWeight::info)
      .def_prop_ro("device", [](const PackedWeight& weight) { return index_of(weight.device()); })
      .def_prop_ro("captured", [](const PackedWeight& weight) { return weight.internals().captured.load(); })
      .def_prop_ro("allocation", &allocation_of, nb::sig("def allocation(self, /) -> View"))
      .def_prop_ro("packed_k", [](const PackedWeight& weight) { return weight.internals().shape.packed_k; })
      .def_prop_ro("columns_offset", &columns_offset)
      .def("dequantize", &dequantize_columns, "out"_a, "first_col"_a, "stream"_a, WithoutGil())
      .def("group_index", &group_index_bytes)
      .def("memory_as_tensor", &memory_as_tensor)
      .def("warm_up", &compile_for, "x_type"_a, "x_group_size"_a, "out_type"_a, "activation"_a, "fast_math"_a,
           "config"_a, WithoutGil())
      .def("unpack", &unpack, "out"_a, "stream"_a, WithoutGil())
      .def("unpack_parts", &unpack_parts, "codes"_a.none(), "scales"_a.none(), "zeros"_a.none(),
           "global_scale"_a.none(), "stream"_a, WithoutGil())
      .def("update", &update, "weight"_a, "scales"_a.none(), "zeros"_a.none(), "global_scale"_a.none(), "stream"_a,
           "allocate"_a)
      .def("to", &copy_to, "device"_a, "allocate"_a);
  module.def("stack", &stack_weights, "weights"_a, "stream"_a, "allocate"_a);
  module.def("concat", &concat_weights, "weights"_a, "gated"_a, "stream"_a, "allocate"_a);
  module.def("pack", &pack_views, "weight"_a, "scales"_a.none(), "zeros"_a.none(), "global_scale"_a.none(),
             "group_index"_a.none(), "format"_a, "group_rows"_a, "group_size"_a.none(), "sparse"_a, "gated"_a,
             "symmetric"_a, "activations"_a.none(), "stream"_a, "allocate"_a);
}

}  // namespace kachel::detail::python
