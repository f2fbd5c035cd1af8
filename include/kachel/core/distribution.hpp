// Distributions say which warp, lane and register holds each element of a tile.
#pragma once

#include "kachel/core/base.hpp"

namespace kachel {

enum class Axis : detail::u8 { row, col };

struct Coord {
  int row = 0;
  int col = 0;

  KACHEL_CONSTEXPR int along(Axis axis) const { return axis == Axis::row ? row : col; }
  KACHEL_CONSTEXPR bool operator==(const Coord& other) const { return row == other.row && col == other.col; }

  /// Wraps past 2^31, where a tile hangs over the end of a very long array. Views compare without sign.
  KACHEL_CONSTEXPR Coord operator+(const Coord& other) const {
    return {static_cast<int>(static_cast<u32>(row) + static_cast<u32>(other.row)),
            static_cast<int>(static_cast<u32>(col) + static_cast<u32>(other.col))};
  }
};

namespace detail {

KACHEL_CONSTEXPR Axis other(Axis axis) { return axis == Axis::row ? Axis::col : Axis::row; }

KACHEL_CONSTEXPR Coord toward(Axis axis, int distance) {
  return axis == Axis::row ? Coord{distance, 0} : Coord{0, distance};
}

/// This is one digit of a mixed-radix index, like a mode of a CuTe layout. Each count moves `step` through the tile,
/// along one axis. A step of zero makes copies: several indices then stand for one element.
struct Digit {
  int extent = 0;
  Coord step = {};

  KACHEL_CONSTEXPR bool copies() const { return step == Coord{}; }
  KACHEL_CONSTEXPR bool operator==(const Digit& other) const { return extent == other.extent && step == other.step; }
};

/// Maps an index to a place in a tile. The fastest digit comes first.
struct Digits {
  static constexpr int kCapacity = 8;

  int count = 0;
  Digit at[kCapacity] = {};

  /// Returns the map with a slower digit added. Digits that continue each other fuse, so equal maps compare equal.
  KACHEL_CONSTEXPR Digits then(int extent, Coord step) const {
    Digits result = *this;
    if (extent == 1) return result;
    if (count > 0) {
      Digit& last = result.at[count - 1];
      if (step == Coord{last.step.row * last.extent, last.step.col * last.extent}) {
        last.extent *= extent;
        return result;
      }
    }
    result.at[result.count++] = {extent, step};
    return result;
  }

  KACHEL_CONSTEXPR int size() const {
    int product = 1;
    for (int i = 0; i < count; ++i) product *= at[i].extent;
    return product;
  }

  KACHEL_CONSTEXPR Coord place(int index) const {
    Coord sum;
    for (int i = 0; i < count; ++i) {
      const int value = index % at[i].extent;
      sum = sum + Coord{value * at[i].step.row, value * at[i].step.col};
      index /= at[i].extent;
    }
    return sum;
  }

  /// Returns the lowest index that goes with a place. It ignores what other digits contribute to the place.
  KACHEL_CONSTEXPR int index_at(Coord where) const {
    int index = 0;
    for (int i = count - 1; i >= 0; --i) {
      const Digit& digit = at[i];
      const int steps = digit.step.row != 0 ? where.row / digit.step.row : where.col / greater(digit.step.col, 1);
      index = index * digit.extent + (digit.copies() ? 0 : steps % digit.extent);
    }
    return index;
  }

  /// Whether the first `prefix.size()` indices go where the prefix's do, and all later ones repeat that pattern.
  KACHEL_CONSTEXPR bool starts_with(const Digits& prefix) const {
    for (int i = 0; i < prefix.count; ++i) {
      const bool fits = i + 1 == prefix.count ? at[i].extent % prefix.at[i].extent == 0  //
                                              : at[i].extent == prefix.at[i].extent;
      if (i >= count || !fits || !(at[i].step == prefix.at[i].step)) return false;
    }
    return true;
  }

  /// Whether place(i + j) = place(i) + place(j), for i below `block` and j a multiple of it.
  KACHEL_CONSTEXPR bool splits_at(int block) const {
    for (int i = 0; i < count; ++i) {
      if (at[i].extent % block == 0) return true;
      if (block % at[i].extent != 0) return false;
      block /= at[i].extent;
    }
    return block == 1;
  }

