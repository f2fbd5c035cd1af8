// Members of a kernel's Arguments that declare what array they take. The host holds each array against that.
#pragma once

#include "kachel/core/declaration.hpp"
#include "kachel/tile/async.hpp"

namespace kachel {
namespace detail {

template <Type T, int Rank, Access A, bool Written>
struct DeclaredArray {
  static_assert(bits_of(T) >= 8, "InArray and OutArray need a type of whole bytes: declare 4-bit codes as uint8");
  static_assert(Rank >= 1 && Rank <= kMaxMapRank, "InArray and OutArray need a rank from 1 to 5");
  static_assert(!Written || !A.read_once, "an OutArray is written, so it cannot be read_once");
  static constexpr Declared kDeclared{.kind = Declared::Kind::array,
                                      .type = T,
                                      .written = Written,
                                      .buffered = A.buffered,
                                      .rank = Rank,
                                      .contiguous = A.vector_axis,
                                      .vector_bytes = A.vector_bytes};

  ArrayFields fields;

  KACHEL_CONSTEXPR int extent(int dim) const { return fields.extents[dim]; }
  KACHEL_CONSTEXPR int rows() const { return Rank == 1 ? 1 : extent(kRowDim); }
  KACHEL_CONSTEXPR int cols() const { return extent(Rank - 1); }

  /// Returns the matrix in the last two dimensions, at these indices of the others. An array of one is a single row.
  template <class... Indices>
  KACHEL_DEVICE auto view(Indices... indices) const {
    static_assert(sizeof...(Indices) == kRowDim, "view needs an index for each dimension but the last two");
    [[maybe_unused]] int dim = 0;
    i64 offset = 0;
    ((offset += offset_along(dim++, indices)), ...);
    return GlobalView<T, A>({static_cast<char*>(fields.data) + bytes_for<T>(offset), rows(), cols(),
                             fields.strides[kRowDim], fields.strides[Rank - 1]});
  }

 private:
  static constexpr int kRowDim = greater(Rank - 2, 0);

  KACHEL_DEVICE i64 offset_along(int dim, int index) const {
    KACHEL_EXPECT(below(index, extent(dim)), "an index of view lies outside its dimension of the array");
    return index * fields.strides[dim];
  }
};

template <class Stage, int Rank, bool Written>
struct DeclaredMap {
  static_assert(sizeof(Stage) == 0, "InMap and OutMap need a SharedView in swizzled_layout()");
};

template <Type T, Layout L, int Rank, bool Written>
struct DeclaredMap<SharedView<T, L>, Rank, Written> {
  static_assert(bits_of(T) >= 8, "InMap and OutMap need a type of whole bytes: declare 4-bit codes as uint8");
  static_assert(Rank >= 2 && Rank <= kMaxMapRank, "InMap and OutMap need a rank from 2 to 5");
  static constexpr Declared kDeclared{.kind = Declared::Kind::map,
                                      .type = T,
                                      .written = Written,
                                      .rank = Rank,
                                      .contiguous = Panels<T, L>::kAxis,
                                      .swizzle_bytes = Panels<T, L>::kLineBytes,
                                      .box = {L.dims[0].extent, L.dims[1].extent}};

  MapFields fields;

  KACHEL_CONSTEXPR int extent(int dim) const { return fields.extents[dim]; }
  KACHEL_CONSTEXPR int rows() const { return extent(Rank - 2); }
  KACHEL_CONSTEXPR int cols() const { return extent(Rank - 1); }

  /// Returns what TMA's copies take for the matrix in the last two dimensions, at these indices of the others.
  template <class... Indices>
  KACHEL_DEVICE decltype(auto) map(Indices... indices) const {
    static_assert(sizeof...(Indices) == Rank - 2, "map needs an index for each dimension but the last two");
    if constexpr (Rank == 2) {
      return (fields.map);
    } else {
      return matrix_of(fields.map, indices...);
    }
  }
};

}  // namespace detail

/// The kernel only reads this array, which keeps the promises of `A`.
template <Type T, int Rank = 2, Access A = Access{}>
using InArray = detail::DeclaredArray<T, Rank, A, false>;

/// The kernel writes this array, and may read it too.
template <Type T, int Rank = 2, Access A = Access{}>
using OutArray = detail::DeclaredArray<T, Rank, A, true>;

/// TMA loads this array into views of the type Stage. The host makes the tensor map from that type.
template <class Stage, int Rank = 2>
using InMap = detail::DeclaredMap<Stage, Rank, false>;

/// TMA stores views of the type Stage into this array.
template <class Stage, int Rank = 2>
using OutMap = detail::DeclaredMap<Stage, Rank, true>;

}  // namespace kachel
