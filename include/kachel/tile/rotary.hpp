// The rotation of a rotary position embedding, on tiles.
#pragma once

#include "kachel/tile/tile.hpp"

namespace kachel::detail {

/// Turns the point (first, second) by an angle.
KACHEL_DEVICE void rotate_pair(float& first, float& second, float cos, float sin) {
  const float turned = first * cos - second * sin;
  second = second * cos + first * sin;
  first = turned;
}

/// Turns each element of `first` with the same element of `second`.
template <Distribution D, Type Table>
KACHEL_DEVICE void rotate_halves(Tile<Type::fp32, D>& first, Tile<Type::fp32, D>& second, const Tile<Table, D>& cos,
                                 const Tile<Table, D>& sin) {
  KACHEL_UNROLL
  for (int e = 0; e < Tile<Table, D>::kElements; ++e) {
    float a = first.get(e);
    float b = second.get(e);
    rotate_pair(a, b, cos.get(e), sin.get(e));
    first.set(e, a);
    second.set(e, b);
  }
}

/// Turns each of a thread's even elements with the next one. `cos` and `sin` have an element for each such pair.
template <Distribution D, Type Table, Distribution Pairs>
KACHEL_DEVICE void rotate_neighbours(Tile<Type::fp32, D>& values, const Tile<Table, Pairs>& cos,
                                     const Tile<Table, Pairs>& sin) {
  static_assert(D.elements() == 2 * Pairs.elements(), "rotate_neighbours needs an angle for every two values");
  KACHEL_UNROLL
  for (int pair = 0; pair < Tile<Table, Pairs>::kElements; ++pair) {
    float a = values.get(2 * pair);
    float b = values.get(2 * pair + 1);
    rotate_pair(a, b, cos.get(pair), sin.get(pair));
    values.set(2 * pair, a);
    values.set(2 * pair + 1, b);
  }
}

}  // namespace kachel::detail
