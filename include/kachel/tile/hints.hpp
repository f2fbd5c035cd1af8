// Hints at the order of a main loop's instructions, for AMD's compiler and waves. They change no result, and on other
// targets they are empty.
#pragma once

#include "kachel/tile/sync.hpp"

namespace kachel::detail {

/// No instruction moves across it. Else the compiler may use a load long before it has to, and wait for it there.
KACHEL_DEVICE void keep_apart() {
  if constexpr (is_amd(kArch)) arch::schedule_fence();
}

/// Ends a stretch of straight code with so many matrix instructions, and has its loads spread out between them.
template <int Products, int SharedLoads, int GlobalLoads>
KACHEL_DEVICE void interleave_with_products() {
  if constexpr (is_amd(kArch)) {
    constexpr int kRounds = lesser(Products, 16);
    KACHEL_UNROLL
    for (int round = 0; round < kRounds; ++round) {
      if constexpr (SharedLoads > 0) arch::schedule_next<Issue::shared_load, ceil_div(SharedLoads, kRounds)>();
      arch::schedule_next<Issue::product, ceil_div(Products, kRounds)>();
      if constexpr (GlobalLoads > 0) arch::schedule_next<Issue::global_load, ceil_div(GlobalLoads, kRounds)>();
    }
    arch::schedule_fence();
  }
}

}  // namespace kachel::detail
