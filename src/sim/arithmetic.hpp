// fp16 and bf16 as the GPU computes with them. `type` is one of the two, and codes lie in the low half of a word.
#pragma once

#include <bit>

#include "kachel/core/number.hpp"

namespace kachel::detail::sim {

inline float widen(Type type, u32 code) {
  if (type != Type::fp16) return std::bit_cast<float>(code << 16);
  const u32 sign = (code & 0x8000U) << 16;
  const u32 magnitude = code & 0x7fffU;
  if (magnitude < 0x400U) {
    return std::bit_cast<float>(sign | std::bit_cast<u32>(static_cast<float>(magnitude) * 0x1p-24F));
  }
  const u32 rebias = magnitude < 0x7c00U ? 112U << 23 : 224U << 23;
  return std::bit_cast<float>(sign | ((magnitude << 13) + rebias));
}

/// Rounds to nearest even. Every NaN becomes 0x7fff.
u32 narrow(Type type, float value);

/// a * b + c, rounded once, in each half of the words.
u32 fused_multiply_add(Type type, u32 a, u32 b, u32 c);

}  // namespace kachel::detail::sim
