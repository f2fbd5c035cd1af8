// Arithmetic on the elements of tiles in registers: maps, broadcasts along rows and columns, and masks.
#pragma once

#include "kachel/tile/convert.hpp"

namespace kachel {

inline constexpr float kInfinity = detail::bit_cast<float>(detail::kFloatInfinity);

/// These are the hardware's approximations, good to about two units in the last place. fast_exp2 gives 0 in place of a
/// subnormal result.
KACHEL_DEVICE float fast_exp2(float x) { return detail::arch::exp2_flushed(x); }
KACHEL_DEVICE float fast_log2(float x) { return detail::arch::log2(x); }
KACHEL_DEVICE float fast_reciprocal(float x) { return detail::arch::reciprocal(x); }

/// It rounds once. A compiler fuses a * b + c only where nothing else uses the product.
KACHEL_DEVICE float multiply_add(float a, float b, float c) { return detail::arch::multiply_add(a, b, c); }
KACHEL_DEVICE float absolute(float x) { return detail::arch::magnitude(x); }

struct Plus {
  KACHEL_DEVICE float operator()(float a, float b) const { return a + b; }
};

struct Times {
  KACHEL_DEVICE float operator()(float a, float b) const { return a * b; }
};

/// As with fmaxf, a NaN gives way to the other value.
struct Maximum {
  KACHEL_DEVICE float operator()(float a, float b) const { return detail::arch::maximum(a, b); }
};

namespace detail {

inline constexpr float kLog2OfE = 1.44269504F;  // NOLINT(modernize-use-std-numbers): there is no <numbers> here
inline constexpr float kLogOf2 = 0.693147181F;  // NOLINT(modernize-use-std-numbers)

/// This input of map_tile gives each element's Coord.
template <Distribution D>
struct Positions {
  Coord first;
};

/// Returns what an input has for one element of a tile in D.
template <Distribution D, Type T, Distribution Of>
KACHEL_DEVICE float input_for(const Tile<T, Of>& input, int element) {
  if constexpr (Of == D) {
    return input.get(element);
  } else {
    static_assert(
        Of == D.one_per(Axis::row) || Of == D.one_per(Axis::col) || (Of.thread == D.thread && Of.shape() == D.shape()),
        "map_tile needs inputs that lie in the result's threads, or have a value for each of its rows or columns");
    return value_at(input, place<D.element>(element));
  }
}

template <Distribution D, Distribution Of>
KACHEL_DEVICE Coord input_for(const Positions<Of>& input, int element) {
  static_assert(Of == D, "map_tile needs positions in the result's distribution");
  return input.first + place<D.element>(element);
}

}  // namespace detail

/// Returns an input for map_tile that gives each element's Coord, in a tile that starts at `origin`. `thread` is this
/// thread's index in the distribution.
template <Distribution D>
KACHEL_DEVICE auto positions(Coord origin = {}, int thread = thread_index()) {
  return detail::Positions<D>{origin + detail::place<D.thread>(thread)};
}

/// Sets each element of `to` to function(the same element of each input), rounded as convert_tile rounds. An input in
/// one_per(Axis::row) or one_per(Axis::col) is broadcast. `to` may be one of the inputs.
template <Type T, Distribution D, class Function, class... Inputs>
KACHEL_DEVICE void map_tile(Tile<T, D>& to, const Function& function, const Inputs&... inputs) {
  if constexpr (T == Type::fp32) {
    KACHEL_UNROLL
    for (int e = 0; e < Tile<T, D>::kElements; ++e) to.set(e, function(detail::input_for<D>(inputs, e)...));
  } else {
    Tile<Type::fp32, D> values;
    map_tile(values, function, inputs...);
    convert_tile(to, values);
  }
}

template <Type T, Distribution D>
KACHEL_DEVICE void fill_tile(Tile<T, D>& tile, float value) {
  map_tile(tile, [value]() KACHEL_INLINE_LAMBDA { return value; });
}

/// Puts `fill` into each element for whose Coord `keeps` is false. The last two arguments are those of positions().
template <Distribution D, class Keeps>
KACHEL_DEVICE void mask_tile(Tile<Type::fp32, D>& tile, const Keeps& keeps, float fill, Coord origin = {},
                             int thread = thread_index()) {
  const auto masked = [&](float value, Coord where) KACHEL_INLINE_LAMBDA { return keeps(where) ? value : fill; };
  map_tile(tile, masked, tile, positions<D>(origin, thread));
}

}  // namespace kachel
