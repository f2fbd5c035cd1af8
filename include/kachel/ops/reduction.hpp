// The four reductions, for the kernels on rows and on columns.
#pragma once

#include "kachel/ops/row_arguments.hpp"
#include "kachel/tile/arithmetic.hpp"

namespace kachel::detail {

/// A NaN is passed on. A minimum is the negative of the negatives' maximum.
template <RowOp Op>
struct Reducing {
  static constexpr bool kAdds = Op == RowOp::sum || Op == RowOp::mean;
  static constexpr float kNeutral = kAdds ? 0 : -kInfinity;

  static KACHEL_DEVICE float term(float x) { return Op == RowOp::min ? -x : x; }
  KACHEL_DEVICE float operator()(float a, float b) const { return kAdds ? a + b : arch::max_or_nan(a, b); }

  static KACHEL_DEVICE float result(float total, int count) {
    return Op == RowOp::mean ? total / static_cast<float>(count) : term(total);
  }
};

}  // namespace kachel::detail
