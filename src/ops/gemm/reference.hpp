// The product in fp64, from plain row-major values. It shares no layout code with the kernels.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kachel/core/number.hpp"

namespace kachel::detail {

/// x[m, k] * weight[n, k]^T + bias[n]. The bias may be empty.
std::vector<double> reference_linear(std::span<const float> x, std::span<const float> weight,
                                     std::span<const float> bias, std::int64_t m, std::int64_t n, std::int64_t k);

/// |result - expected| / |expected| in the Euclidean norm: 0 if they are equal, and NaN if a result is.
double relative_error(std::span<const float> result, std::span<const double> expected);

/// The relative_error that random data must stay under: that of the less precise of the two types.
double error_bound(Type activations, Type out);

}  // namespace kachel::detail
