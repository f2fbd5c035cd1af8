// Copies a matrix of any strides into rows that are aligned, and padded with zeros, to 16 bytes. It can gather the
// columns in another order.
#pragma once

#include "kachel/gemm/experts.hpp"
#include "kachel/ops/align_arguments.hpp"
#include "kachel/tile/load_store.hpp"
#include "kachel/tile/sync.hpp"

namespace kachel::detail {

/// Returns the row of `columns` for a row of the source. A whole warp calls it, and each lane may ask for another.
KACHEL_DEVICE int expert_to_gather_for(const AlignArguments& arguments, int row) {
  return arguments.columns.rows > 1 ? ExpertTiles<1>(arguments.offsets, arguments.from.rows).find(row).expert : 0;
}

/// Only the size of T matters.
template <Type T, bool Gathers, bool Vectors>
struct AlignKernel {
  using Arguments = AlignArguments;
  static constexpr int kThreads = AlignArguments::kThreads;
  static constexpr int kBlocksPerSm = 4;

  static KACHEL_DEVICE void run(const Arguments& arguments) {
    constexpr Coord kShape = AlignArguments::kTile;
    // Where loads are single elements, short runs keep a warp's loads close together.
    constexpr u8 kBytes = Vectors ? 16 : 4;
    constexpr Distribution kCopy = coalesced(kShape, 8 * kBytes / bits_of(T), kThreads);
    const int across = ceil_div(arguments.to.cols, kShape.col);
    const int down = ceil_div(arguments.to.rows, kShape.row);
    const int batch = block_index() / across / down;
    const Coord origin{block_index() / across % down * kShape.row, block_index() % across * kShape.col};
    wait_for_previous_kernel();
    let_next_kernel_start();
    StridedArray source = in_batch<T>(arguments.from, arguments.from_stride, batch);
    if (Gathers && arguments.offsets.cols > 0) {
      source.rows = ExpertTiles<kShape.row>(arguments.offsets, source.rows).end_of_rows();
    }
    const GlobalView<T, Access{.vector_bytes = Vectors ? kBytes : 0}> from(source);
    const GlobalView<T, Access{.vector_bytes = kBytes}> to(in_batch<T>(arguments.to, arguments.to_stride, batch));
    Tile<T, kCopy> tile;
    if constexpr (Gathers) {
      const auto window = make_window<kCopy>(from, origin);
      const int expert_of_row = expert_to_gather_for(arguments, origin.row + lane_index() % kShape.row);
      KACHEL_UNROLL
      for (int e = 0; e < Tile<T, kCopy>::kElements; ++e) {
        const Coord where = window.position_of(e);
        const int expert = arguments.columns.rows > 1 ? from_lane(expert_of_row, where.row - origin.row) : 0;
        const u32 col = load_element(GlobalView<Type::int32>(arguments.columns), {expert, where.col}).code(0);
        tile.set_code(e, load_element(from, {where.row, static_cast<int>(col)}).code(0));
      }
    } else {
      load_tile(tile, make_window<kCopy>(from, origin));
    }
    store_tile(make_window<kCopy>(to, origin), tile);
  }
};

}  // namespace kachel::detail
