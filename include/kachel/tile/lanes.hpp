// These shuffles pass values between the lanes of a warp, all of which must make each call.
#pragma once

#include "kachel/tile/tile.hpp"

namespace kachel {

KACHEL_DEVICE int from_lane(int value, int lane) {
  return static_cast<int>(detail::arch::shuffle(static_cast<u32>(value), lane));
}

/// Returns an inclusive scan: the values of lanes 0 up to this one, combined in that order.
template <class Combine>
KACHEL_DEVICE int scan_lanes(int value, const Combine& combine) {
  const int lane = lane_index();
  KACHEL_UNROLL
  for (int distance = 1; distance < kLanes; distance *= 2) {
    const int before = from_lane(value, detail::greater(lane - distance, 0));
    if (lane >= distance) value = combine(before, value);
  }
  return value;
}

namespace detail {

/// This is from_lane where all lanes name the same one, so AMD's compiler can keep the result in a scalar register.
KACHEL_DEVICE int from_one_lane(int value, int lane) {
  return static_cast<int>(arch::broadcast(static_cast<u32>(value), lane));
}

/// A tile's columns are spread over the four lanes of a quad. Gives all four the subtile from a constant column on.
template <Distribution Subtile, Type T, Distribution D>
KACHEL_DEVICE auto gathered_in_quads(const Tile<T, D>& tile, int first_col) {
  static_assert(is_half(T) && Subtile.element.place(1) == D.element.place(1), "a register must hold the same pair");
  Tile<T, Subtile> subtile;
  KACHEL_UNROLL
  for (int i = 0; i < Tile<T, Subtile>::kWords; ++i) {
    const Coord where = place<Subtile.element>(2 * i) + Coord{0, first_col};
    const int lane = index_at<D.thread>({0, where.col});
    subtile.words[i] = arch::shuffle_in_quad(tile.words[index_at<D.element>(where) / 2], lane);
  }
  return subtile;
}

}  // namespace detail
}  // namespace kachel
