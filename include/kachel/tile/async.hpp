// Asynchronous copies move data between global and shared memory, and bypass the registers.
#pragma once

#include "kachel/core/im2col.hpp"
#include "kachel/tile/load_store.hpp"

namespace kachel {

// ---- Copies by each thread (cp.async, or AMD's buffer loads to shared memory)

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

/// Returns the thread index with which to make both windows of an async_load_tile in a line_after_line distribution.
/// gfx9 cannot swizzle where it writes, so a lane fetches what belongs in its place. The threads must cover a period of
/// the layout's lines.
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

/// A load_tile or async_load_tile from a buffered view is this many load instructions.
template <class View, Distribution D>
inline constexpr int kLoadsOf = D.elements() / View::template run<D>();

// ---- Copies by TMA. One thread issues each. A load counts the view's kBytes at the mbarrier.

/// Selects one matrix of a tensor map that has Outer more dimensions. It may stand in for a TensorMap below.
template <int Outer>
struct MapMatrix {
  const TensorMap& map;
  int indices[Outer];  ///< The slowest comes first.
};

/// Picks a matrix by its indices in the map's leading dimensions, of which there are one to three.
template <class... Indices>
KACHEL_DEVICE auto matrix_of(const TensorMap& map, Indices... indices) {
  return MapMatrix<sizeof...(Indices)>{map, {indices...}};
}

/// These blocks of a cluster want the same tile. Each fetches its share of the lines, for all of them.
template <int Blocks>
struct Multicast {
  int first_rank = 0;
  int index = 0;  ///< This is the calling block's index among them.
};

namespace detail {

/// Returns the bytes of the swizzle with which swizzled_layout made the layout, or 0 if it did not make it.
KACHEL_CONSTEXPR int swizzle_of(Type type, const Layout& layout, Axis contiguous) {
  const Coord shape{layout.dims[0].extent, layout.dims[1].extent};
  for (int bytes = kSwizzleBytes; bytes >= 16; bytes /= 2) {
    const bool fits =
        shape.along(contiguous) % swizzle_width(type, bytes) == 0 && shape.along(other(contiguous)) % 8 == 0;
    if (fits && layout == swizzled_layout(type, shape, contiguous, bytes)) return bytes;
  }
  return 0;
}

/// In memory a swizzled view consists of panels of kLines lines, whichever axis those run along.
template <Type T, Layout L>
struct Panels {
  static constexpr Axis kAxis = SharedView<T, L>::kVectorAxis;
  static constexpr bool kAlongCols = kAxis == Axis::col;
  static constexpr int kLines = L.dims[kAlongCols ? 0 : 1].extent;
  static constexpr int kLength = L.dims[kAlongCols ? 1 : 0].extent;
  static constexpr int kLineBytes = swizzle_of(T, L, kAxis);
  static_assert(kLineBytes > 0, "TMA and wgmma need a view in swizzled_layout()");
  static constexpr int kWidth = swizzle_width(T, greater(int{kLineBytes}, 16));
  static constexpr int kCount = kLength / kWidth;
  static constexpr int kPanelBytes = kLines * kLineBytes;

