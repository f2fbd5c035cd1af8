// The row operators in fp64, each for one row. The slack is what arithmetic in fp32 may add.
#pragma once

#include "kachel/host/ops.hpp"
#include "op/reference.hpp"

namespace kachel::detail::op {

using Line = std::span<const double>;

Expected expected_reduction(Reduction reduction, Line x);

ExpectedRow expected_softmax(Line x);

/// The weight and the bias may be empty.
ExpectedRow expected_norm(bool centred, Line x, Line weight, Line bias, double epsilon);

/// The columns of the k largest elements. NaN lies above all numbers, and the first of equal elements comes first.
std::vector<double> expected_top_columns(Line x, std::int64_t k);

ExpectedRow expected_top_values(Line x, std::int64_t k, bool renormalize);

struct ExpectedQuantized {
  ExpectedRow codes;
  ExpectedRow scales;
};

ExpectedQuantized expected_quantized(const ExpectedRow& values, Type codes, std::int64_t group_size);

}  // namespace kachel::detail::op
