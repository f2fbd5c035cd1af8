// Converts between tiles in registers.
#pragma once

#include "kachel/core/array.hpp"
#include "kachel/core/spread_fp4.hpp"
#include "kachel/tile/tile.hpp"

namespace kachel {
namespace detail {

template <Type T>
KACHEL_CONSTEXPR u32 pair_of(float value) {
  return encode(T, value) * 0x10001U;
}

template <Type T>
KACHEL_DEVICE u32 multiply_pairs(u32 a, u32 b) {
  return arch::fma_pairs<T>(a, b, 0x80008000U);  // Adding -0 changes nothing, not even a zero's sign.
}

template <Type T>
KACHEL_DEVICE u32 add_pairs(u32 a, u32 b) {
  constexpr u32 kOne = pair_of<T>(1);
  return arch::fma_pairs<T>(a, kOne, b);
}

/// Each word is spread_fp4 of what a plain tile holds.
template <Distribution D>
struct SpreadFp4Tile : Tile<Type::fp4, D> {};

/// These two codes become one register of 16-bit values. 8-bit codes are the word's two low bytes. 4-bit codes are
/// nibbles `index` and `index` + 4, so that one mask extracts both.
struct CodePair {
  u32 word = 0;
  int index = 0;
  bool spread = false;  ///< The word comes from a SpreadFp4Tile.
};

/// Whether the neighbours of `wide` lie in `codes` as CodePair wants them.
KACHEL_CONSTEXPR bool holds_pairs(Type type, const Distribution& codes, const Distribution& wide) {
  return is_narrow(type) && wide.elements() % 2 == 0 &&
         codes.element.index_at(wide.element.place(1)) == (bits_of(type) == 4 ? 4 : 1);
}

/// Returns the codes for one register of a tile in the distribution Wide.
template <Distribution Wide, Type T, Distribution D>
KACHEL_DEVICE CodePair code_pair(const Tile<T, D>& codes, int word) {
  const int first = index_at<D.element>(place<Wide.element>(2 * word));
  if constexpr (bits_of(T) == 4) {
    return {codes.words[first / 8], first % 8};
  } else {
    return {codes.template packet<2>(first).words[0]};
  }
}

template <Distribution Wide, Distribution D>
KACHEL_DEVICE CodePair code_pair(const SpreadFp4Tile<D>& codes, int word) {
  CodePair pair = code_pair<Wide, Type::fp4>(codes, word);
  pair.spread = true;
  return pair;
}

/// This is tiny_bf16_pair for the two 8-bit floats in either half of a word.
template <Type From>
KACHEL_DEVICE u32 tiny_fp8_pair(u32 word, bool upper) {
  constexpr int kShift = 7 - format_of(From).mantissa_bits;
  return (arch::pick_bytes(word, 0, upper ? 0xb3a2 : 0x9180) << kShift) & ((0x8000U | 0x7fU << kShift) * 0x10001U);
}

/// Returns the codes' bits, shifted into the matching fields of a bf16 pair. That makes the values too small by
/// 2^tiny_exponent, with no rounding, as bf16 has subnormals. An integer comes out unsigned, offset by half its range.
/// NaN and infinity come out as numbers.
template <Type From>
KACHEL_DEVICE u32 tiny_bf16_pair(CodePair codes) {
  const bool high = codes.index % 2 == 1;
  if constexpr (From == Type::int8) {
    return arch::pick_bytes(codes.word, 0, 0x4140) ^ 0x00800080U;
  } else if constexpr (is_fp8(From)) {
    return tiny_fp8_pair<From>(codes.word, false);
  } else {
    const u32 nibbles = (codes.word >> (codes.index / 2 * 8)) & (high ? 0x00f000f0U : 0x000f000fU);
    if constexpr (From == Type::int4) return nibbles;
    if (codes.spread) return spread_pair_in_place(codes.word, codes.index) & kFp4InBf16;
    // The product has two copies of a nibble: one with its sign in place, and one with the rest.
    return (nibbles * (high ? 0x104U : 0x1040U)) & kFp4InBf16;
  }
}

/// For int4 this is the exponent of a byte's low nibble. That of the high nibble is 4 less.
KACHEL_CONSTEXPR int tiny_exponent(Type from) { return is_integer(from) ? 133 : 127 - format_of(from).bias; }

KACHEL_CONSTEXPR float power_of_two(int exponent) { return bit_cast<float>(static_cast<u32>(127 + exponent) << 23); }

/// A code becomes the low mantissa bits of a number whose last place is worth 1, and that number is then subtracted.
template <Type To>
KACHEL_DEVICE u32 widen_int4_pair(CodePair codes) {
  constexpr float kBase = To == Type::fp16 ? 1024 : 128;
  constexpr u32 kBaseBits = pair_of<To>(kBase);
  if (To == Type::fp16 && codes.index % 2 == 1) {
    // fp16's mantissa has room for a code in its second nibble, which saves a shift.
    constexpr u32 kSixteenth = pair_of<To>(1.0F / 16);
    constexpr u32 kOffset = pair_of<To>(-kBase / 16 - 8);
    const u32 nibbles = arch::mask_and_set(codes.word >> (4 * codes.index - 4), 0x00f000f0U, kBaseBits);
    return arch::fma_pairs<To>(nibbles, kSixteenth, kOffset);
  }
  constexpr u32 kOffset = pair_of<To>(-kBase - 8);
  return add_pairs<To>(arch::mask_and_set(codes.word >> (4 * codes.index), 0x000f000fU, kBaseBits), kOffset);
}

/// Returns two fp4 codes in the matching fields of an fp16 pair, which makes them too small by 2^14.
KACHEL_DEVICE u32 tiny_fp4_in_fp16(CodePair codes) {
  const u32 signs = codes.spread ? spread_pair_in_place(codes.word, codes.index) : codes.word << (12 - 4 * codes.index);
  const u32 magnitudes = codes.spread ? signs << 3 : signs >> 3;
  return arch::mask_and_set(signs, 0x80008000U, magnitudes & 0x0e000e00U);
}

template <Type From>
KACHEL_DEVICE u32 widen_to_fp16_pair(CodePair codes) {
  constexpr Type kTo = Type::fp16;
  if constexpr (From == Type::fp4) {
    constexpr u32 kRebias = pair_of<kTo>(0x1p14F);
    return multiply_pairs<kTo>(tiny_fp4_in_fp16(codes), kRebias);
  } else if constexpr (From == Type::int8) {
    constexpr u32 kOffset = pair_of<kTo>(-1024 - 128);
    return add_pairs<kTo>(arch::pick_bytes(codes.word, 0x64, 0x4140) ^ 0x00800080U, kOffset);
  } else if constexpr (From == Type::bf8) {
    return arch::pick_bytes(codes.word, 0, 0x1404);  // bf8 is the high byte of an fp16.
  } else if constexpr (traits_of(kArch).fp8_conversions) {
    return arch::widen_fp8_pair(codes.word);
  } else {
    constexpr u32 kRebias = pair_of<kTo>(256);
    const u32 high_bytes = arch::pick_bytes(codes.word, 0, 0x1404);
    const u32 magnitudes = (high_bytes >> 1) & 0x3f803f80U;
    const u32 nans = (magnitudes + 0x00800080U) & 0x40004000U;  // Only NaN's code carries into the exponent's top bit.
    return multiply_pairs<kTo>(magnitudes | nans | (high_bytes & 0x80008000U), kRebias);
  }
}

/// The conversion is exact for every code.
template <Type To, Type From>
KACHEL_DEVICE u32 widen_pair(CodePair codes) {
  if constexpr (From == Type::int4) {
    return widen_int4_pair<To>(codes);
  } else if constexpr (To == Type::fp16) {
    return widen_to_fp16_pair<From>(codes);
  } else if constexpr (From == Type::fp4) {
    constexpr u32 kRebias = pair_of<To>(power_of_two(tiny_exponent(From)));
    return multiply_pairs<To>(tiny_bf16_pair<From>(codes), kRebias);
  } else {
    const u32 halves = widen_to_fp16_pair<From>(codes);
    const float first = arch::widen_fp16(halves & 0xffffU);
    const float second = arch::widen_fp16(halves >> 16);
    // The values are exact in bf16, and most of AMD's GPUs would take five instructions to round each.
    if constexpr (is_amd(kArch)) return arch::pick_bytes(bit_cast<u32>(first), bit_cast<u32>(second), 0x7632);
    return arch::round_to_pair<To>(first, second);
  }
}

/// Returns elements `first` and `first` + 1 as fp8 or bf8, in the low half of a word.
template <Type To, Type From, Distribution D>
KACHEL_DEVICE u32 narrow_pair(const Tile<From, D>& from, int first) {
  if constexpr (From == Type::fp16) {
    return arch::narrow_fp16_pair<To>(from.words[first / 2]);
  } else {
    return arch::round_to_fp8_pair<To>(from.get(first), from.get(first + 1));
  }
}

}  // namespace detail

/// Rounds to nearest. Each thread must hold the same elements of both tiles, in any order. 4-bit codes widen to a
/// 16-bit type much faster if they are in interleaved() order.
template <Type To, Distribution D, Type From, Distribution Source>
KACHEL_DEVICE void convert_tile(Tile<To, D>& to, const Tile<From, Source>& from) {
  static_assert(D.thread == Source.thread && D.shape() == Source.shape(),
                "convert_tile needs two tiles of the same distribution");
  using Result = Tile<To, D>;
  if constexpr (detail::is_half(To) && detail::holds_pairs(From, Source, D)) {
    KACHEL_UNROLL
    for (int i = 0; i < Result::kWords; ++i) to.words[i] = detail::widen_pair<To, From>(detail::code_pair<D>(from, i));
  } else if constexpr (To == From) {
    to = rearranged<D>(from);
  } else if constexpr (!(D == Source)) {
    convert_tile(to, rearranged<D>(from));
  } else if constexpr (detail::is_half(To) && Result::kElements % 2 == 0) {
    KACHEL_UNROLL
    for (int i = 0; i < Result::kWords; ++i) {
      to.words[i] = detail::arch::round_to_pair<To>(from.get(2 * i), from.get(2 * i + 1));
    }
  } else if constexpr (detail::is_fp8(To) && Result::kElements % 4 == 0 && detail::traits_of(kArch).fp8_conversions) {
    KACHEL_UNROLL
    for (int i = 0; i < Result::kWords; ++i) {
      to.words[i] = detail::narrow_pair<To>(from, 4 * i) | detail::narrow_pair<To>(from, 4 * i + 2) << 16;
    }
  } else {
    KACHEL_UNROLL
    for (int e = 0; e < Result::kElements; ++e) to.set(e, from.get(e));
  }
}

/// Returns half of each value, exactly, in the format that gfx942 multiplies. FNUZ's bias is greater by one, so the
/// bits stay as they are, except for the NaNs and for -0, which is FNUZ's NaN.
template <Distribution D>
KACHEL_DEVICE auto halved_into_fnuz(const Tile<Type::fp8, D>& tile) {
  constexpr u32 kSigns = 0x80808080U;
  Tile<Type::fp8_fnuz, D> result;
  KACHEL_UNROLL
  for (int i = 0; i < Tile<Type::fp8, D>::kWords; ++i) {
    const u32 magnitudes = tile.words[i] & ~kSigns;
    const u32 not_zero = (magnitudes + ~kSigns) & kSigns;
    const u32 nan = (magnitudes + 0x01010101U) & kSigns;
    result.words[i] = (magnitudes ^ (nan - (nan >> 7))) | (tile.words[i] & not_zero) | nan;
  }
  return result;
}

}  // namespace kachel
