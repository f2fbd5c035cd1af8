// A caller can fuse elementwise functions into a GEMM: prologues that make A and B, and an epilogue that makes C.
#pragma once

#include "kachel/gemm/arguments.hpp"
#include "kachel/tile/load_store.hpp"

namespace kachel::detail {

/// Describes a further input of a fused function, and how it lies in memory.
struct Input {
  int index = 0;
  Type type = Type::fp32;
  Axis vector_axis = Axis::col;
  int vector_bytes = 0;
};

/// Function takes floats: the matrix's own element, and then one of each input. In both members, arrays.get<T>(index)
/// gives an input's StridedArray, and `position` is that of this thread's first element.
template <class Function, Input... Inputs>
struct Fused {
  static constexpr bool kExists = true;

  template <Type T, Distribution D, class Own, class Arrays>
  static KACHEL_DEVICE void load(Tile<T, D>& tile, const Own& own, const Arrays& arrays) {
    load_tile_with_elementwise(tile, Function{}, own, window<D, Inputs>(arrays, own.position)...);
  }

  template <Distribution D, class Arrays>
  static KACHEL_DEVICE void apply(Tile<Type::fp32, D>& values, [[maybe_unused]] Coord position,
                                  [[maybe_unused]] const Arrays& arrays) {
    [&](const auto&... inputs) KACHEL_INLINE_LAMBDA {
      KACHEL_UNROLL
      for (int e = 0; e < Tile<Type::fp32, D>::kElements; ++e) {
        values.words[e] = Function{}(values.words[e], inputs.get(e)...);
      }
    }(loaded<D>(window<D, Inputs>(arrays, position))...);
  }

 private:
  template <Distribution D, Input I, class Arrays>
  static KACHEL_DEVICE auto window(const Arrays& arrays, Coord position) {
    constexpr Access kAccess{lesser(I.vector_bytes, D.run(I.vector_axis) * bits_of(I.type) / 8), I.vector_axis};
    return make_window<D>(GlobalView<I.type, kAccess>(arrays.template get<I.type>(I.index)), position, 0);
  }
};

struct Unfused {
  static constexpr bool kExists = false;
};

/// A and B are those of the oriented() Config.
template <class OfA = Unfused, class OfB = Unfused, class OfC = Unfused>
struct Fusion {
  using A = OfA;
  using B = OfB;
  using C = OfC;
  using Arguments = Conditional<A::kExists || B::kExists || C::kExists, FusedArguments, GemmArguments>;
};

/// Only a kernel whose Fusion has a function may call this.
KACHEL_DEVICE const FusedArguments& with_inputs(const GemmArguments& arguments) {
  return static_cast<const FusedArguments&>(arguments);  // NOLINT(cppcoreguidelines-pro-type-static-cast-downcast)
}

}  // namespace kachel::detail
