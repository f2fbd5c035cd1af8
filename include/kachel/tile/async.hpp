// Copies between global and shared memory that pass by the registers and finish later.
#pragma once

#include "kachel/tile/load_store.hpp"

namespace kachel {

// ---- By each thread (cp.async, or AMD's buffer loads to shared memory)

/// Starts a copy, with zeros for what lies outside the source. It has landed for the calling thread after
/// commit_async_loads() and a wait_async_loads() that covers it, and for others after a barrier that follows.
/// On AMD only gfx9 has such copies, of 4 bytes or on gfx950 16, from a buffered view. The whole wave calls it, and
/// must fill memory lane after lane: see line_after_line and async_copier. Otherwise it goes through registers there.
template <class To, class From, Distribution D, Distribution Covered>
KACHEL_DEVICE void async_load_tile(const Window<To, D>& to, const Window<From, Covered>& from) {
  static_assert(D == Covered, "async_load_tile needs two windows of the same distribution");
  static_assert(To::kType == From::kType, "async_load_tile cannot convert");
  constexpr int kRun = detail::lesser(To::template run<D>(), From::template run<D>());
  constexpr int kBytes = kRun * bits_of(To::kType) / 8;
  static_assert(kBytes >= 4, "async_load_tile needs runs of 4 bytes or more: load and store the tile instead");
  constexpr int kElements = D.elements();
  if constexpr (!detail::is_amd(kArch)) {
    KACHEL_UNROLL
    for (int e = 0; e < kElements; e += kRun) {
      if (to.contains(e)) detail::arch::copy_async<kBytes>(to.address_of(e), from.address_of(e), from.contains(e));
    }
  } else if constexpr (detail::is_gfx9(kArch) && From::kBuffered) {
    static_assert(kBytes == 4 || kBytes == detail::traits_of(kArch).async_bytes,
                  "async_load_tile needs runs of 4 bytes on gfx942, and of 4 or 16 on gfx950");
    KACHEL_UNROLL
    for (int e = 0; e < kElements; e += kRun) {
      KACHEL_EXPECT(to.contains(e), "a load to shared memory cannot leave out a layout's padding");
      detail::arch::load_to_shared<kBytes>(to.address_of(e), from.address_of(e), from.contains(e));
    }
  } else {
    store_tile(to, detail::loaded<D>(from));
  }
}

/// As which thread of a line_after_line distribution this one makes both windows of async_load_tile. gfx9 cannot
/// swizzle where it writes, so a lane fetches what belongs in its place. The threads must cover a period of the
/// layout's lines.
template <Distribution D, Type T, Layout L>
KACHEL_DEVICE int async_copier(const SharedView<T, L>& /*to*/, int thread = thread_index()) {
  if constexpr (detail::is_gfx9(kArch)) {
    constexpr u32 kRun = SharedView<T, L>::template run<D>();
    const Coord own = detail::place<D.thread>(thread);
    return (thread & -kLanes) | static_cast<int>(detail::lower<L>({{own.row, own.col}}).at[0] / kRun % kLanes);
  } else {
    return thread;
  }
}

KACHEL_DEVICE void commit_async_loads() {
  if constexpr (!detail::is_amd(kArch)) detail::arch::commit_copies();
}

/// Waits for all committed groups but the newest InFlight. gfx9 has no groups, and counts a wave's loads from global
/// memory, of every kind: there it waits for all but the newest Loads.
template <int InFlight, int Loads = 0>
KACHEL_DEVICE void wait_async_loads() {
  constexpr int kLargestCount = 63;
  if constexpr (!detail::is_amd(kArch)) detail::arch::wait_copies<InFlight>();
  if constexpr (detail::is_gfx9(kArch)) detail::arch::wait_loads<detail::lesser(Loads, kLargestCount)>();
}

/// How many of those a load_tile or async_load_tile from such a window is, if its view is buffered.
template <class View, Distribution D>
inline constexpr int kLoadsOf = D.elements() / View::template run<D>();

// ---- By the copy engine (TMA). One thread calls these. A load counts the view's kBytes at the barrier.

namespace detail {

/// The blocks of a cluster that want the same tile. Each fetches its share of the lines, for all of them.
template <int Blocks>
struct Multicast {
  int first_rank = 0;
  int index = 0;  ///< of this block among them
};

/// One matrix of a map of three dimensions. Wherever a TensorMap is taken below, this may stand for it.
struct MapPlane {
  const TensorMap& map;
  int index;
};

/// A swizzled view as it lies in memory: `lines` of 128 bytes in each panel, whichever axis they run along.
template <Type T, Layout L>
struct Panels {
  static constexpr Axis kAxis = SharedView<T, L>::kVectorAxis;
  static constexpr bool kAlongCols = kAxis == Axis::col;
  static constexpr int kLines = L.dims[kAlongCols ? 0 : 1].extent;
  static constexpr int kLength = L.dims[kAlongCols ? 1 : 0].extent;
  static constexpr int kWidth = swizzle_width(T);
  static constexpr int kPanelBytes = kLines * kSwizzleBytes;
  static_assert(L == swizzled_layout(T, {L.dims[0].extent, L.dims[1].extent}, kAxis),
                "TMA and wgmma need a view in swizzled_layout()");

