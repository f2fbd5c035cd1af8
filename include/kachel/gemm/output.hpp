// Both epilogues share this arithmetic from an accumulator to C. All tiles here are of the transposed C: its rows are
// B's, and its columns A's.
#pragma once

#include "kachel/gemm/accumulator.hpp"
#include "kachel/gemm/fusion.hpp"
#include "kachel/gemm/routed_view.hpp"
#include "kachel/gemm/token_table.hpp"
#include "kachel/tile/activation.hpp"
#include "kachel/tile/any_float.hpp"

namespace kachel::detail {

/// Holds the scale and the bias of each row, or each column, of a tile in D.
template <Config C, Distribution D, Axis A>
class LineTerms {
 public:
  /// `first` is the tile's first row or column in the whole of C.
  KACHEL_DEVICE void load(const GemmArguments& arguments, const Work& work, int first) {
    const Coord origin = toward(A, first);
    if constexpr (kTraits.a_has_squares && A == Axis::col) {
      load_tile(scales_, make_window<kLine>(TokenTable<C>::factors(), {0, first - work.m}));
    } else if constexpr (kScaled && A == Axis::col) {
      const auto of_tokens = routed<C, Axis::col>(GlobalView<Type::fp32>(arguments.col_scales), arguments, work);
      load_tile(scales_, make_window<kLine>(of_tokens, origin));
    }
    if constexpr (kScaled && A == Axis::row) {
      const GlobalView<Type::fp32> of_rows(in_batch<Type::fp32>(arguments.row_scales, arguments.n, work.batch));
      load_tile(scales_, make_window<kLine>(of_rows, origin));
    }
    if constexpr (kBiased) {
      if (arguments.bias.array.data == nullptr) return;
      load_floats(bias_, {arguments.bias.array, arguments.bias_type}, origin, thread_index(),
                  work.batch * arguments.bias.batch_stride);
    }
  }

  KACHEL_DEVICE float scale(Coord where) const { return kScaled ? value_at(scales_, where) : 1.0F; }
  KACHEL_DEVICE float bias(Coord where) const { return kBiased ? value_at(bias_, where) : -0.0F; }

 private:
  static constexpr ProblemTraits kTraits = C.traits;
  static constexpr bool kScaled = A == Axis::row ? scales_rows(C) : kTraits.a_row_scales || kTraits.a_has_squares;
  static constexpr bool kBiased = kTraits.bias_along_m == (A == Axis::col) && C.c != Type::int32;
  static constexpr Distribution kLine = D.one_per(A);

  Tile<Type::fp32, kLine> scales_;
  Tile<Type::fp32, kLine> bias_;
};

/// Returns the sums with their scales and bias applied. The tile starts at `corner` of what the terms cover.
template <Config C, Type Sum, Distribution D, class Rows, class Cols>
KACHEL_DEVICE auto linear_values(const GemmArguments& arguments, const Tile<Sum, D>& sums, const Rows& rows,
                                 const Cols& cols, Coord corner = {}) {
  const float factor = Accumulator<C>::kFactor * (C.preshuffle ? 1.0F : arguments.alpha);
  Tile<Type::fp32, D> values;
  KACHEL_UNROLL
  for (int e = 0; e < Tile<Sum, D>::kElements; ++e) {
    const Coord where = corner + place<D.element>(e);
    // The two scales are multiplied first, as one may be huge and the other tiny.
    values.words[e] =
        sums.get(e) * factor * (rows.scale(where) * cols.scale(where)) + (rows.bias(where) + cols.bias(where));
  }
  return values;
}

/// Returns the activation of values_of(0), and for a gate its product with values_of(1).
template <Config C, class ValuesOf>
KACHEL_DEVICE auto activated(const ValuesOf& values_of) {
  constexpr Activation kActivation = C.traits.activation;
  auto values = values_of(0);
  KACHEL_UNROLL
  for (float& value : values.words) value = activate<kActivation>(value);
  if constexpr (is_gate(kActivation)) {
    const auto up = values_of(1);
    KACHEL_UNROLL
    for (int e = 0; e < decltype(values)::kElements; ++e) values.words[e] *= gated_factor<kActivation>(up.words[e]);
  }
  return values;
}

/// A Work may touch this region of C and of the epilogue's inputs. Each half of a gated weight has its own.
template <Config C>
struct OutputRegion {
  static constexpr ProblemTraits kTraits = C.traits;

  const GemmArguments& arguments;
  const Work& work;
  int half = 0;

  /// Returns the tile's origin in this region.
  KACHEL_DEVICE Coord corner() const { return {kTraits.gated ? work.n / 2 : work.n, work.m - work.first_row}; }

  template <class View>
  KACHEL_DEVICE View of(const View& whole) const {
    if constexpr (!kTraits.experts && !kTraits.gated) return whole;
    const Coord shape{kTraits.gated ? arguments.n / 2 : whole.shape().row,
                      kTraits.experts ? work.rows : whole.shape().col};
    return whole.slice({kTraits.gated ? half * shape.row : 0, kTraits.experts ? work.first_row : 0}, shape);
  }

  template <Type T>
  KACHEL_DEVICE StridedArray get(int input) const {
    return of(GlobalView<T>(work.array_of<T>(with_inputs(arguments).of_c[input]))).array;
  }
};

/// Writes zeros into the transposed C from a column on. All threads of the grid share that work.
template <int Threads, class Sink>
KACHEL_DEVICE void clear_columns(const Sink& sink, int first) {
  constexpr Distribution kRun = Distribution{}.repeat(Axis::row, Sink::kVector);
  const Coord shape = sink.shape();
  KACHEL_NO_UNROLL
  for (u32 col = static_cast<u32>(first) + block_index(); col < static_cast<u32>(shape.col); col += block_count()) {
    KACHEL_NO_UNROLL
    for (u32 row = thread_index() * Sink::kVector; row < static_cast<u32>(shape.row); row += Threads * Sink::kVector) {
      store_tile(make_window<kRun>(sink, {static_cast<int>(row), static_cast<int>(col)}, 0), Tile<Sink::kType, kRun>{});
    }
  }
}

}  // namespace kachel::detail
