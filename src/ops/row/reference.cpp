#include "ops/row/reference.hpp"

#include <limits>
#include <numeric>
#include <tuple>

#include "op/groups.hpp"

namespace kachel::detail::op {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// A NaN is passed on.
double largest_of(Line x, double sign = 1) {
  double top = -kInfinity;
  for (const double value : x) top = std::isnan(value) || sign * value > top ? sign * value : top;
  return top;
}

double sum_of(Line x) { return std::accumulate(x.begin(), x.end(), 0.0); }

void add_group(ExpectedQuantized& result, std::span<const Expected> values, Type codes) {
  const double top_code = codes == Type::int8 ? 127 : largest_value(codes);
  Expected top;
  bool is_finite = true;
  for (const Expected& each : values) {
    top = {std::max(top.value, std::abs(each.value)), std::max(top.slack, each.slack)};
    is_finite = is_finite && std::isfinite(each.value);
  }
  const double scale = is_finite ? std::max(top.value / top_code, 0x1p-126) : std::nan("");
  result.scales.push_back({scale, top.slack / top_code});
  for (const Expected& each : values) {
    const double code = each.value / scale;
    const double slack = (each.slack + std::abs(code) * top.slack / top_code) / scale + 3e-7 * std::abs(code);
    // Beside a scale of NaN, int8 codes mean nothing.
    result.codes.push_back(!is_finite && codes == Type::int8 ? Expected{0, 128} : Expected{code, slack});
  }
}

}  // namespace

Expected expected_reduction(Reduction reduction, Line x) {
  if (reduction == Reduction::max) return {largest_of(x)};
  if (reduction == Reduction::min) return {-largest_of(x, -1)};
  const double count = reduction == Reduction::mean ? static_cast<double>(x.size()) : 1;
  const double size = std::accumulate(x.begin(), x.end(), 0.0, [](double sum, double v) { return sum + std::abs(v); });
  return {sum_of(x) / count, 1e-6 * size / count};
}

ExpectedRow expected_softmax(Line x) {
  const double top = largest_of(x);
  double sum = 0;
  for (const double value : x) sum += std::exp(value - top);
  ExpectedRow row;
  for (const double value : x) {
    const double share = std::exp(value - top) / sum;
    // The exponent is rounded in fp32, and results below the normal range may be zero.
    row.push_back({share, share * (2e-6 + 2e-7 * std::min(top - value, 100.0)) + 0x1p-126});
  }
  return row;
}

ExpectedRow expected_norm(bool centred, Line x, Line weight, Line bias, double epsilon) {
  const auto count = static_cast<double>(x.size());
  const double mean = centred ? sum_of(x) / count : 0;
  double squares = 0;
  for (const double value : x) squares += (value - mean) * (value - mean);
  ExpectedRow row;
  for (std::size_t i = 0; i < x.size(); ++i) {
    const double normal = (x[i] - mean) / std::sqrt(squares / count + epsilon);
    const double factor = weight.empty() ? 1 : weight[i];
    const double addend = bias.empty() ? 0 : bias[i];
    const double size = (std::abs(normal) + (centred ? 1 : 0)) * std::abs(factor) + std::abs(addend);
    row.push_back({normal * factor + addend, 2e-6 * size + 0x1p-146});
  }
  return row;
}

std::vector<double> expected_top_columns(Line x, std::int64_t k) {
  std::vector<double> columns(x.size());
  std::iota(columns.begin(), columns.end(), 0.0);
  std::ranges::partial_sort(columns, columns.begin() + k, std::greater{}, [&](double col) {
    const double value = x[static_cast<std::size_t>(col)];
    return std::tuple(std::isnan(value), std::isnan(value) ? 0 : value, -col);
  });
  columns.resize(k);
  return columns;
}

ExpectedRow expected_top_values(Line x, std::int64_t k, bool renormalize) {
  const ExpectedRow all = expected_softmax(x);
  ExpectedRow top;
  double sum = 0;
  for (const double col : expected_top_columns(x, k)) sum += top.emplace_back(all[static_cast<std::size_t>(col)]).value;
  if (renormalize) std::ranges::for_each(top, [&](Expected& each) { each = {each.value / sum, 2 * each.slack / sum}; });
  return top;
}

ExpectedQuantized expected_quantized(const ExpectedRow& values, Type codes, std::int64_t group_size) {
  ExpectedQuantized result;
  const std::int64_t cols = std::ssize(values);
  const std::int64_t length = group_size == kWholeRow ? cols : group_size;
  for (std::int64_t group = 0; group < count_groups(cols, group_size).value; ++group) {
    add_group(result, std::span(values).subspan(group * length, std::min(length, cols - group * length)), codes);
  }
  return result;
}

}  // namespace kachel::detail::op