  /// Returns the bits that some digit sets in a place.
  KACHEL_CONSTEXPR Coord bits() const {
    Coord all;
    for (int i = 0; i < count; ++i) {
      for (int value = 1; value < at[i].extent; ++value)
        all = {all.row | value * at[i].step.row, all.col | value * at[i].step.col};
    }
    return all;
  }

  /// Returns the map to the blocks in which the places lie. A block's sides must be powers of two. The digits that stay
  /// inside one make copies, or with `keep_size` off are left out.
  KACHEL_CONSTEXPR Digits coarsened(Coord block, bool keep_size) const {
    Digits result;
    for (int i = 0; i < count; ++i) {
      const Axis axis = at[i].step.row != 0 ? Axis::row : Axis::col;
      const int step = at[i].step.along(axis);
      const int inside = step == 0 ? at[i].extent : lesser(at[i].extent, greater(block.along(axis) / step, 1));
      if (keep_size) result = result.then(inside, {});
      result = result.then(at[i].extent / inside, toward(axis, step * inside / block.along(axis)));
    }
    return result;
  }

  KACHEL_CONSTEXPR bool operator==(const Digits& other) const { return size() == other.size() && starts_with(other); }
};

/// This is Digits::place as straight-line code, for an index that is only known at run time or after unrolling.
template <Digits D, int First = 0>
KACHEL_CONSTEXPR Coord place(int index) {
  if constexpr (First == D.count) {
    return {};
  } else {
    constexpr Digit kDigit = D.at[First];
    const int value = static_cast<int>(static_cast<u32>(index) % kDigit.extent);
    const Coord rest = place<D, First + 1>(static_cast<int>(static_cast<u32>(index) / kDigit.extent));
    return {value * kDigit.step.row + rest.row, value * kDigit.step.col + rest.col};
  }
}

/// This is Digits::index_at as straight-line code.
template <Digits D, int First = 0>
KACHEL_CONSTEXPR int index_at(Coord where) {
  if constexpr (First == D.count) {
    return 0;
  } else {
    constexpr Digit kDigit = D.at[First];
    constexpr u32 kStep = kDigit.step.row + kDigit.step.col;
    const int rest = kDigit.extent * index_at<D, First + 1>(where);
    if constexpr (kStep == 0) {
      return rest;
    } else {
      const auto distance = static_cast<u32>(kDigit.step.row != 0 ? where.row : where.col);
      return rest + static_cast<int>(distance / kStep % kDigit.extent);
    }
  }
}

struct Owner {
  int warp = 0;
  int lane = 0;
  int element = 0;  ///< It counts through the thread's registers, from the low end of the first.
};

}  // namespace detail

/// Element e of thread t lies at thread.place(t) + element.place(e). Threads beyond threads() wrap around.
struct Distribution {
  detail::Digits element = {};
  detail::Digits thread = {};

  KACHEL_CONSTEXPR int elements() const { return element.size(); }
  KACHEL_CONSTEXPR int threads() const { return thread.size(); }
  KACHEL_CONSTEXPR Coord shape() const {
    return element.place(elements() - 1) + thread.place(threads() - 1) + Coord{1, 1};
  }

  /// Returns the thread that holds an element, or the first if several do.
  KACHEL_CONSTEXPR detail::Owner owner(Coord where, int lanes) const {
    const int index = thread.index_at(where);
    return {index / lanes, index % lanes, element.index_at(where)};
  }

  /// Returns the longest power of two such that a thread's elements come in aligned runs of that length along the axis.
  KACHEL_CONSTEXPR int run(Axis axis) const {
    if (element.count == 0 || !(element.at[0].step == detail::toward(axis, 1))) return 1;
    int length = element.at[0].extent & -element.at[0].extent;
    for (int i = 1; i < element.count; ++i) length = detail::common_divisor(length, element.at[i].step.along(axis));
    for (int i = 0; i < thread.count; ++i) length = detail::common_divisor(length, thread.at[i].step.along(axis));
    return length;
  }

  /// Lays `count` such tiles side by side, in the same threads.
  KACHEL_CONSTEXPR Distribution repeat(Axis axis, int count) const {
    return {element.then(count, detail::toward(axis, shape().along(axis))), thread};
  }

