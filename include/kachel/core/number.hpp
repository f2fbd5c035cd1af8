// Defines the number formats, and converts them to and from fp32 in plain integer arithmetic.
#pragma once

#include "kachel/core/base.hpp"

namespace kachel {

/// New types go at the end: the values are part of the library's binary interface.
enum class Type : detail::u8 {
  fp32,
  fp16,
  bf16,
  fp8,       ///< This is OCP's e4m3, which has no infinity. Its largest value is 448.
  bf8,       ///< This is OCP's e5m2.
  fp8_fnuz,  ///< This is e4m3 with bias 8. It has no infinity and no -0, and 0x80 is its one NaN.
  bf8_fnuz,  ///< This is e5m2 with bias 16, and otherwise like fp8_fnuz.
  int8,
  uint8,
  int4,  ///< A code from 0 to 15 stands for code - 8. A byte holds two, the first in its low half.
  fp4,   ///< This is e2m1. A byte holds two, the first in its low half.
  e8m0,  ///< A code stands for 2^(code - 127), and 0xff is NaN.
  int32,
};

namespace detail {

inline constexpr int kTypeCount = static_cast<int>(Type::int32) + 1;

/// Says which codes of a format are not finite numbers.
enum class Specials : u8 {
  ieee,     ///< The top exponent holds the infinities and the NaNs.
  top_nan,  ///< The largest magnitude is NaN.
  fnuz,     ///< The code of -0 is NaN.
  none,
};

struct NumberFormat {
  const char* name = "";
  int bits = 0;
  int exponent_bits = 0;  ///< It is 0 for an integer.
  int mantissa_bits = 0;
  int bias = 0;  ///< It offsets the exponent, or an integer's code.
  Specials specials = Specials::none;
};

KACHEL_CONSTEXPR NumberFormat format_of(Type type) {
  switch (type) {
    case Type::fp32: return {"fp32", 32, 8, 23, 127, Specials::ieee};
    case Type::fp16: return {"fp16", 16, 5, 10, 15, Specials::ieee};
    case Type::bf16: return {"bf16", 16, 8, 7, 127, Specials::ieee};
    case Type::fp8: return {"fp8", 8, 4, 3, 7, Specials::top_nan};
    case Type::bf8: return {"bf8", 8, 5, 2, 15, Specials::ieee};
    case Type::fp8_fnuz: return {"fp8_fnuz", 8, 4, 3, 8, Specials::fnuz};
    case Type::bf8_fnuz: return {"bf8_fnuz", 8, 5, 2, 16, Specials::fnuz};
    case Type::int8: return {"int8", 8};
    case Type::uint8: return {"uint8", 8};
    case Type::int4: return {"int4", 4, 0, 0, 8};
    case Type::fp4: return {"fp4", 4, 2, 1, 1, Specials::none};
    case Type::e8m0: return {"e8m0", 8, 8, 0, 127, Specials::top_nan};
    case Type::int32: return {"int32", 32};
  }
  return {"unknown"};
}

}  // namespace detail

KACHEL_CONSTEXPR int bits_of(Type type) { return detail::format_of(type).bits; }

namespace detail {

KACHEL_CONSTEXPR const char* name_of(Type type) { return format_of(type).name; }
KACHEL_CONSTEXPR bool is_half(Type type) { return type == Type::fp16 || type == Type::bf16; }
KACHEL_CONSTEXPR bool is_fp8(Type type) { return type == Type::fp8 || type == Type::bf8; }
KACHEL_CONSTEXPR bool is_fnuz(Type type) { return format_of(type).specials == Specials::fnuz; }
KACHEL_CONSTEXPR bool is_integer(Type type) { return format_of(type).exponent_bits == 0; }

/// Quantised values have these types, all of which fp16 and bf16 hold exactly.
KACHEL_CONSTEXPR bool is_narrow(Type type) { return is_fp8(type) || type == Type::int8 || bits_of(type) == 4; }

inline constexpr u32 kFloatSign = 0x80000000U;
inline constexpr u32 kFloatInfinity = 0x7f800000U;
inline constexpr u32 kFloatNan = 0x7fc00000U;

KACHEL_CONSTEXPR u32 sign_bit(const NumberFormat& format) { return 1U << (format.bits - 1); }

KACHEL_CONSTEXPR u32 largest_finite_code(const NumberFormat& format) {
  const u32 top = sign_bit(format) - 1;
  if (format.specials == Specials::ieee) return top - (1U << format.mantissa_bits);
  return format.specials == Specials::top_nan ? top - 1 : top;
}

/// The format must be signed, with a narrower exponent than fp32's, so that all its values are normal in fp32.
KACHEL_CONSTEXPR float decode_narrow_float(const NumberFormat& format, u32 code) {
  const u32 magnitude = code & (sign_bit(format) - 1);
  const u32 sign = (code & sign_bit(format)) != 0 ? kFloatSign : 0;
  if (format.specials == Specials::fnuz && code == sign_bit(format)) return bit_cast<float>(kFloatNan);
  if (magnitude > largest_finite_code(format)) {
    const bool infinite = format.specials == Specials::ieee && magnitude == largest_finite_code(format) + 1;
    return bit_cast<float>(sign | (infinite ? kFloatInfinity : kFloatNan));
  }
  if (magnitude >> format.mantissa_bits == 0) {
    const auto quantum = bit_cast<float>(static_cast<u32>(128 - format.bias - format.mantissa_bits) << 23);
    return bit_cast<float>(sign | bit_cast<u32>(static_cast<float>(magnitude) * quantum));
  }
  const u32 rebias = static_cast<u32>(127 - format.bias) << 23;
  return bit_cast<float>(sign | ((magnitude << (23 - format.mantissa_bits)) + rebias));
}

KACHEL_CONSTEXPR u32 shift_right_to_even(u32 value, int shift) {
  if (shift > 31) return 0;
  return (value + (1U << (shift - 1)) - 1 + ((value >> shift) & 1)) >> shift;
}

/// Returns the code nearest to a magnitude given as fp32 bits, as if the format's exponent had no upper end.
KACHEL_CONSTEXPR u32 nearest_code(const NumberFormat& format, u32 magnitude) {
  const int dropped = 23 - format.mantissa_bits;
  const int rebias = 127 - format.bias;
  const int exponent = static_cast<int>(magnitude >> 23);
  if (exponent > rebias || rebias == 0) {
    return shift_right_to_even(magnitude - (static_cast<u32>(rebias) << 23), dropped);
  }
  return shift_right_to_even((magnitude & 0x7fffffU) | 0x800000U, dropped + 1 + rebias - exponent);
}

KACHEL_CONSTEXPR u32 encode_float(const NumberFormat& format, float value) {
  const u32 magnitude = bit_cast<u32>(value) & ~kFloatSign;
  const u32 sign = (bit_cast<u32>(value) & kFloatSign) != 0 ? sign_bit(format) : 0;
  if (magnitude > kFloatInfinity) {
    if (format.specials == Specials::none) return 0;
    return format.specials == Specials::fnuz ? sign_bit(format) : sign_bit(format) - 1;
  }
  const u32 ceiling = largest_finite_code(format) + (format.bits == 16 ? 1 : 0);
  const u32 code = lesser(nearest_code(format, magnitude), ceiling);
  return format.specials == Specials::fnuz && code == 0 ? 0 : sign | code;
}

KACHEL_CONSTEXPR int nearest_integer(float value, int lowest, int highest) {
  if ((bit_cast<u32>(value) & ~kFloatSign) > kFloatInfinity) return 0;
  const float clamped = lesser(greater(value, static_cast<float>(lowest)), static_cast<float>(highest));
  // From 2^23 to 2^24 fp32 holds just the integers, so the addition rounds, and to even.
  constexpr float kRounder = 12582912.0F;
  return bit_cast<int>(clamped + kRounder) - bit_cast<int>(kRounder);
}

KACHEL_CONSTEXPR int nearest_int32(float value) {
  if (value >= 0x1p31F) return 0x7fffffff;
  if (value <= -0x1p31F) return -0x7fffffff - 1;
  if ((bit_cast<u32>(value) & ~kFloatSign) > kFloatInfinity) return 0;
  const int even = static_cast<int>(value / 2) * 2;
  return even + nearest_integer(value - static_cast<float>(even), -2, 2);
}

KACHEL_CONSTEXPR float decode_e8m0(u32 code) {
  if (code == 0xff) return bit_cast<float>(kFloatNan);
  return bit_cast<float>(code == 0 ? 1U << 22 : code << 23);
}

KACHEL_CONSTEXPR u32 encode_e8m0(float value) {
  const u32 magnitude = bit_cast<u32>(value) & ~kFloatSign;
  if (magnitude > kFloatInfinity) return 0xff;
  // Code 0 is 2^-127, a subnormal in fp32, so the midpoint to code 1 is not where the others are.
  if (magnitude < 3U << 21) return 0;
  return lesser((magnitude + (1U << 22)) >> 23, 0xfeU);
}

/// Returns the value of a code, which must have no bits beyond the type's own. Only int32 is rounded.
KACHEL_CONSTEXPR float decode(Type type, u32 code) {
  switch (type) {
    case Type::fp32: return bit_cast<float>(code);
    case Type::bf16: return bit_cast<float>(code << 16);
    case Type::int8: return static_cast<float>(static_cast<int>(code ^ 0x80U) - 128);
    case Type::uint8:
    case Type::int4: return static_cast<float>(static_cast<int>(code) - format_of(type).bias);
    case Type::e8m0: return decode_e8m0(code);
    case Type::int32: return static_cast<float>(static_cast<int>(code));
    default: return decode_narrow_float(format_of(type), code);
  }
}

/// Returns the nearest code, with ties to even. fp16 and bf16 overflow to infinity, and the narrower types saturate.
/// NaN becomes zero in a type that has none. e8m0 ignores the sign and rounds ties up.
KACHEL_CONSTEXPR u32 encode(Type type, float value) {
  switch (type) {
    case Type::fp32: return bit_cast<u32>(value);
    case Type::int8: return static_cast<u32>(nearest_integer(value, -128, 127)) & 0xffU;
    case Type::uint8: return static_cast<u32>(nearest_integer(value, 0, 255));
    case Type::int4: return static_cast<u32>(nearest_integer(value, -8, 7) + 8);
    case Type::e8m0: return encode_e8m0(value);
    case Type::int32: return static_cast<u32>(nearest_int32(value));
    default: return encode_float(format_of(type), value);
  }
}

/// Returns the largest finite value of a narrow type.
KACHEL_CONSTEXPR float largest_value(Type type) { return decode(type, encode(type, 0x1p30F)); }

KACHEL_CONSTEXPR bool is_finite(float value) { return (bit_cast<u32>(value) & ~kFloatSign) < kFloatInfinity; }

}  // namespace detail
}  // namespace kachel
