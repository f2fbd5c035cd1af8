// Says which scales dequantize_tile and dequantize_tile_finely can multiply into narrow codes.
#pragma once

#include "kachel/core/number.hpp"

namespace kachel {

/// dequantize_tile's results are too small by this power of two, which the caller takes out of its fp32 sums.
KACHEL_CONSTEXPR float dequantize_shortfall(Type wide) { return wide == Type::bf16 ? 0x1p16F : 1.0F; }

namespace detail {

KACHEL_CONSTEXPR float least_code(Type codes) { return is_integer(codes) ? 1 : decode(codes, 1); }

/// An fp16 scale is a bf16 and three bits more. Those times a code of up to five significant bits are exact in bf16.
KACHEL_CONSTEXPR bool scales_in_two_parts(Type codes, Type scale) { return scale == Type::fp16 && codes != Type::int8; }

/// mxfp4's codes times their scales are normal numbers of an 8-bit float, while the exponents of a row's scales differ
/// by at most this.
inline constexpr int kFoldedSpan = 14;

}  // namespace detail

/// Whether dequantize_tile_finely takes a finite scale: no result, with its shortfall, may be subnormal.
KACHEL_CONSTEXPR bool can_dequantize_finely_with(float scale, Type codes = Type::int4) {
  return scale == 0 || (scale < 0 ? -scale : scale) * detail::least_code(codes) >= 0x1p-110F;
}

/// Whether dequantize_tile gives (code - zero) * scale with a single rounding, for every finite code.
KACHEL_CONSTEXPR bool can_dequantize_with(Type wide, float scale, Type codes = Type::int4, bool zeros = false) {
  const float size = scale < 0 ? -scale : scale;
  const float least = size * detail::least_code(codes);
  const float most = size * (zeros ? 16 : detail::largest_value(codes) + (detail::is_integer(codes) ? 1 : 0));
  if (detail::decode(wide, detail::encode(wide, size)) != size) return false;
  if (wide == Type::fp16) return most <= 65504.0F && detail::decode(wide, detail::encode(wide, least)) == least;
  return can_dequantize_finely_with(scale, codes) && size < 0x1p11F;
}

}  // namespace kachel
