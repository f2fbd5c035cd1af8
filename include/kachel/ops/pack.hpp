// This kernel checks a weight, quantises it, and puts it into the packed order.
#pragma once

#include "kachel/ops/pack_scales.hpp"

namespace kachel::detail {

/// Source is the plain weight's type: uint8 for codes that come with their scales.
template <Packing P, Type Source>
struct PackKernel : WeightOrder<P> {
  static KACHEL_DEVICE void run(const PackArguments& arguments) {
    if (arguments.phase == Phase::write) return write(arguments);
    PackFindings found;
    if (arguments.phase == Phase::survey_values) survey_values(arguments, found);
    if constexpr (kNarrow) {
      if (arguments.phase == Phase::survey_scales) survey_scales(arguments, found);
    }
    if constexpr (P.scale == Type::e8m0) {
      if (arguments.phase == Phase::survey_scales) survey_spans(arguments, found);
    }
    PackFindings* all = arguments.findings;
    report(all->bad_value, found.bad_value);
    report(all->wild_code, found.wild_code);
    report(all->too_dense, found.too_dense);
    report(all->bad_scale, found.bad_scale);
    report(all->bad_global, found.bad_global);
    report(all->bad_zero, found.bad_zero);
    report(all->beyond_int8, found.beyond_int8);
    report(all->scale_unfit_for_bf16, found.scale_unfit_for_bf16);
    report(all->scale_unfit_for_fp16, found.scale_unfit_for_fp16);
    report(all->tiny_scale, found.tiny_scale);
    report(all->unfoldable, found.unfoldable);
  }

 private:
  using Order = WeightOrder<P>;
  using Scales = PackScales<P, Source>;
  using Phase = PackArguments::Phase;
  using Element = Tile<Source, Distribution{}>;

  static constexpr bool kNarrow = is_narrow(P.codes);
  static constexpr bool kGivenCodes = Source == Type::uint8;
  static constexpr bool kQuantises = kNarrow && !kGivenCodes;

  static KACHEL_DEVICE void report(u64& first, u64 index) {
    if (index != PackFindings::kNone) arch::atomic_min(&first, index);
  }

  static KACHEL_DEVICE void note(u64& first, bool found, Coord where, int cols) {
    if (found) first = lesser(first, static_cast<u64>(where.row) * cols + where.col);
  }

  // ---- Values

  static KACHEL_DEVICE Element element_at(const PackArguments& arguments, PlainRow plain, int col) {
    return load_element(GlobalView<Source>(arguments.values), Order::in_values(arguments.shape, plain, col));
  }

  static KACHEL_DEVICE bool can_pack(float value) {
    if constexpr (kGivenCodes) return bits_of(P.codes) == 8 || value < 16;
    // Above this, the lowest code times the scale could pass the top of fp32. The comparisons also refuse NaN.
    if constexpr (kNarrow) return value > -0x1p127F && value < 0x1p127F;
    return Source == P.codes || is_finite(Order::template value_of<P.codes>(Order::template code_of<P.codes>(value)));
  }

  /// Bit i says that value `first` + i is not zero.
  static KACHEL_DEVICE u32 pattern_at(const PackArguments& arguments, PlainRow plain, int first) {
    constexpr u32 kMagnitude = ~0U >> (33 - bits_of(Source));
    u32 pattern = 0;
    KACHEL_UNROLL
    for (int i = 0; i < 4; ++i)
      pattern |= (element_at(arguments, plain, first + i).code(0) & kMagnitude) != 0 ? 1U << i : 0;
    return pattern;
  }

  static KACHEL_DEVICE u32 without_lowest(u32 bits) { return bits & (bits - 1); }
  static KACHEL_DEVICE u32 lowest_place(u32 bits) {
    return (bits & 1) != 0 ? 0 : (bits & 2) != 0 ? 1 : (bits & 4) != 0 ? 2 : 3;
  }

  /// Returns the nibble of metadata for a pattern. With fewer than two values, the lowest free places fill it up.
  static KACHEL_DEVICE u32 kept_places(u32 pattern) {
    while (without_lowest(pattern) == 0) pattern |= pattern + 1;
    return lowest_place(pattern) | lowest_place(without_lowest(pattern)) << 2;
  }

