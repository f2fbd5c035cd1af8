// Loads and stores move data between windows and tiles. Each picks the widest instruction that the view and the
// distribution both allow.
#pragma once

#include "kachel/core/instruction.hpp"
#include "kachel/tile/convert.hpp"
#include "kachel/tile/transposing.hpp"

namespace kachel {
namespace detail {

template <class View, Distribution D>
struct Accesses {
  static constexpr int kRun = View::template run<D>();
  static constexpr int kBytes = kRun * bits_of(View::kType) / 8;
  static_assert(kBytes > 0, "a 4-bit tile needs at least two neighbours a thread, and a view with vector_bytes");
};

/// Whether each register of the distribution is a core matrix, and they come in fours.
KACHEL_CONSTEXPR bool is_core_matrices(const Distribution& d, Type type) {
  if (bits_of(type) < 8) return false;
  const Distribution core = core_matrix(type);
  return d.element.starts_with(core.element) && d.thread.starts_with(core.thread) &&
         d.element.splits_at(4 * core.elements());
}

/// Accesses a fragment by ldmatrix or stmatrix, where each lane addresses one 16-byte line of the four matrices. Only
/// 16-bit elements can be transposed on the way.
template <class View, Distribution D>
struct MatrixAccess {
  static constexpr int kPerRegister = 32 / bits_of(View::kType);

  static KACHEL_CONSTEXPR bool possible() {
    if constexpr (View::kHasMatrixAccess && !is_amd(kArch)) {
      constexpr bool kFits =
          !transposes() || (kPerRegister == 2 && is_core_matrices(in_memory_order(true), View::kType));
      return kFits;
    } else {
      return false;
    }
  }

  static KACHEL_CONSTEXPR bool transposes() {
    constexpr bool kAcross = !is_core_matrices(in_memory_order(false), View::kType);
    return kAcross;
  }

  /// Returns the address that this lane gives for the four registers from element `first` on.
  static KACHEL_DEVICE SharedAddress line(const Window<View, D>& window, int first) {
    const int lane = lane_index();
    const Coord own = place<D.thread>(lane);
    const Coord corner{window.position.row - own.row, window.position.col - own.col};
    constexpr Axis kAcrossLines = other(View::kVectorAxis);
    const Coord start = corner + place<D.element>(lane / 8 * kPerRegister) + toward(kAcrossLines, lane % 8);
    return window.view.reach(window.base, start, place<D.element>(first));
  }

