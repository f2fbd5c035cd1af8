// Feeds a matrix that is not K-major through a ring of registers: each warp brings what it multiplies by transposing
// loads from global memory.
#pragma once

#include "kachel/gemm/feed.hpp"

namespace kachel::detail {

template <Config C, Side S>
class TransposingFeed : public Feed {
 public:
  template <class View>
  KACHEL_DEVICE TransposingFeed(const View& source, const Work& work, const Role<C>& role)
      : source_(make_window<kFragment.transposed()>(lines_of(source.array), {work.k + role.first_k(), work.first(S)})) {
  }

  static KACHEL_CONSTEXPR LoadCounts loads() { return {.refill = kSlices * kFragment.elements() / 8}; }

  /// Steps must come in order.
  KACHEL_DEVICE void refill(int slot, int /*step*/) {
    KACHEL_UNROLL
    for (int slice = 0; slice < kSlices; ++slice) {
      load_tile_transpose(held_[slot][slice], source_.moved({slice * kSlice, 0}));
    }
    source_.move({C.tile.k, 0});
  }

  static KACHEL_DEVICE Unscaled scales(Slot /*slot*/) { return {}; }

  KACHEL_DEVICE auto operand(Slot slot, int slice, Unscaled /*scales*/) const {
    Tile<multiplied_type(C, S), kFragment> fragment;
    convert_tile(fragment, held_[slot.registers][slice]);
    return fragment;
  }

 private:
  static constexpr Type kType = type_of(C, S);
  static constexpr int kSlice = slice_k(C);
  static constexpr int kSlices = group_k(C) / kSlice;
  static constexpr Distribution kFragment = S == Side::a ? kMma<C>.b() : kMma<C>.a();

  /// The view is K by rows, as the matrix lies in memory.
  using Source = GlobalView<kType, Access{.vector_bytes = static_cast<u8>(C.vector_bytes),
                                          .guard_cols = operand_of(C, S).guard_rows}>;

  static KACHEL_DEVICE Source lines_of(const StridedArray& array) {
    return Source({array.data, array.cols, array.rows, array.col_stride, array.row_stride});
  }

  Window<Source, kFragment.transposed()> source_;
  Tile<kType, kFragment> held_[register_stages(C)][kSlices];
};

}  // namespace kachel::detail