  /// Returns a place as its line, and its index in that line.
  static KACHEL_DEVICE Coord in_memory(Coord where) { return kAlongCols ? where : Coord{where.col, where.row}; }
};

/// Holds a box's coordinates in the order in which the instructions take them.
template <int Rank>
struct Box {
  const TensorMap& map;
  int corner[Rank];
};

KACHEL_DEVICE Box<2> box_at(const TensorMap& map, Coord corner) { return {map, {corner.col, corner.row}}; }

template <int Outer>
KACHEL_DEVICE auto box_at(const MapMatrix<Outer>& matrix, Coord corner) {
  Box<2 + Outer> box{matrix.map, {corner.col, corner.row}};
  KACHEL_UNROLL
  for (int i = 0; i < Outer; ++i) box.corner[2 + i] = matrix.indices[Outer - 1 - i];
  return box;
}

/// Selects one group's patches of a tensor map in im2col mode. It may stand in for a TensorMap in a load.
template <int Dims>
struct MapPatches {
  const TensorMap& map;
  const Im2colGeometry& geometry;
  int group;
};

template <int Dims>
struct PixelBox {
  const TensorMap& map;
  PixelCorner<Dims> corner;
};

template <int Dims>
KACHEL_DEVICE auto box_at(const MapPatches<Dims>& patches, Coord corner) {
  return PixelBox<Dims>{patches.map, corner_of_patches<Dims>(patches.geometry, patches.group, corner)};
}

}  // namespace detail

/// The map's first dimension is the view's contiguous one, and it has the view's swizzle. Its box is one line of a
/// panel by the view's other extent over Blocks.
template <Type T, Layout L, class Map, int Blocks = 1>
KACHEL_DEVICE void async_load_tile(const SharedView<T, L>& to, const Map& from, Coord origin, SharedAddress barrier,
                                   Multicast<Blocks> sharers = {}) {
  using Panels = detail::Panels<T, L>;
  static_assert(Panels::kLines % (8 * Blocks) == 0, "each block of a multicast must fetch a multiple of 8 lines");
  const int first_line = Blocks == 1 ? 0 : sharers.index * (Panels::kLines / Blocks);
  KACHEL_UNROLL
  for (int panel = 0; panel < Panels::kCount; ++panel) {
    const SharedAddress start = to.start + (panel * Panels::kPanelBytes + first_line * Panels::kLineBytes);
    const auto box = detail::box_at(from, Panels::in_memory(origin) + Coord{first_line, panel * Panels::kWidth});
    if constexpr (Blocks == 1) {
      detail::arch::load_box(start, box.map, box.corner, barrier);
    } else {
      detail::arch::multicast_box(start, box.map, box.corner, barrier, ((1U << Blocks) - 1) << sharers.first_rank);
    }
  }
}

/// The map has the dimensions [slab][unit][bytes of a unit], and its box is the view. `read_once` is as in Access.
template <Type T, Distribution Unit, Coord Extent>
KACHEL_DEVICE void async_load_tile(const SharedPackedView<T, Unit, Extent>& to, const TensorMap& from, Coord origin,
                                   SharedAddress barrier, bool read_once = false) {
  using Order = detail::PackedOrder<T, Unit>;
  const int corner[] = {0, Order::unit_of(origin), Order::slab_of(origin)};
  if (read_once) {
    detail::arch::load_box_once(to.start, from, corner, barrier);
  } else {
    detail::arch::load_box(to.start, from, corner, barrier);
  }
}

/// This proxy fence goes between a thread's stores to shared memory and the barrier after which TMA or wgmma reads
/// them.
KACHEL_DEVICE void publish_to_async_units() { detail::arch::fence_async_proxy(); }

/// Starts a store of what lies inside the map's array, as a group of its own. The box is as for a load. TMA
/// writes in whole pieces of 16 bytes, so the array's rows must be a multiple of that long.
template <Type T, Layout L, class Map>
KACHEL_DEVICE void async_store_tile(const Map& to, Coord origin, const SharedView<T, L>& from) {
  using Panels = detail::Panels<T, L>;
  KACHEL_UNROLL
  for (int panel = 0; panel < Panels::kCount; ++panel) {
    const auto box = detail::box_at(to, Panels::in_memory(origin) + Coord{0, panel * Panels::kWidth});
    detail::arch::store_box(box.map, box.corner, from.start + panel * Panels::kPanelBytes);
  }
  detail::arch::commit_box_stores();
}

/// Waits until the shared memory of all this thread's stores but the newest InFlight may be used again.
template <int InFlight>
KACHEL_DEVICE void wait_async_stores() {
  detail::arch::wait_box_stores<InFlight>();
}

/// Prefetches the tensor map, which shortens the first copy that uses it.
KACHEL_DEVICE void prefetch_tensor_map(const TensorMap& map) { detail::arch::prefetch_map(map); }

namespace detail {

/// Marks shared memory that may be read unwritten, with no effect on any result. A GPU does nothing here. The simulator
/// writes NaN, which tests that claim. `threads` threads call it, before a barrier.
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
