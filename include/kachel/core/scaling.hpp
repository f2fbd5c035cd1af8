// Which scales can be multiplied into narrow codes in 16-bit arithmetic, as dequantize_tile does.
#pragma once

#include "kachel/core/number.hpp"

namespace kachel {

/// dequantize_tile's results are too small by this power of two, which the caller takes out of its fp32 sums.
KACHEL_CONSTEXPR float dequantize_shortfall(Type wide) { return wide == Type::bf16 ? 0x1p16F : 1.0F; }

/// Whether dequantize_tile gives (code - zero) * scale with a single rounding, for every finite code.
KACHEL_CONSTEXPR bool can_dequantize_with(Type wide, float scale, Type codes = Type::int4, bool zeros = false) {
  const float size = scale < 0 ? -scale : scale;
  const float least = size * (is_integer(codes) ? 1 : decode(codes, 1));
  const float most = size * (zeros ? 16 : largest_value(codes) + (is_integer(codes) ? 1 : 0));
  if (decode(wide, encode(wide, size)) != size) return false;
  if (wide == Type::fp16) return most <= 65504.0F && decode(wide, encode(wide, least)) == least;
  return size == 0 || (least >= 0x1p-110F && size < 0x1p11F);
}

}  // namespace kachel
