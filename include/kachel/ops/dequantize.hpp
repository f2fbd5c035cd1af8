// This kernel writes some of a packed weight's columns in 16 bits, at the speed of the memory. They stay in the packed
// order, which differs from the plain one only with a group_index.
#pragma once

#include "kachel/ops/dequantize_arguments.hpp"
#include "kachel/ops/unpack.hpp"
#include "kachel/tile/dequantize.hpp"
#include "kachel/tile/sync.hpp"

namespace kachel::detail {

template <Packing P, Type To>
struct DequantizeKernel : UnpackKernel<P> {
  using Arguments = DequantizeArguments;

  static KACHEL_DEVICE void run(const Arguments& arguments) {
    constexpr int kWarps = kPackThreads / kLanes;
    const PackArguments& weight = arguments.weight;
    const int across = weight.values.cols / kSliceK;
    const i64 count = i64{across} * (weight.shape.experts * weight.shape.packed_rows / kSlabRows);
    const Stage stage(shared_memory() + warp_index() * Arguments::kStageBytes);
    wait_for_previous_kernel();
    let_next_kernel_start();
    KACHEL_NO_UNROLL
    for (i64 i = i64{block_index()} * kWarps + warp_index(); i < count; i += i64{block_count()} * kWarps) {
      const Coord to{static_cast<int>(i / across) * kSlabRows, static_cast<int>(i % across) * kSliceK};
      store_tile(make_window<kSlice>(stage, {}, lane_index()), slice_at(weight, to + Coord{0, arguments.first_col}));
      sync_warp();
      write_half(weight, stage, to, 0);
      write_half(weight, stage, to, kHalfRows);
      sync_warp();
    }
  }

 private:
  using Unpack = UnpackKernel<P>;
  using Order = WeightOrder<P>;
  using Stage = SharedView<To, swizzled_layout(To, {kSlabRows, kSliceK})>;

  static constexpr Instruction kInstruction = warp_instruction(P.arch, Type::bf16);
  static constexpr Distribution kSlice = kInstruction.a().repeat(Axis::col, kSliceK / kInstruction.shape.k);
  static constexpr int kHalfRows = kSlabRows / 2;
  static constexpr Type kCodes = P.codes;
  /// Tiles of scales need all lanes of a row in one group, and MFMA's lie across 32 columns.
  static constexpr bool kByElement = P.sparse || (P.has_groups() && P.scale_group < kInstruction.shape.k);

  static KACHEL_DEVICE Coord position(Coord corner, int element) {
    return corner + place<kSlice.thread>(lane_index()) + place<kSlice.element>(element);
  }

  static KACHEL_DEVICE float row_scale_at(const PackArguments& weight, Coord where) {
    const PlainRow plain = Order::plain_row(weight.shape, where.row);
    return plain.row < 0 ? 0 : Unpack::row_scale(weight, plain);
  }

  /// Loads the codes, scales or zeros of the slice at `corner`.
  template <Part Which>
  static KACHEL_DEVICE auto load_part(const PackArguments& weight, Coord corner) {
    constexpr PackedForm kForm = P.form(Which);
    constexpr Coord kBlock = kForm.block;
    constexpr Distribution kWanted =
        Which == Part::codes ? Distribution{kSlice}
                             : kSlice.one_per_row().one_per(kBlock).repeat(Axis::col, ceil_div(kSliceK, kBlock.col));
    constexpr bool kInWords = Which != Part::codes || bits_of(kForm.type) == 4;
    constexpr Distribution kPiece = kInWords ? as_stored(kWanted, kForm.unit) : kWanted;
    const PackedView<kForm.type, kForm.unit> view(weight.packed[static_cast<int>(Which)]);
    Tile<kForm.type, kPiece> piece;
    load_tile(piece, make_window<kPiece>(view, {corner.row / kBlock.row, corner.col / kBlock.col}, lane_index()));
    if constexpr (Which != Part::codes) {
      return per_block<kBlock>(piece);
    } else if constexpr (kForm.type == Type::fp4) {
      return SpreadFp4Tile<kPiece>{piece};
    } else {
      return piece;
    }
  }

  template <Part Which, bool Exists>
  static KACHEL_DEVICE auto load_part_if(const PackArguments& weight, Coord corner) {
    if constexpr (Exists) {
      return load_part<Which>(weight, corner);
    } else {
      return Absent{};
    }
  }

  /// Each value is the one that unpack gives, rounded once more.
  static KACHEL_DEVICE auto slice_at(const PackArguments& weight, Coord corner) {
    Tile<To, kSlice> result;
    if constexpr (kByElement) {
      KACHEL_UNROLL
      for (int e = 0; e < kSlice.elements(); ++e) {
        const Coord where = position(corner, e);
        const float value = Unpack::scaled_in_group(weight, where, Unpack::code_at(weight, where));
        result.set(e, value * row_scale_at(weight, where));
      }
    } else if constexpr (is_half(kCodes)) {
      result = load_part<Part::codes>(weight, corner);
    } else {
      convert_tile(result, scaled_slice_at(weight, corner));
    }
    return result;
  }

  static KACHEL_DEVICE auto scaled_slice_at(const PackArguments& weight, Coord corner) {
    const auto codes = load_part<Part::codes>(weight, corner);
    [[maybe_unused]] const auto scales = load_part_if<Part::scales, P.has_groups()>(weight, corner);
    Tile<Type::fp16, kSlice> centred;
    centre_tile(centred, codes, load_part_if < Part::annex, P.has_groups() && P.zeros > (weight, corner));
    constexpr Distribution kRows = kSlice.one_per_row();
    Tile<Type::fp32, kRows> row_scales;
    KACHEL_UNROLL
    for (int e = 0; e < kRows.elements(); ++e) {
      row_scales.set(e, row_scale_at(weight, position(corner + place<kRows.element>(e), 0)));
    }
    Tile<Type::fp32, kSlice> values;
    KACHEL_UNROLL
    for (int e = 0; e < kSlice.elements(); ++e) {
      const Coord where = place<kSlice.element>(e);
      float value = centred.get(e);
      if constexpr (P.has_groups()) value *= scales.values.get(scales.index_for(where));
      values.set(e, value * row_scales.get(index_at<kRows.element>({where.row, 0})));
    }
    return values;
  }

  /// The halves of a gated weight's slab lie far apart in the plain one.
  static KACHEL_DEVICE void write_half(const PackArguments& weight, const Stage& stage, Coord corner, int half) {
    constexpr Distribution kCopy = coalesced({kHalfRows, kSliceK}, 8, kLanes);
    const WeightShape& shape = weight.shape;
    const PlainRow first = Order::plain_row(shape, corner.row + half);
    if (first.row < 0) return;
    const int end = shape.gated && half == 0 ? shape.n / 2 : shape.n;
    const auto rows = GlobalView<To, Access{.vector_bytes = 16}>(weight.values)
                          .slice(Order::in_values(shape, first, corner.col), {end - first.row, kSliceK});
    Tile<To, kCopy> values;
    load_tile(values, make_window<kCopy>(stage, {half, 0}, lane_index()));
    store_tile(make_window<kCopy>(rows, {}, lane_index()), values);
  }
};

}  // namespace kachel::detail
