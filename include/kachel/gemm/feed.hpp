// A GEMM's feed adds two calls to those of pipeline/feed.hpp. operand(slot, slice, scales) gives a slice of a step as
// mma takes it, and scales(slot) what a step's partial sums must be multiplied by.
#pragma once

#include "kachel/gemm/scheduler.hpp"
#include "kachel/pipeline/feed.hpp"
#include "kachel/pipeline/stages.hpp"
#include "kachel/tile/dequantize.hpp"
#include "kachel/tile/mma.hpp"

namespace kachel::detail {

/// scales(slot) returns this if there are none to apply to the sums. Where there are, along<Line>(first, k) takes the
/// ones at `k` of the step for the operand's rows from `first` on, which the threads hold as in Line. at() counts from
/// this thread's first of them.
struct Unscaled {
  template <Distribution Line>
  static KACHEL_DEVICE Unscaled along(int /*first*/, int /*k*/) {
    return {};
  }
  static KACHEL_DEVICE float at(int /*row*/) { return 1; }
};

}  // namespace kachel::detail
