// Converts narrow codes, with their scales and zero points, to 16-bit values in the fewest instructions.
#pragma once

#include "kachel/core/scaling.hpp"
#include "kachel/tile/convert.hpp"

namespace kachel {
namespace detail {

/// Holds one value for each Block of a tile of codes. That tile starts at column `first_col` of what `values` covers.
template <Coord Block, Type T, Distribution D>
struct PerBlock {
  static constexpr Type kType = T;
  static constexpr int kRows = Block.row;
  static constexpr int kCols = Block.col;

  Tile<T, D> values;
  int first_col = 0;
  bool are_multipliers = false;  ///< The values come from fp4_multipliers.

  /// Returns the element for a position that is counted from this thread's first code.
  KACHEL_DEVICE int index_for(Coord where) const {
    return index_at<D.element>({where.row / kRows, (first_col + where.col) / kCols});
  }

  template <Distribution Codes>
  KACHEL_DEVICE void check() const {
    static_assert(Block.col % (Codes.thread.place(Codes.threads() - 1).col + Codes.run(Axis::col)) == 0,
                  "a block must be a multiple of the columns across which the threads lie");
    static_assert(D.thread == Codes.one_per_row().one_per(Block).thread,
                  "scales and zeros must lie in the threads of one_per_row().one_per(Block)");
    KACHEL_EXPECT((first_col % Block.col == 0 || first_col % Block.col + Codes.shape().col <= Block.col) &&
                      first_col + Codes.shape().col <= D.shape().col * Block.col,
                  "there are too few scales or zeros, or the first column is inside a block that the codes leave");
  }
};

}  // namespace detail

template <Coord Block, Type T, Distribution D>
KACHEL_DEVICE auto per_block(const Tile<T, D>& values, int first_col = 0) {
  return detail::PerBlock<Block, T, D>{values, first_col};
}

/// Stands in for scales or zeros that a format does not have.
struct Absent {
  template <Distribution Codes>
  KACHEL_DEVICE void check() const {}
};

namespace detail {

template <class T>
inline constexpr bool kIsAbsent = false;
template <>
inline constexpr bool kIsAbsent<Absent> = true;

/// Returns this element and its neighbour as a pair of 16-bit values. They must pass can_dequantize_with.
template <Type To, Type From, Distribution D>
KACHEL_DEVICE u32 word_as(const Tile<From, D>& tile, int element) {
  constexpr bool kInPairs = Tile<From, D>::kElements % 2 == 0;
  const int first = element / 2 * 2;
  if constexpr (To == From) {
    return tile.words[element / 2];
  } else if constexpr (From == Type::e8m0 && To == Type::bf16 && kInPairs) {
    return arch::pick_bytes(tile.words[first / 4], 0, first % 4 == 0 ? 0x4140 : 0x4342) << 7;
  } else if constexpr (From == Type::uint8 && kInPairs) {
    // This is the trick of widen_int4_pair.
    constexpr float kBase = To == Type::fp16 ? 1024 : 128;
    constexpr u32 kBaseBits = pair_of<To>(kBase);
    constexpr u32 kOffset = pair_of<To>(-kBase);
    return add_pairs<To>(arch::pick_bytes(tile.words[first / 4], kBaseBits, first % 4 == 0 ? 0x5150 : 0x5352), kOffset);
  } else if constexpr (is_fp8(From) && To == Type::bf16 && kInPairs) {
    constexpr u32 kRebias = pair_of<To>(power_of_two(tiny_exponent(From)));
    return multiply_pairs<To>(tiny_fp8_pair<From>(tile.words[first / 4], first % 4 != 0), kRebias);
  } else if constexpr (is_fp8(From) && kInPairs) {
    return widen_pair<To, From>({tile.template packet<2>(first).words[0]});
  } else {
    return arch::round_to_pair<To>(tile.get(first), tile.get(kInPairs ? first + 1 : element));
  }
}

/// Returns the value for a position, times Factor, in both halves of a word.
template <Type To, u32 Factor = pair_of<To>(1), class Values>
KACHEL_DEVICE u32 splat(const Values& blocks, Coord where) {
  if constexpr (kIsAbsent<Values>) {
    return Factor;
  } else {
    const int element = blocks.index_for(where);
    const bool upper = element % 2 == 1;
    u32 word = word_as<To>(blocks.values, element);
    if (Factor != pair_of<To>(1) && !blocks.are_multipliers) word = multiply_pairs<To>(word, Factor);
    // A long group amortises the extra instruction, and ptxas then needs fewer registers.
    if constexpr (Values::kCols > 32) return arch::pick_bytes(word, 0, upper ? 0x3232 : 0x1010);
    return arch::double_half(word, upper);
  }
}

/// Returns code - zero, exactly.
template <Type To, Type From, class Zeros>
KACHEL_DEVICE u32 centred_pair(CodePair codes, const Zeros& zeros, Coord where) {
  const u32 wide = widen_pair<To, From>(codes);
  if constexpr (kIsAbsent<Zeros>) {
    return wide;
  } else {
    constexpr u32 kUsualZero = pair_of<To>(8);
    return add_pairs<To>(wide, add_pairs<To>(splat<To, pair_of<To>(-1)>(zeros, where), kUsualZero));
  }
}

/// Returns the factor that brings a tiny pair to its true size, divided by the shortfall.
KACHEL_CONSTEXPR u32 gain_for(int exponent) {
  return pair_of<Type::bf16>(power_of_two(exponent - 64) / dequantize_shortfall(Type::bf16) * 0x1p64F);
}

/// Returns the multipliers that scale_tiny_pair applies to fp4, so that one lane can prepare them for others.
template <Type T, Distribution D>
KACHEL_DEVICE auto fp4_multipliers(const Tile<T, D>& scales) {
  constexpr u32 kGain = gain_for(tiny_exponent(Type::fp4));
  Tile<Type::bf16, D> multipliers;
  KACHEL_UNROLL
  for (int i = 0; i < Tile<Type::bf16, D>::kWords; ++i)
    multipliers.words[i] = multiply_pairs<Type::bf16>(word_as<Type::bf16>(scales, 2 * i), kGain);
  return multipliers;
}

/// One multiply-add takes a tiny pair to its size, applies the scale and cancels an integer's offset, whose product
/// with the scale is exact. That of a zero point is not, so it takes a second instruction. A scale of 1 would need a
/// multiplier of up to 2^133, hence dequantize_shortfall.
template <Type From, int Exponent, class Scales, class Zeros>
KACHEL_DEVICE u32 scale_tiny_pair(u32 tiny, const Scales& scales, const Zeros& zeros, Coord where) {
  constexpr Type kTo = Type::bf16;
  constexpr float kShortfall = dequantize_shortfall(kTo);
  constexpr u32 kGain = gain_for(Exponent);
  if constexpr (!kIsAbsent<Zeros>) {
    const u32 centred = arch::fma_pairs<kTo>(tiny, kGain, splat<kTo, pair_of<kTo>(-1 / kShortfall)>(zeros, where));
    return kIsAbsent<Scales> ? centred : multiply_pairs<kTo>(centred, splat<kTo>(scales, where));
  } else if constexpr (is_integer(From)) {
    constexpr u32 kOffset = pair_of<kTo>(-(largest_value(From) + 1) / kShortfall);
    return arch::fma_pairs<kTo>(tiny, splat<kTo, kGain>(scales, where), splat<kTo, kOffset>(scales, where));
  } else {
    return multiply_pairs<kTo>(tiny, splat<kTo, kGain>(scales, where));
  }
}

template <Type To, Type From, class Scales, class Zeros>
KACHEL_DEVICE u32 dequantize_pair(CodePair codes, const Scales& scales, const Zeros& zeros, Coord where) {
  if constexpr (To == Type::fp16) {
    const u32 centred = centred_pair<To, From>(codes, zeros, where);
    return kIsAbsent<Scales> ? centred : multiply_pairs<To>(centred, splat<To>(scales, where));
  } else {
    const u32 tiny = tiny_bf16_pair<From>(codes);
    if constexpr (From == Type::int4) {
      if (codes.index % 2 == 1) return scale_tiny_pair<From, tiny_exponent(From) - 4>(tiny, scales, zeros, where);
    }
    return scale_tiny_pair<From, tiny_exponent(From)>(tiny, scales, zeros, where);
  }
}

/// Multiplies a bf16 pair of From's values by a scale of type Scale.
template <Type From, Type Scale>
KACHEL_DEVICE u32 scale_pair_finely(u32 pair, float scale) {
  constexpr Type kTo = Type::bf16;
  constexpr u32 kHighHalf = 0xffff0000U;
  if constexpr (scales_in_two_parts(From, Scale)) {
    const auto twice = [](float value)
                           KACHEL_INLINE_LAMBDA { return arch::pick_bytes(bit_cast<u32>(value), 0, 0x3232); };
    const float rest = scale - bit_cast<float>(bit_cast<u32>(scale) & kHighHalf);
    return arch::fma_pairs<kTo>(pair, twice(scale), multiply_pairs<kTo>(pair, twice(rest)));
  } else {
    return arch::round_to_pair<kTo>(bit_cast<float>(pair << 16) * scale, bit_cast<float>(pair & kHighHalf) * scale);
  }
}

template <Type To, Distribution D, class Codes, class Zeros, class Convert>
KACHEL_DEVICE void for_each_pair(Tile<To, D>& to, const Codes& codes, const Zeros& zeros, const Convert& convert) {
  constexpr Distribution kSource = Codes::kDistribution;
  static_assert(is_half(To) && D.thread == kSource.thread && holds_pairs(Codes::kType, kSource, D),
                "only fp8, bf8, int8, and interleaved 4-bit codes, can be dequantised, and only to fp16 or bf16");
  static_assert(kIsAbsent<Zeros> || Codes::kType == Type::int4, "only int4 has zero points");
  zeros.template check<D>();
  KACHEL_UNROLL
  for (int i = 0; i < Tile<To, D>::kWords; ++i) to.words[i] = convert(code_pair<D>(codes, i), place<D.element>(2 * i));
}

}  // namespace detail

/// Computes to = (codes - zeros) * scales / dequantize_shortfall(To), for finite codes and for scales that pass
/// can_dequantize_with. Scales and zeros are each a PerBlock or Absent. Zeros are uint8 up to 16, in place of int4's 8.
template <Type To, Distribution D, class Codes, class Scales = Absent, class Zeros = Absent>
KACHEL_DEVICE void dequantize_tile(Tile<To, D>& to, const Codes& codes, const Scales& scales = {},
                                   const Zeros& zeros = {}) {
  scales.template check<D>();
  detail::for_each_pair(to, codes, zeros, [&](detail::CodePair pair, Coord where) KACHEL_INLINE_LAMBDA {
    return detail::dequantize_pair<To, Codes::kType>(pair, scales, zeros, where);
  });
}

/// This is dequantize_tile for scales that bf16 need not hold, in two or three times the instructions. They must pass
/// can_dequantize_finely_with. The product is formed in fp32's precision, and then rounded to bf16.
template <Distribution D, class Codes, class Scales, class Zeros = Absent>
KACHEL_DEVICE void dequantize_tile_finely(Tile<Type::bf16, D>& to, const Codes& codes, const Scales& scales,
                                          const Zeros& zeros = {}) {
  scales.template check<D>();
  detail::for_each_pair(to, codes, zeros, [&](detail::CodePair pair, Coord where) KACHEL_INLINE_LAMBDA {
    const u32 unscaled = detail::dequantize_pair<Type::bf16, Codes::kType>(pair, Absent{}, zeros, where);
    return detail::scale_pair_finely<Codes::kType, Scales::kType>(unscaled, scales.values.get(scales.index_for(where)));
  });
}

/// Computes to = codes - zeros exactly, for a caller that applies the scales to its accumulator.
template <Type To, Distribution D, class Codes, class Zeros>
KACHEL_DEVICE void centre_tile(Tile<To, D>& to, const Codes& codes, const Zeros& zeros) {
  if constexpr (detail::is_fp8(To)) {
    Tile<Type::fp16, D> wide;
    centre_tile(wide, codes, zeros);
    convert_tile(to, wide);
  } else {
    detail::for_each_pair(to, codes, zeros, [&](detail::CodePair pair, Coord where) KACHEL_INLINE_LAMBDA {
      return detail::centred_pair<To, Codes::kType>(pair, zeros, where);
    });
  }
}

}  // namespace kachel
