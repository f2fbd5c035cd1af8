// Numbers the tiles of a ragged array, whose segments only the device knows: experts' rows, or packed sequences.
#pragma once

#include "kachel/tile/lanes.hpp"
#include "kachel/tile/load_store.hpp"

namespace kachel::detail {

/// `ends` has the row at which each segment ends. Each segment is cut into tiles, which are numbered across all of
/// them. Each lane scans a run of the segments, so a whole warp makes every call. Whatever `ends` holds, the results
/// lie within `rows`. TileRows is int or a Constant.
template <class TileRows>
class RaggedTiles {
 public:
  KACHEL_DEVICE RaggedTiles(const StridedArray& ends, int rows, TileRows tile_rows)
      : ends_(ends), rows_(rows), tile_rows_(tile_rows) {}

  /// Reads the ends. It comes before all other calls.
  KACHEL_DEVICE void scan() {
    const int lane = lane_index();
    const int own_end = walk(lane, 0, [](int, int, int) KACHEL_INLINE_LAMBDA {});
    const int end = scan_lanes(own_end, [](int a, int b) KACHEL_INLINE_LAMBDA { return greater(a, b); });
    const int end_before = from_lane(end, greater(lane - 1, 0));
    first_row_ = lane == 0 ? 0 : end_before;
    end_of_rows_ = from_one_lane(end, kLanes - 1);

    int own_tiles = 0;
    walk(lane, first_row_, [&](int, int, int count) KACHEL_INLINE_LAMBDA { own_tiles += tiles_of(count); });
    const int tiles = scan_lanes(own_tiles, [](int a, int b) KACHEL_INLINE_LAMBDA { return a + b; });
    first_tile_ = tiles - own_tiles;
    count_ = from_one_lane(tiles, kLanes - 1);
  }

  KACHEL_DEVICE int count() const { return count_; }
  KACHEL_DEVICE int end_of_rows() const { return end_of_rows_; }
  KACHEL_DEVICE int tiles_of(int rows) const { return ceil_div<int>(rows, tile_rows_); }

  /// Calls found(segment, its first row, its rows, the tile's index in it) if there is such a tile. Each lane may ask
  /// for another one.
  template <class Found>
  KACHEL_DEVICE void look_up(int tile, const Found& found) const {
    int owner = 0;
    KACHEL_UNROLL
    for (int step = kLanes / 2; step > 0; step /= 2) owner += from_lane(first_tile_, owner + step) <= tile ? step : 0;
    int index = tile - from_lane(first_tile_, owner);
    walk(owner, from_lane(first_row_, owner), [&](int segment, int first, int count) KACHEL_INLINE_LAMBDA {
      if (index >= 0 && index < tiles_of(count)) found(segment, first, count, index);
      index -= tiles_of(count);
    });
  }

 private:
  /// Calls body(segment, its first row, its rows) for a lane's segments, and returns where the last one ends.
  template <class Body>
  KACHEL_DEVICE int walk(int lane, int begin, const Body& body) const {
    const int each = ceil_div(ends_.cols, kLanes);
    KACHEL_NO_UNROLL
    for (int segment = lane * each; segment < (lane + 1) * each; ++segment) {
      const auto offset = static_cast<int>(load_element(GlobalView<Type::int32>(ends_), {0, segment}).code(0));
      const int end = lesser(greater(offset, begin), rows_);
      body(segment, begin, end - begin);
      begin = end;
    }
    return begin;
  }

  const StridedArray& ends_;
  int rows_;
  TileRows tile_rows_;
  int first_row_ = 0;  ///< This lane's segments start at this row, and at the tile below.
  int first_tile_ = 0;
  int count_ = 0;
  int end_of_rows_ = 0;
};

}  // namespace kachel::detail
