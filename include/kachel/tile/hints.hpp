// These hints order a kernel's instructions, most of them only on AMD. They change no result.
#pragma once

#include "kachel/tile/sync.hpp"

namespace kachel::detail {

/// No instruction moves across it. Otherwise the compiler may use a load long before it has to, and wait for it there.
KACHEL_DEVICE void keep_apart() {
  if constexpr (is_amd(kArch)) arch::schedule_fence();
}

/// Keeps the compiler from putting an address's arithmetic off until its use.
KACHEL_DEVICE char* computed_here(char* address) {
  if constexpr (kArch == Arch::sm90 && !kSimulated) {
    auto words = bit_cast<Packet<8>>(address);
    arch::pin(words.words[0]);
    arch::pin(words.words[1]);
    return bit_cast<char*>(words);
  } else {
    return address;
  }
}

/// Ends a basic block that has Products matrix instructions, and has the compiler interleave its loads with them.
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
