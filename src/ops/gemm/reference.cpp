#include "ops/gemm/reference.hpp"

#include <cmath>

namespace kachel::detail {

std::vector<double> reference_linear(std::span<const float> x, std::span<const float> weight,
                                     std::span<const float> bias, std::int64_t m, std::int64_t n, std::int64_t k) {
  std::vector<double> product(m * n);
  for (std::int64_t col = 0; col < n; ++col) {
    for (std::int64_t row = 0; row < m; ++row) {
      double sum = 0;
      for (std::int64_t i = 0; i < k; ++i) sum += static_cast<double>(x[row * k + i]) * weight[col * k + i];
      product[row * n + col] = sum + (bias.empty() ? 0.0 : bias[col]);
    }
  }
  return product;
}

op::Expected expected_dot(std::span<const double> a, std::span<const double> b, const op::ProductPrecision& precision) {
  double sum = 0;
  double squares = 0;
  for (std::size_t i = 0; i < a.size(); ++i) {
    sum += a[i] * b[i];
    squares += a[i] * b[i] * a[i] * b[i];
  }
  const double bound = op::error_bound(precision);
  // The bound is on a norm over many elements, and a single one strays further. The tensor cores also cut each partial
  // sum towards zero, which adds up along K.
  const double share = bound == 0 ? 0 : 3 * bound + 0x1p-26 * static_cast<double>(a.size());
  return {sum, share * (std::abs(sum) + std::sqrt(squares))};
}

op::Expected expected_epilogue(const op::Expected& sum, double alpha, double addend, Activation activation) {
  constexpr double kSteepestSlope = 1.13;
  const double value = alpha * sum.value + addend;
  const double slack = std::abs(alpha) * sum.slack + 2e-7 * (std::abs(alpha * sum.value) + std::abs(addend));
  if (activation == Activation::none) return {value, slack};
  return {op::activated(activation, value), kSteepestSlope * slack + 2e-6 * std::abs(value)};
}

}  // namespace kachel::detail
