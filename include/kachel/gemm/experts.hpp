// Finds a tile's expert from offsets that only the device knows.
#pragma once

#include "kachel/tile/lanes.hpp"
#include "kachel/tile/load_store.hpp"

namespace kachel::detail {

struct ExpertRows {
  int expert = 0;
  int first = 0;
  int count = 0;  ///< It is 0 for a tile that no expert needs.
};

/// Each expert's rows are cut into tiles of TileRows, which are numbered across all experts. Each lane scans a run of
/// the experts, so a whole warp makes every call. Whatever the offsets hold, the results lie within `rows`.
template <int TileRows>
class ExpertTiles {
 public:
  KACHEL_DEVICE ExpertTiles(const StridedArray& offsets, int rows) : offsets_(offsets), rows_(rows) {
    const int lane = lane_index();
    const int own_end = walk(lane, 0, [](int, int, int) KACHEL_INLINE_LAMBDA {});
    const int end = scan_lanes(own_end, [](int a, int b) KACHEL_INLINE_LAMBDA { return greater(a, b); });
    const int end_before = from_lane(end, greater(lane - 1, 0));
    first_row_ = lane == 0 ? 0 : end_before;
    end_of_rows_ = from_one_lane(end, kLanes - 1);

    int own_tiles = 0;
    walk(lane, first_row_, [&](int, int, int count) KACHEL_INLINE_LAMBDA { own_tiles += ceil_div(count, TileRows); });
    const int tiles = scan_lanes(own_tiles, [](int a, int b) KACHEL_INLINE_LAMBDA { return a + b; });
    first_tile_ = tiles - own_tiles;
    count_ = from_one_lane(tiles, kLanes - 1);
  }

  KACHEL_DEVICE int count() const { return count_; }
  KACHEL_DEVICE int end_of_rows() const { return end_of_rows_; }

  /// Each lane may ask for another tile.
  KACHEL_DEVICE ExpertRows find(int tile) const {
    int owner = 0;
    KACHEL_UNROLL
    for (int step = kLanes / 2; step > 0; step /= 2) owner += from_lane(first_tile_, owner + step) <= tile ? step : 0;
    int index = tile - from_lane(first_tile_, owner);
    ExpertRows found;
    walk(owner, from_lane(first_row_, owner), [&](int expert, int first, int count) KACHEL_INLINE_LAMBDA {
      if (index >= 0 && index < ceil_div(count, TileRows)) {
        found = {expert, first + index * TileRows, lesser(count - index * TileRows, TileRows)};
      }
      index -= ceil_div(count, TileRows);
    });
    return found;
  }

 private:
  /// Calls body(expert, its first row, its rows) for a lane's experts, and returns where the last one ends.
  template <class Body>
  KACHEL_DEVICE int walk(int lane, int begin, const Body& body) const {
    const int each = ceil_div(offsets_.cols, kLanes);
    KACHEL_NO_UNROLL
    for (int expert = lane * each; expert < (lane + 1) * each; ++expert) {
      const auto offset = static_cast<int>(load_element(GlobalView<Type::int32>(offsets_), {0, expert}).code(0));
      const int end = lesser(greater(offset, begin), rows_);
      body(expert, begin, end - begin);
      begin = end;
    }
    return begin;
  }

  const StridedArray& offsets_;
  int rows_;
  int first_row_ = 0;  ///< This lane's experts start at this row, and at the tile below.
  int first_tile_ = 0;
  int count_ = 0;
  int end_of_rows_ = 0;
};

}  // namespace kachel::detail