 private:
  /// Returns the distribution with the view's contiguous axis as its columns, or with `across` as its rows.
  static KACHEL_CONSTEXPR Distribution in_memory_order(bool across) {
    constexpr Distribution kOwn = D;
    return (View::kVectorAxis == Axis::col) != across ? kOwn : kOwn.transposed();
  }
};

}  // namespace detail

/// Elements outside the view read as zero bits.
template <Type T, Distribution D, class View, Distribution Covered>
KACHEL_DEVICE void load_tile(Tile<T, D>& tile, const Window<View, Covered>& window) {
  static_assert(T == View::kType, "load_tile needs a tile of the view's type: use load_and_convert_tile");
  static_assert(D == Covered, "load_tile needs a tile and a window of the same distribution");
  using Matrices = detail::MatrixAccess<View, Covered>;
  if constexpr (Matrices::possible()) {
    KACHEL_UNROLL
    for (int e = 0; e < Tile<T, D>::kElements; e += 4 * Matrices::kPerRegister) {
      tile.set_packet(e, detail::arch::load_matrices<Matrices::transposes()>(Matrices::line(window, e)));
    }
  } else if constexpr (!View::kInGlobalMemory && detail::TransposingLoad<View, Covered>::possible()) {
    detail::TransposingLoad<View, Covered>::load(tile, window);
  } else {
    using Each = detail::Accesses<View, Covered>;
    KACHEL_UNROLL
    for (int e = 0; e < Tile<T, D>::kElements; e += Each::kRun) {
      tile.set_packet(e, View::template read<Each::kBytes>(window.address_of(e), window.contains(e)));
    }
  }
}

/// Elements outside the view are dropped.
template <Type T, Distribution D, class View, Distribution Covered>
KACHEL_DEVICE void store_tile(const Window<View, Covered>& window, const Tile<T, D>& tile) {
  static_assert(T == View::kType, "store_tile needs a tile of the view's type: use convert_and_store_tile");
  static_assert(D == Covered, "store_tile needs a tile and a window of the same distribution");
  using Matrices = detail::MatrixAccess<View, Covered>;
  if constexpr (detail::traits_of(kArch).warpgroups && Matrices::possible()) {
    KACHEL_UNROLL
    for (int e = 0; e < Tile<T, D>::kElements; e += 4 * Matrices::kPerRegister) {
      detail::arch::store_matrices<Matrices::transposes()>(Matrices::line(window, e), tile.template packet<16>(e));
    }
  } else {
    using Each = detail::Accesses<View, Covered>;
    KACHEL_UNROLL
    for (int e = 0; e < Tile<T, D>::kElements; e += Each::kRun) {
      View::write(window.address_of(e), tile.template packet<Each::kBytes>(e), window.contains(e));
    }
  }
}

/// Loads the window's transpose, so the window has the tile's distribution, transposed. Fragments of mma come by one
/// transposing load where there is one: from shared memory by ldmatrix.trans (16 bits) or on gfx950 (8 and 16), and on
/// gfx1201 from global memory (8 and 16), where the whole wave must call it.
template <Type T, Distribution D, class View, Distribution Covered>
KACHEL_DEVICE void load_tile_transpose(Tile<T, D>& tile, const Window<View, Covered>& window) {
  static_assert(D == Covered.transposed(), "load_tile_transpose needs a window in the tile's distribution, transposed");
  static_assert(kArch != Arch::gfx1201 || !View::kInGlobalMemory || bits_of(T) != 4,
                "gfx1201's transposing loads take 8 or 16 bits, and no packed 4-bit type: load_tile it as it lies");
  Tile<T, Covered> stored;
  if constexpr (detail::TransposingLoad<View, Covered>::possible()) {
    detail::TransposingLoad<View, Covered>::load(stored, window);
  } else {
    load_tile(stored, window);
  }
  tile = transposed(stored);
}

/// Loads in the view's type, as load_tile or load_tile_transpose does, and converts as convert_tile does.
template <bool Transpose = false, Type T, Distribution D, class View, Distribution Covered>
KACHEL_DEVICE void load_and_convert_tile(Tile<T, D>& tile, const Window<View, Covered>& window) {
  Tile<View::kType, Transpose ? Covered.transposed() : Covered> stored;
  if constexpr (Transpose) {
    load_tile_transpose(stored, window);
  } else {
    load_tile(stored, window);
  }
  convert_tile(tile, stored);
}

namespace detail {

template <Distribution D, class View, Distribution Covered>
KACHEL_DEVICE auto loaded(const Window<View, Covered>& window) {
  Tile<View::kType, D> tile;
  load_tile(tile, window);
  return tile;
}

}  // namespace detail

/// Sets the tile to combine(each window's element, as a float), rounded to its type. Where all the windows are outside
/// their views it is zero, whatever combine makes of zeros, so that an edge adds nothing to a product.
template <Type T, Distribution D, class Combine, class... Windows>
KACHEL_DEVICE void load_tile_with_elementwise(Tile<T, D>& tile, const Combine& combine, const Windows&... windows) {
  Tile<Type::fp32, D> values;
  [&](const auto&... inputs) KACHEL_INLINE_LAMBDA {
    KACHEL_UNROLL
    for (int e = 0; e < Tile<T, D>::kElements; ++e) {
      values.words[e] = (windows.contains(e) || ...) ? combine(inputs.get(e)...) : 0.0F;
    }
  }(detail::loaded<D>(windows)...);
  convert_tile(tile, values);
}

/// Returns the element at `where` as a tile, for accesses that follow no pattern.
template <class View>
KACHEL_DEVICE Tile<View::kType, Distribution{}> load_element(const View& view, Coord where) {
  return detail::loaded<Distribution{}>(make_window<Distribution{}>(view, where, 0));
}

template <class View>
KACHEL_DEVICE void store_element(const View& view, Coord where, const Tile<View::kType, Distribution{}>& element) {
  store_tile(make_window<Distribution{}>(view, where, 0), element);
}

template <Type T, Distribution D, class View, Distribution Covered>
KACHEL_DEVICE void convert_and_store_tile(const Window<View, Covered>& window, const Tile<T, D>& tile) {
  Tile<View::kType, Covered> stored;
  convert_tile(stored, tile);
  store_tile(window, stored);
}

namespace detail {

/// Holds a tile that is loaded from global memory long before its use. The compiler would merge loads of less than a
/// register early (AMD's also widens them), and wait for them there, so each keeps a register of its own until tile().
template <class View, Distribution D>
class ArrivingTile {
 public:
  KACHEL_DEVICE void load(const Window<View, D>& window) {
    if constexpr (kRegisterPerLoad) {
      KACHEL_UNROLL
      for (int i = 0; i < kLoads; ++i) {
        held_.words[i] =
            View::template read<Each::kBytes>(window.address_of(i * Each::kRun), window.contains(i * Each::kRun))
                .words[0];
      }
    } else {
      load_tile(held_, window);
    }
  }

  KACHEL_DEVICE decltype(auto) tile() const {
    if constexpr (kRegisterPerLoad) {
      Tile<View::kType, D> whole;
      KACHEL_UNROLL
      for (int i = 0; i < kLoads; ++i) {
        const auto word = static_cast<u32>(arch::opaque(static_cast<Held>(held_.words[i])));
        whole.set_packet(i * Each::kRun, Packet<Each::kBytes>{{word}});
      }
      return whole;
    } else {
      return (held_);
    }
  }

 private:
  using Each = Accesses<View, D>;
  static constexpr int kLoads = D.elements() / Each::kRun;
  static constexpr bool kRegisterPerLoad = Each::kBytes < 4 && (is_amd(kArch) || kLoads > 1);
  using Held = Conditional<is_amd(kArch), u16, int>;

  Conditional<kRegisterPerLoad, Tile<Type::int32, Distribution{}.repeat(Axis::col, kLoads)>, Tile<View::kType, D>>
      held_;
};

}  // namespace detail
}  // namespace kachel
