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

double relative_error(std::span<const float> result, std::span<const double> expected) {
  double error = 0;
  double size = 0;
  for (std::size_t i = 0; i < expected.size(); ++i) {
    error += (result[i] - expected[i]) * (result[i] - expected[i]);
    size += expected[i] * expected[i];
  }
  return error == 0 ? 0 : std::sqrt(error / size);
}

double error_bound(Type activations, Type out) { return activations == Type::bf16 || out == Type::bf16 ? 4e-3 : 6e-4; }

}  // namespace kachel::detail
