// Expands 4-bit codes, exactly, to the types that multiply 8-bit activations. Four codes at a time are handled as the
// bytes of one word.
#pragma once

#include "kachel/tile/dequantize.hpp"

namespace kachel::detail {

inline constexpr u32 kEachByte = 0x01010101U;

/// Returns the four int4 codes of one register of a tile in the distribution D, one to a byte.
template <Distribution D, class Codes>
KACHEL_DEVICE u32 codes_in_bytes(const Codes& codes, int word) {
  static_assert(Codes::kType == Type::int4 && holds_pairs(Type::int4, Codes::kDistribution, D));
  const CodePair low = code_pair<D>(codes, 2 * word);
  const CodePair high = code_pair<D>(codes, 2 * word + 1);
  const u32 selector = 0x6420 + low.index / 2 * 0x11 + high.index / 2 * 0x1100;
  const int low_shift = low.index % 2 * 4;
  const int high_shift = high.index % 2 * 4;
  // Where the shift can come last, the registers of two rows share their permutation.
  const u32 bytes = low_shift == high_shift
                        ? arch::pick_bytes(low.word, high.word, selector) >> low_shift
                        : arch::pick_bytes(low.word >> low_shift, high.word >> high_shift, selector);
  return bytes & 0x0f * kEachByte;
}

/// Returns the uint8 for a position, or Usual if there are none.
template <u32 Usual, class Values>
KACHEL_DEVICE u32 integer_at([[maybe_unused]] const Values& blocks, [[maybe_unused]] Coord where) {
  if constexpr (kIsAbsent<Values>) {
    return Usual;
  } else {
    static_assert(Values::kType == Type::uint8);
    return blocks.values.code(blocks.index_for(where));
  }
}

/// Computes to = (codes - zeros) * scales, where the scales are integers and each product fits int8. One that does not
/// fit spoils only its own column, and the later ones of its four.
template <Distribution D, class Codes, class Scales, class Zeros>
KACHEL_DEVICE void expand_to_int8(Tile<Type::int8, D>& to, const Codes& codes, const Scales& scales,
                                  const Zeros& zeros) {
  scales.template check<D>();
  zeros.template check<D>();
  KACHEL_UNROLL
  for (int i = 0; i < Tile<Type::int8, D>::kWords; ++i) {
    const Coord where = place<D.element>(4 * i);
    const u32 scale = integer_at<1>(scales, where);
    // With 128 added, each product is from 0 to 255, so no byte borrows from its neighbour. The compiler would take
    // the scale out as a common factor, which costs an addition for each word.
    u32 offset = 0x80 * kEachByte - integer_at<8>(zeros, where) * kEachByte * scale;
    if constexpr (!kIsAbsent<Scales>) offset = static_cast<u32>(arch::opaque(static_cast<int>(offset)));
    to.words[i] = (codes_in_bytes<D>(codes, i) * scale + offset) ^ 0x80 * kEachByte;
  }
}

/// The bytes from 0 to 16, read as fp8, are those integers divided by this.
inline constexpr float kInt4InFp8Shortfall = 0x1p9F;

/// Computes to = (codes - zeros) / kInt4InFp8Shortfall.
template <Distribution D, class Codes, class Zeros>
KACHEL_DEVICE void expand_to_fp8(Tile<Type::fp8, D>& to, const Codes& codes, const Zeros& zeros) {
  zeros.template check<D>();
  KACHEL_UNROLL
  for (int i = 0; i < Tile<Type::fp8, D>::kWords; ++i) {
    const u32 zero = integer_at<8>(zeros, place<D.element>(4 * i)) * kEachByte;
    const u32 bytes = codes_in_bytes<D>(codes, i);
    const u32 signs = 0x7f * kEachByte + zero - bytes;
    to.words[i] = arch::mask_and_set(signs, 0x80 * kEachByte, arch::byte_distances(bytes, zero));
  }
}

/// fold_fp4's results are this much larger than the weight's values over their row's largest scale.
inline constexpr float kFoldedExcess = 2;

/// Returns what fold_fp4 adds to the exponents of a row whose largest e8m0 scale is this fp32. An exponent then lies
/// from 1 to 15, if its scale is within kFoldedSpan of the largest.
KACHEL_DEVICE u32 folding_offset(float largest) { return kFoldedSpan + 1 - (bit_cast<u32>(largest) >> 23); }

/// Multiplies fp4 codes by their e8m0 scales, over the largest of their row. `offsets` has each row's folding_offset. A
/// scale out of range is right only for a group of zeros.
template <Distribution D, class Codes, class Scales, Distribution Rows>
KACHEL_DEVICE void fold_fp4(Tile<Type::fp16, D>& to, const Codes& codes, const Scales& scales,
                            const Tile<Type::int32, Rows>& offsets) {
  constexpr Type kTo = Type::fp16;
  constexpr u32 kGain = pair_of<kTo>(0x1p15F);
  static_assert(Rows.element.index_at(decltype(scales.values)::kDistribution.element.place(1)) == 1,
                "the two scales of a pair must be those of two rows");
  scales.template check<D>();
  for_each_pair(to, codes, Absent{}, [&](CodePair pair, Coord where) KACHEL_INLINE_LAMBDA {
    const int scale = scales.index_for(where);
    const int row = index_at<Rows.element>(where) / 2 * 2;
    const u32 exponents = arch::pick_bytes(scales.values.words[scale / 4], 0, scale % 4 < 2 ? 0x4140 : 0x4342);
    const u32 offset = offsets.words[row] % 16 << 10 | offsets.words[row + 1] % 16 << 26;
    // The mask keeps any scale finite.
    const u32 multipliers = multiply_pairs<kTo>(((exponents << 10) + offset) & 0x3c003c00U, kGain);
    return multiply_pairs<kTo>(tiny_fp4_in_fp16(pair), arch::double_half(multipliers, scale % 2 == 1));
  });
}

/// Returns the magnitudes of one code of each half of two spread_fp4 words, as the four nibbles of a selector.
KACHEL_DEVICE u32 fp4_magnitudes(u32 first, u32 second, int index) {
  const u32 low = arch::pick_bytes(first, second, 0x6240);
  const u32 high = arch::pick_bytes(first, second, 0x7351);
  const u32 bytes = index == 0   ? arch::mask_and_set(low >> 6, 3 * kEachByte, high << 2 & 4 * kEachByte)
                    : index == 3 ? arch::mask_and_set(high >> 5, 3 * kEachByte, high & 4 * kEachByte)
                                 : low >> (index == 1 ? 3 : 0) & 7 * kEachByte;
  return bytes + (bytes >> 12);
}

/// In bf8 the eight magnitudes times a scale are two words, in which a byte permutation looks up four codes at once.
template <Distribution D, class Scales, Distribution Source, Distribution Rows>
KACHEL_DEVICE void fold_fp4(Tile<Type::bf8, D>& to, const SpreadFp4Tile<Source>& codes, const Scales& scales,
                            const Tile<Type::int32, Rows>& offsets) {
  // These are 0, 0.5, 1, 1.5, 2, 3, 4 and 6 times 2^-14, and what doubles all but the zero.
  constexpr u32 kSmall = 0x06040000;
  constexpr u32 kLarge = 0x0e0c0a08;
  constexpr u32 kDoubleSmall = 0x04040400;
  constexpr u32 kDoubleLarge = 0x04040404;
  scales.template check<D>();
  KACHEL_UNROLL
  for (int i = 0; i < Tile<Type::bf8, D>::kWords; ++i) {
    const Coord where = place<D.element>(4 * i);
    const u32 exponent = scales.values.code(scales.index_for(where)) + offsets.words[index_at<Rows.element>(where)];
    const CodePair first = code_pair<D>(codes, 2 * i);
    const CodePair second = code_pair<D>(codes, 2 * i + 1);
    KACHEL_EXPECT(first.index == second.index, "the two pairs of a register must lie alike in their words");
    const u32 magnitudes = arch::pick_bytes(exponent * kDoubleSmall + kSmall, exponent * kDoubleLarge + kLarge,
                                            fp4_magnitudes(first.word, second.word, first.index));
    const u32 signs = arch::pick_bytes(first.word, second.word, 0x7531) << (15 - spread_place(4 * first.index + 3));
    to.words[i] = arch::mask_and_set(signs, 0x80 * kEachByte, magnitudes);
  }
}

}  // namespace kachel::detail