  /// As (line, place in the line).
  static KACHEL_DEVICE Coord in_memory(Coord where) { return kAlongCols ? where : Coord{where.col, where.row}; }
};

template <class... Rest>
KACHEL_DEVICE void load_box(SharedAddress to, const TensorMap& from, Coord corner, SharedAddress barrier,
                            Rest... ranks) {
  if constexpr (sizeof...(ranks) == 0) {
    arch::load_box(to, from, corner.col, corner.row, barrier);
  } else {
    arch::multicast_box(to, from, corner.col, corner.row, barrier, ranks...);
  }
}

template <class... Rest>
KACHEL_DEVICE void load_box(SharedAddress to, const MapPlane& from, Coord corner, SharedAddress barrier,
                            Rest... ranks) {
  if constexpr (sizeof...(ranks) == 0) {
    arch::load_box(to, from.map, corner.col, corner.row, from.index, barrier);
  } else {
    arch::multicast_box(to, from.map, corner.col, corner.row, from.index, barrier, ranks...);
  }
}

KACHEL_DEVICE void store_box(const TensorMap& to, Coord corner, SharedAddress from) {
  arch::store_box(to, corner.col, corner.row, from);
}

KACHEL_DEVICE void store_box(const MapPlane& to, Coord corner, SharedAddress from) {
  arch::store_box(to.map, corner.col, corner.row, to.index, from);
}

}  // namespace detail

/// The map's first dimension is the view's contiguous one. Its box is swizzle_width(T) of that by the view's other
/// extent over Blocks, with the 128-byte swizzle.
template <Type T, Layout L, class Map, int Blocks = 1>
KACHEL_DEVICE void async_load_tile(const SharedView<T, L>& to, const Map& from, Coord origin, SharedAddress barrier,
                                   detail::Multicast<Blocks> sharers = {}) {
  using Panels = detail::Panels<T, L>;
  static_assert(Panels::kLines % (8 * Blocks) == 0, "each block of a multicast must fetch a multiple of 8 lines");
  const int first_line = Blocks == 1 ? 0 : sharers.index * (Panels::kLines / Blocks);
  KACHEL_UNROLL
  for (int panel = 0; panel < Panels::kLength / Panels::kWidth; ++panel) {
    const SharedAddress box = to.start + (panel * Panels::kPanelBytes + first_line * detail::kSwizzleBytes);
    const Coord corner = Panels::in_memory(origin) + Coord{first_line, panel * Panels::kWidth};
    if constexpr (Blocks == 1) {
      detail::load_box(box, from, corner, barrier);
    } else {
      detail::load_box(box, from, corner, barrier, ((1U << Blocks) - 1) << sharers.first_rank);
    }
  }
}

/// The map has the dimensions [slab][unit][bytes of a unit], and its box is the view. `read_once` is as in Access.
template <Type T, Distribution Unit, Coord Extent>
KACHEL_DEVICE void async_load_tile(const SharedPackedView<T, Unit, Extent>& to, const TensorMap& from, Coord origin,
                                   SharedAddress barrier, bool read_once = false) {
  using Order = detail::PackedOrder<T, Unit>;
  if (read_once) {
    detail::arch::load_box_once(to.start, from, 0, Order::unit_of(origin), Order::slab_of(origin), barrier);
  } else {
    detail::arch::load_box(to.start, from, 0, Order::unit_of(origin), Order::slab_of(origin), barrier);
  }
}

/// Goes between a thread's stores to shared memory and the barrier after which TMA or wgmma reads them.
KACHEL_DEVICE void publish_to_async_units() { detail::arch::fence_async_proxy(); }

/// Starts a store of what lies inside the map's array, as a group of its own. The box is as for a load. TMA
/// writes in whole pieces of 16 bytes, so the array's rows must be a multiple of that long.
template <Type T, Layout L, class Map>
KACHEL_DEVICE void async_store_tile(const Map& to, Coord origin, const SharedView<T, L>& from) {
  using Panels = detail::Panels<T, L>;
  KACHEL_UNROLL
  for (int panel = 0; panel < Panels::kLength / Panels::kWidth; ++panel) {
    const Coord corner = Panels::in_memory(origin) + Coord{0, panel * Panels::kWidth};
    detail::store_box(to, corner, from.start + panel * Panels::kPanelBytes);
  }
  detail::arch::commit_box_stores();
}

/// Waits until the shared memory of all this thread's stores but the newest InFlight may be used again.
template <int InFlight>
KACHEL_DEVICE void wait_async_stores() {
  detail::arch::wait_box_stores<InFlight>();
}

namespace detail {

/// Shortens the first copy that uses the map.
KACHEL_DEVICE void prefetch_tensor_map(const TensorMap& map) { arch::prefetch_map(map); }

/// For shared memory that will be read although nothing may have written it, to no effect on any result. A GPU does
/// nothing here. The simulator writes NaN, which tests that claim. So many threads call it, before a barrier.
KACHEL_DEVICE void allow_any_contents([[maybe_unused]] SharedAddress start, [[maybe_unused]] int bytes,
                                      [[maybe_unused]] int threads) {
  if constexpr (kSimulated) {
    for (int at = 16 * thread_index(); at < bytes; at += 16 * threads)
      arch::store<16>(start + at, {{~0U, ~0U, ~0U, ~0U}});
    publish_to_async_units();
  }
}

}  // namespace detail
}  // namespace kachel
