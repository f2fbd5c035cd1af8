// Quantises a row's values into 8-bit codes and scales.
#pragma once

#include "kachel/ops/row.hpp"

namespace kachel::detail {

/// Magnitudes sort as their bits do, with NaN on top, so a maximum of these propagates NaN.
KACHEL_DEVICE u32 magnitude_bits(float value) { return bit_cast<u32>(value) & ~kFloatSign; }

struct Greater {
  template <class Value>
  KACHEL_DEVICE Value operator()(Value a, Value b) const {
    return greater(a, b);
  }
};

/// Returns at least the smallest normal float, whose inverse is still finite, or NaN if the group is not finite.
template <Type Code>
KACHEL_DEVICE float scale_for(u32 largest_magnitude) {
  constexpr float kLargestCode = Code == Type::int8 ? 127 : decode(Code, largest_finite_code(format_of(Code)));
  const float scale = greater(bit_cast<float>(largest_magnitude) / kLargestCode, 0x1p-126F);
  return largest_magnitude < kFloatInfinity ? scale : bit_cast<float>(kFloatNan);
}

/// Returns the codes nearest to values / scale.
template <Type Code, Distribution D>
KACHEL_DEVICE auto codes_for(Tile<Type::fp32, D> values, float scale) {
  constexpr int kElements = D.elements();
  const float inverse = arch::reciprocal(scale);
  Tile<Code, D> codes;
  if constexpr (Code == Type::int8) {
    // They are in range, so convert_tile's clamps would only cost time. The sum has the integer in its low byte.
    constexpr float kRounder = 0x1.8p23F;
    KACHEL_UNROLL
    for (int e = 0; e < kElements; ++e) codes.set_code(e, bit_cast<u32>(values.words[e] * inverse + kRounder) & 0xffU);
  } else {
    KACHEL_UNROLL
    for (int e = 0; e < kElements; ++e) values.words[e] *= inverse;
    convert_tile(codes, values);
  }
  return codes;
}

/// Quantises the whole span with one scale, which goes to column `group` of the scales.
template <RowConfig C, class Value>
KACHEL_DEVICE void quantize_span(const RowArguments& arguments, Row<C>& row, int group, const Value& value) {
  const auto magnitude = [&](Element e) KACHEL_INLINE_LAMBDA { return magnitude_bits(value(e)); };
  const float scale = scale_for<C.out>(row.fold(0U, magnitude, Greater{}));
  row.sweep([&](const auto& piece) KACHEL_INLINE_LAMBDA {
    store_tile(piece.template window<C.out>(arguments.out), codes_for<C.out>(piece.map(value), scale));
  });
  if (row.team().member() == 0) store_value<Type::fp32>(arguments.notes, {row.span().row, group}, scale);
}

/// Quantises with a scale for every C.group columns, which are one run in each of a few neighbouring lanes.
template <RowConfig C, class Value>
KACHEL_DEVICE void quantize_groups(const RowArguments& arguments, Row<C>& row, const Value& value) {
  constexpr int kSharers = C.group / C.run;
  row.sweep([&](const auto& piece) KACHEL_INLINE_LAMBDA {
    Tile<C.out, Row<C>::kShare> codes;
    KACHEL_UNROLL
    for (int first = 0; first < C.elements; first += C.run) {
      Tile<Type::fp32, Distribution{}.repeat(Axis::col, C.run)> values;
      u32 largest = 0;
      KACHEL_UNROLL
      for (int e = 0; e < C.run; ++e) {
        values.set(e, value(piece.at(first + e)));
        largest = greater(largest, magnitude_bits(values.get(e)));
      }
      const float scale = scale_for<C.out>(reduce_lanes<kSharers>(largest, Greater{}));
      codes.set_packet(first, codes_for<C.out>(values, scale).template packet<C.run>(0));
      const bool writes = lane_index() % kSharers == 0 && piece.contains(first);
      const int group = static_cast<int>(static_cast<u32>(piece.at(first).col) / C.group);
      store_value<Type::fp32>(arguments.notes, {writes ? row.span().row : -1, group}, scale);  // Row -1 drops it.
    }
    store_tile(piece.template window<C.out>(arguments.out), codes);
  });
}

/// Quantises value(element) in the groups that C asks for. `segment` counts along the row.
template <RowConfig C, class Value>
KACHEL_DEVICE void quantize_row(const RowArguments& arguments, Row<C>& row, int segment, const Value& value) {
  if constexpr (C.group == 0) {
    quantize_span(arguments, row, segment, value);
  } else if constexpr (C.group == kGroupsInTurn) {
    KACHEL_NO_UNROLL
    for (int group = 0; group < arguments.notes.cols; ++group) {
      const int first = group * arguments.group_size;
      const int length = lesser(arguments.group_size, greater(row.span().length - first, 0));
      Row<C> of_group(arguments, row.team(), {row.span().row, first, length});
      quantize_span(arguments, of_group, group, value);
    }
  } else {
    quantize_groups(arguments, row, value);
  }
}

}  // namespace kachel::detail
