#include "python/ops.hpp"

#include "python/view.hpp"

namespace kachel::detail::python {
namespace {

Stream as_stream(std::uintptr_t address) {
  return reinterpret_cast<Stream>(address);  // NOLINT(performance-no-int-to-ptr): frameworks give it as an integer
}

std::optional<ConstVector> optional_vector(std::string_view name, const View* view) {
  if (view == nullptr) return std::nullopt;
  return view->as_vector(name);
}

/// A framework without the type keeps its bits as uint8.
Matrix codes_as(Type type, const View& codes) {
  Matrix matrix = codes.as_rows("codes");
  matrix.type = type;
  return matrix;
}

void run_quantize(const View& x, Type type, const View& codes, const View& scales, std::int64_t group_size,
                  std::uintptr_t stream) {
  quantize(x.as_rows("x"), codes_as(type, codes), scales.as_rows("scales"),
           {.group_size = group_size, .stream = as_stream(stream)});
}

/// Both have three dimensions.
void run_transpose(const View& x, const View& out, std::uintptr_t stream) {
  const auto first_of = [](const View& view) {
    const Extents& shape = view.shape();
    const Extents& strides = view.strides();
    return Matrix{view.data(), view.type(), view.device(), shape.at(1), shape.at(2), strides.at(1), strides.at(2)};
  };
  transpose(first_of(x), first_of(out),
            {.count = x.shape().at(0),
             .x_stride = x.strides().at(0),
             .out_stride = out.strides().at(0),
             .stream = as_stream(stream)});
}

void run_reduce(const View& x, const View& out, Reduction reduction, std::uintptr_t stream) {
  reduce(x.as_rows("x"), reduction, out.as_rows("out"), {.stream = as_stream(stream)});
}

void run_softmax(const View& x, const View& out, std::uintptr_t stream) {
  softmax(x.as_rows("x"), out.as_rows("out"), {.stream = as_stream(stream)});
}

void run_topk_softmax(const View& x, const View& values, const View& indices, bool renormalize, std::uintptr_t stream) {
  topk_softmax(x.as_rows("x"), values.as_rows("values"), indices.as_rows("indices"),
               {.renormalize = renormalize, .stream = as_stream(stream)});
}

template <auto Norm>
void run_norm(const View& x, const View& out, const View* weight, const View* bias, float epsilon,
              std::uintptr_t stream) {
  Norm(x.as_rows("x"), out.as_rows("out"),
       {.weight = optional_vector("weight", weight),
        .bias = optional_vector("bias", bias),
        .eps = epsilon,
        .stream = as_stream(stream)});
}

void run_fused(const View& x, const View& residual, const View* weight, const View& new_residual, Type type,
               const View& codes, const View& scales, std::int64_t group_size, float epsilon, std::uintptr_t stream) {
  add_rms_norm_quantize(x.as_rows("x"), residual.as_rows("residual"), new_residual.as_rows("residual"),
                        codes_as(type, codes), scales.as_rows("scales"),
                        {.weight = optional_vector("weight", weight),
                         .eps = epsilon,
                         .group_size = group_size,
                         .stream = as_stream(stream)});
}

template <auto Convert>
void run_ck_shuffle(const View& x, const View& out, std::uintptr_t stream) {
  Convert(x.as_rows("x"), out.as_rows("out"), {.stream = as_stream(stream)});
}

}  // namespace

void bind_ops(nb::module_& module) {
  using namespace nb::literals;
  const nb::call_guard<nb::gil_scoped_release> without_gil;
  nb::enum_<Reduction>(module, "Reduction")
      .value("sum", Reduction::sum)
      .value("mean", Reduction::mean)
      .value("max", Reduction::max)
      .value("min", Reduction::min);
  module.def("quantize", &run_quantize, "x"_a, "type"_a, "codes"_a, "scales"_a, "group_size"_a, "stream"_a,
             without_gil);
  module.def("transpose", &run_transpose, "x"_a, "out"_a, "stream"_a, without_gil);
  module.def("ck_shuffle", &run_ck_shuffle<ck_shuffle>, "x"_a, "out"_a, "stream"_a, without_gil);
  module.def("ck_unshuffle", &run_ck_shuffle<ck_unshuffle>, "x"_a, "out"_a, "stream"_a, without_gil);
  module.def("reduce", &run_reduce, "x"_a, "out"_a, "reduction"_a, "stream"_a, without_gil);
  module.def("softmax", &run_softmax, "x"_a, "out"_a, "stream"_a, without_gil);
  module.def("topk_softmax", &run_topk_softmax, "x"_a, "values"_a, "indices"_a, "renormalize"_a, "stream"_a,
             without_gil);
  module.def("layer_norm", &run_norm<layer_norm>, "x"_a, "out"_a, "weight"_a.none(), "bias"_a.none(), "epsilon"_a,
             "stream"_a, without_gil);
  module.def("rms_norm", &run_norm<rms_norm>, "x"_a, "out"_a, "weight"_a.none(), "bias"_a.none(), "epsilon"_a,
             "stream"_a, without_gil);
  module.def("add_rms_norm_quantize", &run_fused, "x"_a, "residual"_a, "weight"_a.none(), "new_residual"_a, "type"_a,
             "codes"_a, "scales"_a, "group_size"_a, "epsilon"_a, "stream"_a, without_gil);
}

}  // namespace kachel::detail::python
