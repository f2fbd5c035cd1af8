// Loads small arrays, such as a bias, whose type is not worth a kernel of its own.
#pragma once

#include "kachel/tile/load_store.hpp"

namespace kachel::detail {

/// Loads from the matrix that starts `offset` elements into the array.
template <Distribution D>
KACHEL_DEVICE void load_floats(Tile<Type::fp32, D>& to, const FloatArray& from, Coord origin,
                               int thread = thread_index(), i64 offset = 0) {
  if (from.type == Type::bf16) {
    load_and_convert_tile(
        to, make_window<D>(GlobalView<Type::bf16>(in_batch<Type::bf16>(from.array, offset, 1)), origin, thread));
  } else if (from.type == Type::fp16) {
    load_and_convert_tile(
        to, make_window<D>(GlobalView<Type::fp16>(in_batch<Type::fp16>(from.array, offset, 1)), origin, thread));
  } else {
    load_and_convert_tile(
        to, make_window<D>(GlobalView<Type::fp32>(in_batch<Type::fp32>(from.array, offset, 1)), origin, thread));
  }
}

}  // namespace kachel::detail
