// Products in fp64. They share no layout code with the kernels.
#pragma once

#include "op/reference.hpp"

namespace kachel::detail {

/// x[m, k] * weight[n, k]^T + bias[n], from plain row-major values. The bias may be empty.
std::vector<double> reference_linear(std::span<const float> x, std::span<const float> weight,
                                     std::span<const float> bias, std::int64_t m, std::int64_t n, std::int64_t k);

/// One element of a product. `precision.input` is fp32 wherever the tensor cores' products and sums are as good.
op::Expected expected_dot(std::span<const double> a, std::span<const double> b, const op::ProductPrecision& precision);

/// activation(alpha * sum + addend)
op::Expected expected_epilogue(const op::Expected& sum, double alpha, double addend, Activation activation);

}  // namespace kachel::detail
