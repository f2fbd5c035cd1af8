// AMD has transposing loads from shared memory on gfx950, and from global memory on gfx1201.
#pragma once

#include "kachel/tile/window.hpp"

namespace kachel::detail {

/// Returns what each 16 lanes address of a block of lines by 16 columns. Lane l receives column l.
KACHEL_CONSTEXPR Distribution addressed_by_transposing_load(bool global, int bits) {
  const Distribution eight = Distribution{}.repeat(Axis::col, 8);
  if (global && bits == 16) return eight.spread(Axis::row, 8).spread(Axis::col, 2);
  if (global) return eight.spread(Axis::row, 4).spread(Axis::col, 2).spread(Axis::row, 2);
  if (bits == 16) return Distribution{}.repeat(Axis::col, 4).spread(Axis::col, 4).spread(Axis::row, 4);
  return eight.spread(Axis::col, 2).spread(Axis::row, 8);
}

template <class View, Distribution D>
struct TransposingLoad {
  static constexpr int kBits = bits_of(View::kType);

  static KACHEL_CONSTEXPR bool possible() {
    constexpr Arch kHasIt = View::kInGlobalMemory ? Arch::gfx1201 : Arch::gfx950;
    if constexpr (kArch == kHasIt && (kBits == 8 || kBits == 16) && is_suitable_view()) {
      constexpr Distribution kReceived =
          in_view_axes(Distribution{}.repeat(Axis::row, kElements).spread(Axis::col, kGroupLanes));
      constexpr bool kFits = D.element.starts_with(kReceived.element) && D.thread.starts_with(kReceived.thread) &&
                             View::kVector >= kElements && D.threads() >= kLanes;
      return kFits;
    } else {
      return false;
    }
  }

  /// The whole wave calls it.
  static KACHEL_DEVICE void load(Tile<View::kType, D>& tile, const Window<View, D>& window) {
    constexpr Distribution kInView = in_view_axes(kAddressed);
    const int lane = lane_index() % kGroupLanes;
    const Coord shift = place<kInView.thread>(lane) + toward(View::kVectorAxis, -lane);
    const Window<View, D> addressed = window.moved(shift);
    KACHEL_UNROLL
    for (int e = 0; e < Tile<View::kType, D>::kElements; e += kElements) {
      if constexpr (View::kInGlobalMemory) {
        tile.set_packet(e, arch::load_transposed<kBits>(addressed.address_of(e), addressed.contains(e)));
      } else {
        tile.set_packet(e, arch::load_transposed<kBits>(addressed.address_of(e)));
      }
    }
  }

 private:
  static constexpr int kGroupLanes = 16;
  static constexpr Distribution kAddressed = addressed_by_transposing_load(View::kInGlobalMemory, kBits);
  static constexpr int kElements = kAddressed.elements();

  static KACHEL_CONSTEXPR bool is_suitable_view() {
    return View::kInGlobalMemory ? !View::kBuffered && requires { View::kVectorAxis; } : View::kHasMatrixAccess;
  }

  static KACHEL_CONSTEXPR Distribution in_view_axes(const Distribution& lines) {
    return View::kVectorAxis == Axis::col ? lines : lines.transposed();
  }
};

}  // namespace kachel::detail
