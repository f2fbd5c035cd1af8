// Copies rows that lie anywhere into a stage: the queries of several heads, or keys and values in pages.
#pragma once

#include "kachel/ops/attention/config.hpp"
#include "kachel/tile/async.hpp"
#include "kachel/tile/gathered_rows.hpp"

namespace kachel::detail {

/// One warp's share of the copy, which is Rows rows. What the source lacks is filled with zeros, so no NaN from an
/// unused slot gets into a stage.
template <Type From, class Stage, int Rows, int Width, CopyPath Path, bool Aligned>
class RowCopy {
 public:
  using Source = GatheredRows<From, Access{.vector_bytes = Aligned ? 16 : 0}>;
  static_assert(Rows <= kLanes, "each row needs a lane that supplies its address");

  /// This is the row, of the warp's own, whose address the lane supplies.
  static KACHEL_DEVICE int own_row() { return static_cast<int>(static_cast<u32>(lane_index()) % Rows); }

  KACHEL_DEVICE void fetch(const Stage& stage, int first_row, const Source& source) {
    if constexpr (Path == CopyPath::async) {
      async_load_tile(make_window<kWhole>(stage, {first_row, 0}, lane_index()),
                      make_window<kWhole>(source, {}, lane_index()));
    } else if constexpr (Path == CopyPath::held) {
      load_tile(held_, make_window<kWhole>(source, {}, lane_index()));
    } else {
      KACHEL_NO_UNROLL
      for (int index = 0; index < Rows / kPieceRows * (Width / kPieceCols); ++index) {
        const Coord corner{index / (Width / kPieceCols) * kPieceRows, index % (Width / kPieceCols) * kPieceCols};
        const auto piece = loaded<kPiece>(make_window<kPiece>(source, corner, lane_index()));
        convert_and_store_tile(make_window<kPiece>(stage, corner + Coord{first_row, 0}, lane_index()), piece);
      }
    }
  }

  /// Stores what fetch() has left in registers.
  KACHEL_DEVICE void deliver([[maybe_unused]] const Stage& stage, [[maybe_unused]] int first_row) const {
    if constexpr (Path == CopyPath::held)
      convert_and_store_tile(make_window<kWhole>(stage, {first_row, 0}, lane_index()), held_);
  }

 private:
  static constexpr int kRun = Aligned ? 128 / bits_of(Stage::kType) : 2;
  static constexpr int kAcross = common_divisor(Width / kRun, Aligned ? 8 : 32);
  static constexpr int kDown = kLanes / kAcross;
  static_assert(Rows % kDown == 0, "a warp's rows must be a multiple of those that it copies at once");

  static KACHEL_CONSTEXPR Distribution passes(int count, int cols) {
    const Distribution lines =
        Distribution{}.repeat(Axis::col, kRun).spread(Axis::col, kAcross).spread(Axis::row, kDown);
    return lines.repeat(Axis::col, cols / kRun / kAcross).repeat(Axis::row, count);
  }

  static constexpr Distribution kWhole = passes(Rows / kDown, Width);
  /// A piece is about eight loads, or four on gfx1201, which is short of registers.
  static constexpr int kPieceCols = Aligned ? Width : kRun * kAcross;
  static constexpr int kMostPasses = (kPieceCols > 128 ? 2 : 4) / (kArch == Arch::gfx1201 ? 2 : 1);
  static constexpr int kPieceRows = kDown * common_divisor(Rows / kDown, int{kMostPasses});
  static constexpr Distribution kPiece = passes(kPieceRows / kDown, kPieceCols);

  Tile<From, Path == CopyPath::held ? kWhole : Distribution{}> held_;
};

}  // namespace kachel::detail
