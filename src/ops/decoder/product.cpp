// What the entries of a decoder's products share, and the one that is linear of a Normalized.
#include "ops/decoder/product.hpp"

#include "ops/table.hpp"

namespace kachel::detail::op {

Parameters DecoderProduct::parameters_with(const Parameters& others) {
  using Self = DecoderProduct;
  Parameters all{input("x", &Self::x),
                 input("x_scales", &Self::x_scales).optional(),
                 value("x_format", &Self::x_format),
                 value("x_group_size", &Self::x_group_size),
                 input("x_squares", &Self::x_squares).optional(),
                 value("x_eps", &Self::x_eps),
                 value("w", &Self::w),
                 input("bias", &Self::bias).optional()};
  all.insert(all.end(), others.begin(), others.end());
  return all;
}

DecoderProduct DecoderProduct::of(const ConstMatrix& x, const PackedWeight& weight, const LinearOptions& options) {
  if (options.epilogue.function.arguments() > 0)
    throw BadCall("epilogue is set, but only a plain linear takes one. Leave it out");
  return {{.x = x,
           .x_scales = options.x_scales,
           .x_group_size = options.x_group_size,
           .w = argument_of(weight),
           .bias = options.bias,
           .activation = options.activation,
           .fast_math = options.fast_math}};
}

DecoderProduct DecoderProduct::of(const Normalized& x, const PackedWeight& weight, const LinearOptions& options) {
  DecoderProduct call = of(ConstMatrix(x.values), weight, options);
  call.x_squares = x.squares;
  call.x_eps = x.eps;
  return call;
}

DecoderProduct DecoderProduct::sample(Sampler& draw, const WeightInfo& info, bool normalized) {
  const std::int64_t rows = draw.extent({20, 1, 64});
  DecoderProduct call{LinearCall::sample(draw, info, {rows})};
  if (!normalized) return call;
  call.x = Sampler::array(Type::bf16, {rows, info.k});
  call.x_scales = {};
  call.x_format = {};
  call.x_group_size = {};
  call.x_squares = Sampler::array(Type::fp32, {rows, ceil_div<std::int64_t>(info.k, 16)});
  call.x_eps = 1e-5F;
  return call;
}

void DecoderProduct::check_product(Type result) {
  check_experts(false);
  check_rank(x.name, x, 2);
  check_operands(result);
  if (!x_squares) return;
  check_type(x.name, x.type, {Type::bf16});
  check_type(x_squares.name, x_squares.type, {Type::fp32});
  check_rank(x_squares.name, x_squares, 2);
  check_shape(x_squares.name, x_squares, {x.shape[0], x_squares.shape[1]}, "with a row for each of x's");
  if (x_eps < 0) throw BadCall(fmt::format("x_eps is {}. Use 0 or more", x_eps));
}

void DecoderProduct::launch_rows(Launcher& launcher, const Matrix& c, Layered layered, std::int64_t first) const {
  const WeightOfCall weight(w, launcher.hardware());
  const auto own = [&](const Matrix& matrix) { return rows_from(matrix, first, c.rows); };
  layered.a_has_squares = static_cast<bool>(x_squares);
  layered.parts.squares = {strided(own(matrix_of(x_squares))),
                           1 / static_cast<float>(std::max<std::int64_t>(w.info.k, 1)), x_eps};
  Call call = product_of(*weight, own(matrix_of(x)), c, x_scales ? own(*as_one_matrix(scales_of_rows())) : Matrix{});
  call.layered = &layered;
  launch_packed(launcher, call);
}

ExpectedRow DecoderProduct::expected_row(std::int64_t row, std::int64_t first, std::int64_t count) const {
  ExpectedRow values = row_of_x({row});
  if (!x_squares) return reference_for(values, {}, first, count);
  double squares = 0;
  for (const double part : row_at(x_squares, {row})) squares += part;
  const double factor = 1 / std::sqrt(squares / static_cast<double>(std::max<std::int64_t>(w.info.k, 1)) + x_eps);
  for (Expected& each : values) each = {each.value * factor, 1e-6 * std::abs(each.value * factor)};
  return reference_for(values, {}, first, count);
}

std::optional<double> DecoderProduct::sample_value(const Array& input, std::int64_t index, double uniform) const {
  return &input == &x_squares ? 1 + 30 * uniform : LinearCall::sample_value(input, index, uniform);
}

void DecoderProduct::give_rows(Array& array, std::int64_t rows) {
  if (!array || array.rank() == 0) return;
  array.shape[0] = rows;
  array.strides = dense_strides(array.shape);
}

FloatArray float_column(const Array& vector) {
  if (!vector) return {};
  return {strided(transposed(Matrices(as_row(as_vector(vector))))), vector.type};
}

void check_plain(const LinearOptions& options) {
  if (options.activation == Activation::none) return;
  throw BadCall(
      fmt::format("activation is {}, but this product takes none. Leave it out", name_of(options.activation)));
}

namespace {

struct LinearNormalized : DecoderProduct {
  static constexpr std::string_view kName = "linear_normalized";

  static Parameters parameters() {
    using Self = LinearNormalized;
    return parameters_with(
        {value("activation", &Self::activation), output("out", &Self::out), value("out_dtype", &Self::out_dtype)});
  }

  void check(Results& results) {
    const Type type = result_type(out, out_dtype, usual_result());
    check_product(type);
    results.define(out, type, {results.shape_of(x)[0], out_cols(w.info, activation)});
  }

  void launch(Launcher& launcher) const { launch_rows(launcher, matrix_of(out), {}); }

  std::vector<KernelSource> kernels_for_other_sizes(const Hardware& hardware, std::string_view constraints) const {
    return kernels_for_rows<LinearNormalized>(*this, {&LinearNormalized::out}, hardware, constraints);
  }

  ExpectedRow reference(const Array& /*result*/, const Extents& index) const { return expected_row(index[0]); }

  static LinearNormalized sample(Sampler& draw) {
    const std::int64_t n = draw.extent({150, 2048, 16384, 128});
    WeightInfo info = sample_weight(draw, n, draw.extent({300, 2048, 8192, 128}));
    info.gated = n % 2 == 0 && draw.one_in(2);
    return {DecoderProduct::sample(draw, info, true)};
  }
};

}  // namespace

Operators linear_normalized_operators() { return operators_of<LinearNormalized>(); }

}  // namespace kachel::detail::op

void kachel::linear(const Normalized& x, const PackedWeight& weight, const Matrix& out, const LinearOptions& options) {
  detail::op::LinearNormalized call{detail::op::DecoderProduct::of(x, weight, options)};
  call.out = out;
  detail::op::run(call, options);
}
