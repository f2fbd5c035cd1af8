// How a thread reads and writes runs of a token's heads.
#pragma once

#include "kachel/core/descriptor.hpp"
#include "kachel/core/head_array.hpp"
#include "kachel/tile/load_store.hpp"

namespace kachel::detail {

inline constexpr Distribution kOneRun = Distribution{}.repeat(Axis::col, kHeadRun);

/// The view for an array of which one access may move `Vector` elements.
template <Type T, int Vector, bool ReadOnce = false>
using VectorView =
    GlobalView<T, Access{.vector_bytes = static_cast<u8>(Vector > 1 ? lesser(bytes_for<T>(Vector), 16) : 0),
                         .read_once = ReadOnce}>;

/// Views one token as a matrix of `shape`, with a row for each head. With no rows, it reads zeros and drops writes.
template <Type T, int Vector, bool ReadOnce = false>
KACHEL_DEVICE auto heads_of(const HeadArray& array, Coord token, Coord shape) {
  const i64 first = token.row * array.outer_stride + token.col * array.inner_stride;
  return VectorView<T, Vector, ReadOnce>({static_cast<char*>(array.data) + bytes_for<T>(first), shape.row, shape.col,
                                          array.head_stride, array.col_stride});
}

template <Distribution D = kOneRun, class View>
KACHEL_DEVICE auto load_run(const View& view, Coord where) {
  return loaded<D>(make_window<D>(view, where, 0));
}

template <class View, Type T, Distribution D>
KACHEL_DEVICE void store_run(const View& view, Coord where, const Tile<T, D>& run) {
  convert_and_store_tile(make_window<D>(view, where, 0), run);
}

/// Returns the quotient as the row and the remainder as the column.
KACHEL_DEVICE Coord split_by(const Divisor& divisor, int number) {
  const int quotient = divisor.quotient(number);
  return {quotient, number - quotient * divisor.value};
}

}  // namespace kachel::detail
