// What the kernel of moe_sort learns at run time. All its phases are one kernel, which serves any sizes.
#pragma once

#include "kachel/core/array.hpp"
#include "kachel/core/descriptor.hpp"

namespace kachel::detail {

struct MoeSortArguments {
  static constexpr int kThreads = 512;
  static constexpr int kRun = 8;  ///< A lane counts so many neighbouring numbers at a time.
  static constexpr int kDigitBits = 9;
  static constexpr int kBins = 1 << kDigitBits;
  static constexpr int kRounds = 4;
  static constexpr int kTile = kRounds * kThreads;  ///< A block of the radix sort takes so many places.

  enum class Phase : u8 {
    direct,   ///< Each expert's warps read all ids, and write its offset and its part of the order.
    rank,     ///< A pass of the radix sort starts by counting each digit within each tile.
    scan,     ///< Then those counts become the number of equal digits in earlier tiles.
    scatter,  ///< Last, each place goes where it belongs. After a single pass the offsets are known too.
    search,   ///< After several passes, each expert finds its offset by bisection.
  };

  Phase phase = Phase::direct;
  int experts = 0;
  int count = 0;      ///< There are so many ids.
  int team_bits = 0;  ///< In the direct phase, 2 to this power warps share an expert.
  int steps = 0;      ///< Each of their lanes has so many runs.
  int shift = 0;      ///< This pass sorts by the digit from this bit on.
  int bins = 0;       ///< The digits are below this.
  Divisor slots;
  StridedArray ids;
  // The others have one row, and may be empty.
  StridedArray from;  ///< This is the order that the last pass has left. The first pass has none.
  StridedArray order;
  StridedArray inverse;  ///< It has each place's index in the order. That of an id out of range means nothing.
  StridedArray offsets;
  StridedArray ranks;   ///< Each entry has a digit and, above it, the number of equal ones before it in its tile.
  StridedArray totals;  ///< Each digit occurs so often.
  StridedArray counts;  ///< This one is [bins, tiles].
};

}  // namespace kachel::detail
