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

/// The block's waves start `products` together, and go ahead of other blocks' waves until they are through. So one
/// block multiplies while another loads. All the block's threads call it.
template <int Threads, class Products>
KACHEL_DEVICE void multiply_in_step(const Products& products) {
  if constexpr (is_amd(kArch)) {
    arch::schedule_fence();
    sync_shared(Threads);
    arch::set_priority<1>();
    products();
    arch::set_priority<0>();
    arch::schedule_fence();
  } else {
    products();
  }
}

}  // namespace kachel::detail