  static KACHEL_DEVICE void survey_values(const PackArguments& arguments, PackFindings& found) {
    const WeightShape& shape = arguments.shape;
    const i64 chunks = shape.packed_k / Order::kChunk;
    Order::for_each(shape.experts * shape.n, chunks, [&](int row, i64 chunk) KACHEL_INLINE_LAMBDA {
      const PlainRow plain{row / shape.n, row % shape.n};
      const int first = static_cast<int>(chunk) * Order::kChunk;
      float least = 0;
      float most = 0;
      KACHEL_NO_UNROLL
      for (int i = 0; i < Order::kChunk; ++i) {
        const int col = Order::plain_col(shape, plain, first + i);
        const float value = col >= 0 ? survey_value(arguments, plain, col, found) : 0;
        least = value < least ? value : least;
        most = value > most ? value : most;
        if constexpr (kGivenCodes && P.is_two_level()) {
          const bool wild = col >= 0 && !fits_int8(arguments, value, Order::in_scales(shape, plain, first));
          note(found.beyond_int8, wild, {row, col}, shape.k);
        }
      }
      if constexpr (kQuantises) Scales::cover(arguments, plain, Order::in_scales(shape, plain, first), least, most);
    });
  }

  static KACHEL_DEVICE bool fits_int8(const PackArguments& arguments, float code, Coord group) {
    const float product = (code - static_cast<float>(Scales::zero_at(arguments, group))) * Scales::at(arguments, group);
    return product >= -128 && product <= 127;
  }

  /// Checks one value, and returns it.
  static KACHEL_DEVICE float survey_value(const PackArguments& arguments, PlainRow plain, int col,
                                          PackFindings& found) {
    const Coord where = Order::in_values(arguments.shape, plain, col);
    const Element element = element_at(arguments, plain, col);
    const float value = element.get(0);
    note(found.bad_value, !can_pack(value), where, arguments.shape.k);
    if constexpr (kGivenCodes && is_fp8(P.codes)) {
      note(found.wild_code, !is_finite(decode(P.codes, element.code(0))), where, arguments.shape.k);
    }
    if constexpr (P.sparse) {
      const bool dense = col % 4 == 0 && without_lowest(without_lowest(pattern_at(arguments, plain, col))) != 0;
      note(found.too_dense, dense, where, arguments.shape.k);
    }
    return value;
  }

  // ---- Scales

  /// Quantisers give an all-zero group of mxfp4 the least scale there is, which should not slow the whole weight down.
  static KACHEL_DEVICE bool holds_only_zeros(const PackArguments& arguments, Coord group) {
    const WeightShape& shape = arguments.shape;
    if constexpr (kQuantises) return Scales::reach_at(arguments.reach, group) == 0;
    if (shape.group_of.data != nullptr) return false;
    KACHEL_NO_UNROLL
    for (int i = 0; i < shape.group_size; ++i) {
      const Coord where{group.row, group.col * shape.group_size + i};
      if (decode(P.codes, load_element(GlobalView<Source>(arguments.values), where).code(0)) != 0) return false;
    }
    return true;
  }

  static KACHEL_DEVICE void survey_scales(const PackArguments& arguments, PackFindings& found) {
    const WeightShape& shape = arguments.shape;
    Order::for_each(shape.experts * shape.scale_rows, shape.scale_cols, [&](int row, i64 col) KACHEL_INLINE_LAMBDA {
      const Coord where{row, static_cast<int>(col)};
      const float scale = Scales::at(arguments, where);
      note(found.bad_scale, !is_finite(scale), where, shape.scale_cols);
      note(found.bad_global, !is_finite(Scales::global_for(arguments, where)), where, shape.scale_cols);
      note(found.bad_zero, Scales::zero_at(arguments, where) > 16, where, shape.scale_cols);
      if constexpr (P.has_groups()) {
        if (P.scale == Type::e8m0 && scale < 0x1p-14F && holds_only_zeros(arguments, where)) return;
        const bool for_bf16 = can_dequantize_with(Type::bf16, scale, P.codes, P.zeros);
        const bool for_fp16 = can_dequantize_with(Type::fp16, scale, P.codes, P.zeros);
        note(found.scale_unfit_for_bf16, !for_bf16, where, shape.scale_cols);
        note(found.scale_unfit_for_fp16, !for_fp16, where, shape.scale_cols);
        note(found.tiny_scale, !can_dequantize_finely_with(scale, P.codes), where, shape.scale_cols);
      }
    });
  }

