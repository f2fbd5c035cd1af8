// The reference and the sample calls of linear and grouped_linear.
#include "op/groups.hpp"
#include "ops/gemm/linear_entry.hpp"
#include "ops/gemm/reference.hpp"

namespace kachel::detail::op {
namespace {

/// An offset counts as at least the one before it. There is no expert for a row past the last offset.
std::optional<std::int64_t> expert_of(const Array& offsets, std::int64_t row) {
  const std::vector<double> ends = values_of(offsets);
  const auto found = std::ranges::find_if(ends, [&](double end) { return static_cast<double>(row) < end; });
  return found == ends.end() ? std::nullopt : std::optional(found - ends.begin());
}

/// Returns how far the inputs' own errors, which are independent of each other, can move a dot product.
double slack_of_dot(const ExpectedRow& row, const std::vector<double>& weights) {
  double squares = 0;
  double sum = 0;
  for (std::size_t i = 0; i < row.size(); ++i) {
    const double term = row[i].slack * std::abs(weights[i]);
    squares += term * term;
    sum += term;
  }
  return std::min(sum, 3 * std::sqrt(squares));
}

}  // namespace

WeightInfo sample_weight(Sampler& draw, std::int64_t n, std::int64_t k) {
  const Format format =
      draw.pick({Format::int4, Format::int4, Format::bf16, Format::fp8, Format::int8, Format::mxfp4, Format::nvfp4});
  WeightInfo info{.format = format, .n = n, .k = k};
  info.two_level = format == Format::int4 && draw.one_in(3);
  return info;
}

ExpectedRow LinearCall::row_of_x(const Extents& index) const {
  ExpectedRow row = exactly(row_at(x, index));
  if (!x_scales) return row;
  const std::vector<double> scales = row_at(scales_of_rows(), index);
  for (std::int64_t col = 0; col < std::ssize(row); ++col) {
    row[col].value *= scales[scales.size() == 1 ? 0 : col / *x_group_size];
  }
  return row;
}

ExpectedRow LinearCall::reference(const Array& /*result*/, const Extents& index) const {
  if (!offsets) return reference_for(row_of_x(index), {});
  const std::optional<std::int64_t> expert = expert_of(offsets, index[0]);
  if (!expert) return out.is_fresh() ? ExpectedRow(out.shape.back()) : exactly(row_at(out, index));
  return reference_for(row_of_x(index), {*expert});
}

ExpectedRow LinearCall::reference_for(const ExpectedRow& row, const Extents& expert, std::int64_t first,
                                      std::int64_t count) const {
  std::vector<double> values(row.size());
  std::ranges::transform(row, values.begin(), &Expected::value);
  const std::vector<double> addends =
      bias ? row_at(bias, bias.rank() == 2 ? expert : Extents{}) : std::vector<double>();
  // A narrow weight may be rounded to x's type, and the tensor cores cut the sums of fp8 products.
  const bool is_rounded = is_fp8(x.type) || (is_half(x.type) && is_narrow(format_traits(w.info.format).codes));
  const ProductPrecision precision{is_rounded ? x.type : Type::fp32, Type::fp32, fast_math && is_rounded, w.info.k};
  const auto column = [&](std::int64_t col, Activation function) {
    Extents of_weight = expert;
    of_weight.push_back(col);
    const std::vector<double> weights = row_at(w.values, of_weight);
    Expected sum = expected_dot(values, weights, precision);
    sum.slack += slack_of_dot(row, weights);
    return expected_epilogue(sum, 1, bias ? addends[col] : 0, function);
  };
  ExpectedRow expected;
  for (std::int64_t col = first; col < std::min(out_cols(w.info, activation), first + count); ++col) {
    const Expected gate = column(col, activation);
    Expected up{1};
    if (is_gate(activation)) up = column(col + w.info.n / 2, Activation::none);
    if (activation == Activation::swiglu_oai) up.value = std::clamp(up.value, -7.0, 7.0) + 1;
    expected.push_back(
        {gate.value * up.value, gate.slack * (std::abs(up.value) + up.slack) + std::abs(gate.value) * up.slack});
  }
  return expected;
}

double LinearCall::operations() const {
  return 2 * static_cast<double>(count_elements(x.shape)) * static_cast<double>(w.info.n);
}

LinearCall LinearCall::sample(Sampler& draw, bool grouped) {
  const std::int64_t n = grouped ? draw.extent({70, 512, 2048, 128}) : draw.extent({150, 2048, 16384, 128});
  const std::int64_t k = grouped ? draw.extent({200, 1024, 4096, 128}) : draw.extent({300, 2048, 8192, 128});
  WeightInfo info = sample_weight(draw, n, k);
  if (grouped) info.experts = draw.is_large() ? draw.pick({8, 16, 32}) : draw.between(1, 5);
  info.gated = n % 2 == 0 && draw.one_in(6);
  LinearCall call = sample(draw, info, grouped ? Extents{draw.extent({40, 16, 8192})} : draw.leading({40, 1, 4096}));
  if (grouped) call.offsets = Sampler::array(Type::int32, {*info.experts});
  return call;
}

LinearCall LinearCall::sample(Sampler& draw, const WeightInfo& info, const Extents& leading) {
  const bool is_quantized = info.format != Format::bf16 && draw.one_in(info.two_level ? 2 : 4);
  const bool takes_int8 = info.format == Format::int8 || info.two_level;
  const Type type = !is_quantized ? Type::bf16 : takes_int8 ? Type::int8 : Type::fp8;
  LinearCall call{.x = Sampler::array(type, leading, {info.k}), .w = {info}};
  if (is_quantized) {
    call.x_format = type;
    call.x_group_size = draw.pick<std::int64_t>({kWholeRow, 128});
    call.x_scales = Sampler::array(Type::fp32, leading, {count_groups(info.k, *call.x_group_size).value});
  }
  if (draw.one_in(2)) {
    call.bias =
        Sampler::array(Type::bf16, info.experts && draw.one_in(2) ? Extents{*info.experts} : Extents{}, {info.n});
  }
  if (info.gated) call.activation = draw.pick({Activation::swiglu, Activation::geglu_tanh, Activation::swiglu_oai});
  if (!info.gated && draw.one_in(6)) call.activation = draw.pick({Activation::relu, Activation::gelu});
  return call;
}

std::optional<double> LinearCall::sample_value(const Array& input, std::int64_t index, double uniform) const {
  // Powers of two keep the products of small integers exact.
  if (&input == &x_scales) return std::ldexp(1.0, static_cast<int>(3 * uniform) - (x.type == Type::int8 ? 8 : 1));
  if (&input != &offsets) return std::nullopt;
  // They rise, and the last one lies on either side of M.
  const double experts = static_cast<double>(offsets.shape[0]);
  return std::floor((static_cast<double>(index) + 0.5 + uniform) / experts * static_cast<double>(x.shape[0]));
}

}  // namespace kachel::detail::op
