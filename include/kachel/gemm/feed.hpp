// A GEMM's feed adds two calls to those of pipeline/feed.hpp. operand(slot, slice, scales) gives a slice of a step as
// mma takes it, and scales(slot) what a step's partial sums must be multiplied by.
#pragma once

#include "kachel/gemm/scheduler.hpp"
#include "kachel/pipeline/feed.hpp"
#include "kachel/pipeline/stages.hpp"
#include "kachel/tile/expand.hpp"
#include "kachel/tile/mma.hpp"

namespace kachel::detail {

/// A feed's scales(slot) returns this if the accumulator has no scales to apply. Otherwise it returns an object whose
/// along<Line>(first, k) selects the scales at the step's `k`, for the operand's rows from `first` on, in the
/// distribution Line. at() then counts rows from this thread's first.
struct Unscaled {
  template <Distribution Line>
  static KACHEL_DEVICE Unscaled along(int /*first*/, int /*k*/) {
    return {};
  }
  static KACHEL_DEVICE float at(int /*row*/) { return 1; }
};

}  // namespace kachel::detail