  /// Lays `count` such tiles side by side, each in threads of its own.
  KACHEL_CONSTEXPR Distribution spread(Axis axis, int count) const {
    return {element, thread.then(count, detail::toward(axis, shape().along(axis)))};
  }

  /// Puts the same tile in `count` times as many threads.
  KACHEL_CONSTEXPR Distribution replicate(int count) const { return {element, thread.then(count, {})}; }

  KACHEL_CONSTEXPR Distribution transposed() const {
    Distribution result = *this;
    for (detail::Digit& digit : result.element.at) digit.step = {digit.step.col, digit.step.row};
    for (detail::Digit& digit : result.thread.at) digit.step = {digit.step.col, digit.step.row};
    return result;
  }

  /// Returns a single column, for a value that goes with each row. A thread holds the rows in which it has elements.
  KACHEL_CONSTEXPR Distribution one_per_row() const {
    Distribution result;
    for (int i = 0; i < element.count; ++i) {
      const detail::Digit& digit = element.at[i];
      if (digit.step.row != 0) result.element = result.element.then(digit.extent, digit.step);
    }
    for (int i = 0; i < thread.count; ++i) {
      result.thread = result.thread.then(thread.at[i].extent, {thread.at[i].step.row, 0});
    }
    return result;
  }

  KACHEL_CONSTEXPR Distribution one_per(Axis axis) const {
    return axis == Axis::row ? one_per_row() : transposed().one_per_row().transposed();
  }

  /// Returns one element for each block, in the threads that have elements of that block.
  KACHEL_CONSTEXPR Distribution one_per(Coord block) const {
    return {element.coarsened(block, false), thread.coarsened(block, true)};
  }

  KACHEL_CONSTEXPR bool operator==(const Distribution& other) const {
    return element == other.element && thread == other.thread;
  }
};

/// Returns a distribution for copying a tile: runs of `run` elements along a row, with neighbouring threads on
/// neighbouring runs. It uses a power of two of the `threads`, as many as divide the shape. Where there are enough,
/// they cover eight rows at once: all of a thread's runs then have the same swizzle, and so need one address.
KACHEL_CONSTEXPR Distribution coalesced(Coord shape, int run, int threads) {
  if (shape.col % run != 0) detail::refuse("coalesced needs a run that divides the columns");
  int usable = 1;
  while (2 * usable <= threads) usable *= 2;
  const int across = detail::common_divisor(shape.col / run, detail::lesser(detail::greater(usable / 8, 8), usable));
  const int down = detail::common_divisor(shape.row, usable / across);
  return Distribution{}
      .repeat(Axis::col, run)
      .spread(Axis::col, across)
      .spread(Axis::row, down)
      .repeat(Axis::col, shape.col / run / across)
      .repeat(Axis::row, shape.row / down);
}

namespace detail {

/// Returns a distribution for a tile that is read in runs of 4 along its rows' axis and written in runs of `run` along
/// the other. Each thread holds blocks of 4 x run, with `first` the faster. Eight neighbouring lanes lie on two blocks
/// by four, which in a swizzled layout are in different banks. The shape must be a multiple of 32 x (4 * run).
KACHEL_CONSTEXPR Distribution transposing_blocks(Coord shape, int run, int threads, Axis first) {
  if (shape.row % 32 != 0 || shape.col % (4 * run) != 0) refuse("transposing_blocks needs whole 32 x (4 * run) pieces");
  const Distribution block = first == Axis::row ? Distribution{}.repeat(Axis::row, 4).repeat(Axis::col, run)
                                                : Distribution{}.repeat(Axis::col, run).repeat(Axis::row, 4);
  int warps = 1;
  while (64 * warps <= threads) warps *= 2;
  const int down = common_divisor(shape.row / 32, warps);
  const int across = common_divisor(shape.col / (4 * run), warps / down);
  const Distribution warp = block.spread(Axis::row, 2).spread(Axis::col, 4).spread(Axis::row, 4);
  const Distribution all = warp.spread(Axis::row, down).spread(Axis::col, across);
  return all.repeat(Axis::row, shape.row / all.shape().row).repeat(Axis::col, shape.col / all.shape().col);
}

}  // namespace detail
}  // namespace kachel
