// This kernel reads a packed weight's values, or its codes, scales and zeros, back in the plain order.
#pragma once

#include "kachel/ops/weight_order.hpp"

namespace kachel::detail {

template <Packing P>
struct UnpackKernel : WeightOrder<P> {
  static KACHEL_DEVICE void run(const PackArguments& arguments) {
    if (arguments.values.data != nullptr || arguments.codes.data != nullptr) write_elements(arguments);
    if constexpr (is_narrow(P.codes)) {
      if (arguments.scales.data != nullptr || arguments.zeros.data != nullptr) write_groups(arguments);
    }
    if (arguments.global_scales.data == nullptr) return;
    const int each = arguments.global_scales.rows / arguments.shape.experts;
    Order::for_each(arguments.shape.experts * each, 1, [&](int index, i64 /*col*/) KACHEL_INLINE_LAMBDA {
      const float scale = arguments.shape.n == 0 ? 1 : row_scale(arguments, {index / each, index % each});
      Order::template write_code<Type::fp32>(arguments.global_scales, {index, 0}, bit_cast<u32>(scale));
    });
  }

 protected:
  using Order = WeightOrder<P>;
  // Up to 12.6, NVRTC refuses a member of a template argument as one side of ?: unless it is copied first.
  static constexpr Type kPlainCodes = is_half(P.codes) ? Type{P.codes} : Type::uint8;

  template <Part Which>
  static KACHEL_DEVICE u32 read(const PackArguments& arguments, Coord where) {
    return Order::template Stored<Which>::read(arguments, where);
  }

  static KACHEL_DEVICE float row_scale(const PackArguments& arguments, PlainRow plain) {
    if constexpr (!Order::kScalesRows && !Order::kHasGlobalScale) return 1;
    return Order::template read_value<Type::fp32>(arguments.row_scales, Order::in_values(arguments.shape, plain, 0));
  }

  static KACHEL_DEVICE u32 code_at(const PackArguments& arguments, Coord where) {
    if constexpr (P.sparse) {
      const u32 places = (read<Part::annex>(arguments, where) ^ kMetadataMask) >> (where.col % 8 / 4 * 4);
      const u32 own = where.col % 4;
      if (own != (places & 3) && own != (places >> 2 & 3)) return 0;
      where.col = where.col / 4 * 4 + (own == (places & 3) ? 0 : 2);
    }
    return read<Part::codes>(arguments, where);
  }

  static KACHEL_DEVICE float scaled_in_group(const PackArguments& arguments, Coord where, u32 code) {
    float value = Order::template value_of<P.codes>(code);
    if constexpr (P.zeros) value += 8 - static_cast<float>(read<Part::annex>(arguments, where));
    if constexpr (P.has_groups()) value *= Order::template value_of<P.scale>(read<Part::scales>(arguments, where));
    return value;
  }

 private:
  static KACHEL_DEVICE void write_elements(const PackArguments& arguments) {
    const WeightShape& shape = arguments.shape;
    Order::for_each(shape.experts * shape.n, shape.packed_k, [&](int row, i64 packed_col) KACHEL_INLINE_LAMBDA {
      const PlainRow plain{row / shape.n, row % shape.n};
      const Coord from{Order::packed_row(shape, plain), static_cast<int>(packed_col)};
      const Coord to{row, Order::plain_col(shape, plain, from.col)};
      if (to.col < 0) return;
      const u32 code = code_at(arguments, from);
      Order::template write_code<kPlainCodes>(arguments.codes, to, code);
      const float value = scaled_in_group(arguments, from, code) * row_scale(arguments, plain);
      Order::template write_code<Type::fp32>(arguments.values, to, bit_cast<u32>(value));
    });
  }

  static KACHEL_DEVICE void write_groups(const PackArguments& arguments) {
    const WeightShape& shape = arguments.shape;
    Order::for_each(shape.experts * shape.scale_rows, shape.scale_cols, [&](int row, i64 col) KACHEL_INLINE_LAMBDA {
      const Coord to{row, static_cast<int>(col)};
      const PlainRow plain{row / shape.scale_rows, row % shape.scale_rows * shape.group_rows};
      const int first = shape.first_chunk.data != nullptr ? Order::entry(shape.first_chunk, to.col) * Order::kChunk
                                                          : to.col * shape.group_size;
      const Coord from{Order::packed_row(shape, plain), first};
      // A group without columns has kept nothing.
      const bool kept = first >= 0 && first < shape.packed_k;
      u32 scale = Order::template code_of<P.scale>(Order::kScalesRows ? row_scale(arguments, plain) : 1);
      if constexpr (P.has_groups()) scale = kept ? read<Part::scales>(arguments, from) : scale;
      Order::template write_code<P.scale>(arguments.scales, to, scale);
      if constexpr (P.zeros) {
        Order::template write_code<Type::uint8>(arguments.zeros, to, kept ? read<Part::annex>(arguments, from) : 8);
      }
    });
  }
};

}  // namespace kachel::detail
