// Packed fp4 has its bits spread over each word, so that few instructions move them to where bf16 has them.
#pragma once

#include "kachel/core/base.hpp"

namespace kachel::detail {

/// A bf16 pair has the sign and the other three bits of two fp4 codes in these places.
inline constexpr u32 kFp4InBf16 = 0x81c081c0U;

/// Returns the new place of a bit in its half word. The first three codes are in bf16's form, each three bits further
/// down, and the last takes the gaps.
KACHEL_CONSTEXPR int spread_place(int bit) {
  const int code = bit / 4;
  if (code < 3) return (bit % 4 == 3 ? 15 : 6 + bit % 4) - 3 * code;
  return bit < 14 ? bit + 1 : bit - 4;
}

KACHEL_CONSTEXPR u32 spread_fp4(u32 nibbles) {
  u32 spread = 0;
  for (int bit = 0; bit < 16; ++bit) spread |= (nibbles >> bit & 0x10001U) << spread_place(bit);
  return spread;
}

KACHEL_CONSTEXPR u32 gather_fp4(u32 spread) {
  u32 nibbles = 0;
  for (int bit = 0; bit < 16; ++bit) nibbles |= (spread >> spread_place(bit) & 0x10001U) << bit;
  return nibbles;
}

/// Returns codes `index` and `index` + 4 in the bits of kFp4InBf16. The other bits may hold anything.
KACHEL_CONSTEXPR u32 spread_pair_in_place(u32 spread, int index) {
  // The product has three copies that do not overlap, and each puts some of the bits in place.
  return index < 3 ? spread << (3 * index) : (spread >> 10 & 0x001b001bU) * 0x4108U;
}

}  // namespace kachel::detail
