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

KACHEL_CONSTEXPR int count_bits(u32 bits) {
  bits -= bits >> 1 & 0x55555555U;
  bits = (bits & 0x33333333U) + (bits >> 2 & 0x33333333U);
  return static_cast<int>(((bits + (bits >> 4)) & 0x0f0f0f0fU) * 0x01010101U >> 24);
}

struct EqualLanes {
  int before = 0;  ///< So many lower lanes have this lane's value.
  int count = 0;   ///< So many lanes have it in all.
};

/// Compares the lanes' values, which must differ in their low `Bits` bits if they differ at all.
template <int Bits>
KACHEL_DEVICE EqualLanes equal_lanes(int value) {
  const int lane = lane_index();
  if constexpr (is_amd(kArch)) {
    EqualLanes equal;
    KACHEL_UNROLL
    for (int other = 0; other < kLanes; ++other) {
      equal.count += from_one_lane(value, other) == value ? 1 : 0;
      equal.before = other < lane ? equal.count : equal.before;
    }
    return equal;
  } else {
    u32 lanes = ~0U;
    KACHEL_UNROLL
    for (int bit = 0; bit < Bits; ++bit) {
      const bool is_set = (value >> bit & 1) != 0;
      const u32 votes = arch::ballot(is_set);
      lanes &= is_set ? votes : ~votes;
    }
    return {count_bits(lanes & ((1U << lane) - 1)), count_bits(lanes)};
  }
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