  /// Returns a row's largest e8m0 scale. The scale of a group of zeros does not count.
  static KACHEL_DEVICE float largest_scale(const PackArguments& arguments, int row) {
    float largest = 0;
    KACHEL_NO_UNROLL
    for (int col = 0; col < arguments.shape.scale_cols; ++col) {
      const float scale = Scales::at(arguments, {row, col});
      if (scale > largest && !holds_only_zeros(arguments, {row, col})) largest = scale;
    }
    return largest;
  }

  static KACHEL_DEVICE void survey_spans(const PackArguments& arguments, PackFindings& found) {
    const WeightShape& shape = arguments.shape;
    Order::for_each(shape.experts * shape.n, 1, [&](int row, i64 /*col*/) KACHEL_INLINE_LAMBDA {
      const float least = largest_scale(arguments, row) / (1 << kFoldedSpan);
      KACHEL_NO_UNROLL
      for (int col = 0; col < shape.scale_cols; ++col) {
        const bool too_small = Scales::at(arguments, {row, col}) < least && !holds_only_zeros(arguments, {row, col});
        note(found.unfoldable, too_small, {row, col}, shape.scale_cols);
      }
    });
  }

  // ---- Writing

  /// Padding is zero bits. It meets activations that are zero, or gives results that are dropped.
  template <Part Which, class CodeAt>
  static KACHEL_DEVICE void write_part(const PackArguments& arguments, const CodeAt& code_at) {
    Order::template Stored<Which>::write(arguments, [&](Coord where) KACHEL_INLINE_LAMBDA {
      const PlainRow plain = Order::plain_row(arguments.shape, where.row);
      return plain.row < 0 ? 0 : code_at(plain, where.col);
    });
  }

  static KACHEL_DEVICE void write(const PackArguments& arguments) {
    const WeightShape& shape = arguments.shape;
    write_part<Part::codes>(arguments, [&](PlainRow plain, int col) KACHEL_INLINE_LAMBDA {
      if constexpr (P.sparse)
        col = col / 4 * 4 + (kept_places(pattern_at(arguments, plain, col / 4 * 4)) >> (col % 4) & 3);
      return code_at(arguments, plain, col);
    });
    if constexpr (P.sparse) {
      write_part<Part::annex>(arguments, [&](PlainRow plain, int col) KACHEL_INLINE_LAMBDA {
        const u32 second = kept_places(pattern_at(arguments, plain, col + 4));
        return (kept_places(pattern_at(arguments, plain, col)) | second << 4) ^ kMetadataMask;
      });
    }
    if constexpr (P.has_groups()) {
      write_part<Part::scales>(arguments, [&](PlainRow plain, int col) KACHEL_INLINE_LAMBDA {
        return Order::template code_of<P.scale>(Scales::at(arguments, Order::in_scales(shape, plain, col)));
      });
    }
    if constexpr (P.zeros) {
      write_part<Part::annex>(arguments, [&](PlainRow plain, int col) KACHEL_INLINE_LAMBDA {
        return Scales::zero_at(arguments, Order::in_scales(shape, plain, col));
      });
    }
    if constexpr (Order::kScalesRows || Order::kHasGlobalScale || P.scale == Type::e8m0) write_row_scales(arguments);
  }

  static KACHEL_DEVICE u32 code_at(const PackArguments& arguments, PlainRow plain, int packed_col) {
    const int col = Order::plain_col(arguments.shape, plain, packed_col);
    if (col < 0) return 0;
    const Element element = element_at(arguments, plain, col);
    if constexpr (kGivenCodes || Source == P.codes) {
      return element.code(0);
    } else if constexpr (kQuantises) {
      return Scales::quantise(arguments, Order::in_scales(arguments.shape, plain, packed_col), element.get(0));
    } else {
      return Order::template code_of<P.codes>(element.get(0));
    }
  }

  static KACHEL_DEVICE void write_row_scales(const PackArguments& arguments) {
    const WeightShape& shape = arguments.shape;
    Order::for_each(shape.experts * shape.n, 1, [&](int row, i64 /*col*/) KACHEL_INLINE_LAMBDA {
      const PlainRow plain{row / shape.n, row % shape.n};
      const float scale = P.scale == Type::e8m0 ? largest_scale(arguments, row)
                          : Order::kScalesRows
                              ? Scales::at(arguments, Order::in_scales(shape, plain, 0))
                              : Scales::global_at(arguments, Order::in_global_scales(arguments, plain));
      Order::template write_code<Type::fp32>(arguments.row_scales, {row, 0}, bit_cast<u32>(scale));
    });
  }
};

}  // namespace kachel::detail
