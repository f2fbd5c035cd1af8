// Applies the function of elementwise, or none for permute, to tiles that lie alike.
#pragma once

#include "kachel/ops/elementwise/operands.hpp"
#include "kachel/tile/arithmetic.hpp"

namespace kachel::detail {

/// In place of a function, this keeps every bit of the only input.
struct Unchanged {};

/// Function::of takes the numbers, and then a float for each input.
template <Type Out, class Function, class First, class... Others>
KACHEL_DEVICE auto mapped([[maybe_unused]] const MapNumbers& numbers, const First& first, const Others&... others) {
  if constexpr (requires { &Function::of; }) {
    Tile<Out, First::kDistribution> result;
    const auto function = [&](auto... values) KACHEL_INLINE_LAMBDA { return Function::of(numbers, values...); };
    map_tile(result, function, first, others...);
    return result;
  } else {
    return first;
  }
}

}  // namespace kachel::detail
