// Finds a tile's expert from offsets that only the device knows.
#pragma once

#include "kachel/tile/lanes.hpp"
#include "kachel/tile/load_store.hpp"

namespace kachel::detail {

struct ExpertRows {
  int expert = 0;
  int first = 0;
  int count = 0;  ///< 0 for a tile that no expert needs
  int end_of_all = 0;
};

/// Each expert's rows are cut into tiles of TileRows, which are numbered through. Each lane has a run of the experts.
/// Whatever the offsets hold, the result lies within `rows`.
template <int TileRows>
KACHEL_DEVICE ExpertRows find_expert_rows(const StridedArray& offsets, int rows, int tile) {
  const int lane = lane_index();
  const int each = ceil_div(offsets.cols, kLanes);
  // Calls body(expert, its first row, its rows), and returns where the last one ends.
  const auto walk = [&](int begin, const auto& body) KACHEL_INLINE_LAMBDA {
    for (int expert = lane * each; expert < (lane + 1) * each; ++expert) {
      const auto offset = static_cast<int>(load_element(GlobalView<Type::int32>(offsets), {0, expert}).code(0));
      const int end = lesser(greater(offset, begin), rows);
      body(expert, begin, end - begin);
      begin = end;
    }
    return begin;
  };
  const auto later = [](int a, int b) KACHEL_INLINE_LAMBDA { return greater(a, b); };
  const int end = scan_lanes(walk(0, [](int, int, int) KACHEL_INLINE_LAMBDA {}), later);
  const int end_before = from_lane(end, greater(lane - 1, 0));
  const int begin = lane == 0 ? 0 : end_before;

  int tiles = 0;
  walk(begin, [&](int, int, int count) KACHEL_INLINE_LAMBDA { tiles += ceil_div(count, TileRows); });
  int index = tile - (scan_lanes(tiles, [](int a, int b) KACHEL_INLINE_LAMBDA { return a + b; }) - tiles);

  const int owner = from_one_lane(scan_lanes(index >= 0 ? lane : 0, later), kLanes - 1);
  ExpertRows own;
  walk(begin, [&](int expert, int first, int count) KACHEL_INLINE_LAMBDA {
    if (index >= 0 && index < ceil_div(count, TileRows)) {
      own = {expert, first + index * TileRows, lesser(count - index * TileRows, TileRows)};
    }
    index -= ceil_div(count, TileRows);
  });
  return {from_one_lane(own.expert, owner), from_one_lane(own.first, owner), from_one_lane(own.count, owner),
          from_one_lane(end, kLanes - 1)};
}

}  // namespace kachel::detail
