// linear_add_norm: a product, the residual's addition, and the first half of the next RMS norm.
#include "ops/decoder/product.hpp"
#include "ops/table.hpp"

namespace kachel::detail::op {
namespace {

struct LinearAddNorm : DecoderProduct {
  Array residual = {};
  Array norm_weight = {};
  std::int64_t span = 16;
  Array values = {};
  Array squares = {};

  static constexpr std::string_view kName = "linear_add_norm";

  static Parameters parameters() {
    using Self = LinearAddNorm;
    return parameters_with({input("residual", &Self::residual), input("norm_weight", &Self::norm_weight),
                            value("span", &Self::span), output("out", &Self::out).in_place_of("residual"),
                            result("values", &Self::values), result("squares", &Self::squares)});
  }

  void check(Results& results) {
    check_product(Type::bf16);
    if (w.info.gated) throw BadCall("w is gated, but a residual is added to a plain product. Pack it without gated");
    if (span != 16 && span != 64) throw BadCall(fmt::format("span is {}. Use 16 or 64", span));
    check_type(residual.name, residual.type, {Type::bf16});
    check_shape(residual.name, residual, {x.shape[0], w.info.n}, "the shape of the product");
    check_float(norm_weight.name, norm_weight.type);
    check_shape(norm_weight.name, norm_weight, {w.info.n}, "one for each row of the weight");
    const Size rows = results.shape_of(x)[0];
    results.define(out, Type::bf16, {rows, w.info.n});
    results.define(values, Type::bf16, {rows, w.info.n});
    results.define(squares, Type::fp32, {rows, ceil_div(w.info.n, span)});
  }

  void launch(Launcher& launcher) const {
    const auto turned = [](const Array& array) {
      const StridedArray a = strided(matrix_of(array));
      return StridedArray{a.data, a.cols, a.rows, a.col_stride, a.row_stride};
    };
    launch_rows(
        launcher, matrix_of(out),
        {.tail = Tail::add_norm,
         .tail_span = static_cast<u8>(span),
         .in_fours = std::min(widest_access(residual), widest_access(values)) >= 8,
         .parts = {.add_norm = {turned(residual), float_column(norm_weight), turned(values), turned(squares)}}});
  }

  /// Each span covers the rows for which it is the faster one.
  std::vector<KernelSource> kernels_for_other_sizes(const Hardware& hardware, std::string_view constraints) const {
    using Self = LinearAddNorm;
    return kernels_for_rows<Self>(*this, {&Self::residual, &Self::out, &Self::values, &Self::squares}, hardware,
                                  constraints, span == 16 ? 8 : 16, span == 16 ? 8 : 64);
  }

  ExpectedRow reference(const Array& result, const Extents& index) const {
    ExpectedRow sums = expected_row(index[0]);
    const std::vector<double> addends = row_at(residual, index);
    for (std::size_t col = 0; col < sums.size(); ++col) {
      sums[col] = {sums[col].value + addends[col],
                   sums[col].slack + 0x1p-23 * std::abs(sums[col].value + addends[col])};
    }
    if (&result == &out) return sums;
    const std::vector<double> weights = values_of(norm_weight);
    ExpectedRow row(result.shape[1]);
    for (std::size_t col = 0; col < sums.size(); ++col) {
      const double size = std::abs(sums[col].value);
      const double slack = sums[col].slack + 0x1p-8 * (size + sums[col].slack);
      if (&result == &values) {
        row[col] = {sums[col].value * weights[col], slack * std::abs(weights[col])};
      } else {
        row[col / span].value += size * size;
        row[col / span].slack += slack * (2 * size + slack);
      }
    }
    return row;
  }

  /// The squares are those of rounded sums.
  double error_bound() const { return 3 * LinearCall::error_bound(); }

  static LinearAddNorm sample(Sampler& draw) {
    const std::int64_t n = draw.extent({150, 2048, 8192, 128});
    const WeightInfo info = sample_weight(draw, n, draw.extent({300, 2048, 16384, 128}));
    LinearAddNorm call{DecoderProduct::sample(draw, info, false)};
    call.activation = Activation::none;
    call.residual = Sampler::array(Type::bf16, {call.x.shape[0], n});
    call.norm_weight = Sampler::array(draw.float_type(), {n});
    call.span = draw.pick({16, 64});
    return call;
  }
};

}  // namespace

Operators linear_add_norm_operators() { return operators_of<LinearAddNorm>(); }

}  // namespace kachel::detail::op

void kachel::linear_add_norm(const ConstMatrix& x, const PackedWeight& weight, const ConstMatrix& residual,
                             const ConstVector& norm_weight, const Matrix& sum, const Normalized& normalized,
                             const LinearOptions& options) {
  detail::op::check_plain(options);
  detail::op::LinearAddNorm call{detail::op::DecoderProduct::of(x, weight, options),
                                 residual,
                                 norm_weight,
                                 normalized.span,
                                 normalized.values,
                                 normalized.squares};
  call.out = sum;
  detail::op::run(call, options);
}
