// The counter-based generator of dropout. The host uses it too.
#pragma once

#include "kachel/core/base.hpp"

namespace kachel::detail {

/// Gives a random word for each query and key of each head of one sequence. Philox would make a block of neighbouring
/// words at a time, but a lane holds other neighbours in each kernel and on each target. So each word stands alone, and
/// takes two multiplications.
class DropoutBits {
 public:
  KACHEL_CONSTEXPR DropoutBits(u64 seed, int sequence) : key_(mixed(mixed(seed) + static_cast<u32>(sequence))) {}

  KACHEL_CONSTEXPR u32 of_head(int head) const { return static_cast<u32>(mixed(key_ + static_cast<u32>(head))); }

  KACHEL_CONSTEXPR u32 word(u32 of_head, int query, int key) const {
    const u32 of_query = of_head + static_cast<u32>(query) * 0x9e3779b1U;
    const u32 of_key = static_cast<u32>(key_ >> 32) + static_cast<u32>(key) * 0x85ebca77U;
    return folded_product(folded_product(of_query, of_key) ^ of_key, 0xc2b2ae3dU);
  }

 private:
  /// This is one step of SplitMix64.
  static KACHEL_CONSTEXPR u64 mixed(u64 x) {
    x += 0x9e3779b97f4a7c15ULL;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ULL;
    x = (x ^ x >> 27) * 0x94d049bb133111ebULL;
    return x ^ x >> 31;
  }

  static KACHEL_CONSTEXPR u32 folded_product(u32 a, u32 b) {
    const u64 product = u64{a} * b;
    return static_cast<u32>(product >> 32) ^ static_cast<u32>(product);
  }

  u64 key_;
};

}  // namespace kachel::detail
