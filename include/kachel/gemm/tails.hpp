// A tail takes the place of the reducing epilogue's store, and does the small step that follows a product in a decoder.
// load() starts what a pass will need, and store() ends that pass. Whole warps call both. `line` is the pass's first
// token in the tile.
#pragma once

#include "kachel/gemm/output.hpp"
#include "kachel/tile/arithmetic.hpp"
#include "kachel/tile/heads.hpp"
#include "kachel/tile/prefetch.hpp"
#include "kachel/tile/rotary.hpp"

namespace kachel::detail {

inline constexpr int kTailRun = 4;

/// In a head, a thread has a run of the first half and the run that it turns with.
KACHEL_CONSTEXPR Distribution pass_of_tail(const Config& c) {
  const int halves = c.traits.tail == Tail::qkv ? 2 : 1;
  const int span = c.traits.tail_span;
  const Distribution line = Distribution{}
                                .repeat(Axis::row, kTailRun)
                                .spread(Axis::row, span / halves / kTailRun)
                                .repeat(Axis::row, halves)
                                .spread(Axis::row, c.tile.n / span);
  int lines = 1;
  while (2 * lines * line.threads() <= threads_of(c).consumers && c.tile.m % (2 * lines) == 0) lines *= 2;
  return line.spread(Axis::col, lines);
}

/// Returns the sum of squares of the span in which this thread's values lie.
template <Config C, Distribution D>
KACHEL_DEVICE float squares_in_span(const Tile<Type::fp32, D>& values) {
  constexpr int kElements = Tile<Type::fp32, D>::kElements;
  float sum = 0;
  KACHEL_UNROLL
  for (int e = 0; e < kElements; ++e) sum = multiply_add(values.get(e), values.get(e), sum);
  return reduce_lanes<C.traits.tail_span / kElements>(sum, Plus{});
}

/// A norm's weight is in no cache when its layer's turn comes, so the first block asks for it early.
KACHEL_DEVICE void prefetch_column(const FloatArray& column) {
  const bool is_aligned = bit_cast<u64>(column.array.data) % 16 == 0 && column.array.row_stride == 1;
  if (block_index() != 0 || thread_index() != 0 || !is_aligned) return;
  const int in_a_piece = column.type == Type::fp32 ? 4 : 8;
  prefetch_bytes(static_cast<const char*>(column.array.data), lesser(column.array.rows / in_a_piece, 1 << 16) * 16);
}

template <Config C>
class AddNormTail {
  static constexpr Distribution kPass = pass_of_tail(C);
  using View = GlobalView<C.c, Access{C.traits.c_in_fours ? 2 * kTailRun : 0, Axis::row}>;

 public:
  static KACHEL_DEVICE void prefetch(const LayerParts& layer) { prefetch_column(layer.add_norm.weight); }

  KACHEL_DEVICE void load(const GemmArguments& arguments, const Work& work, int line) {
    const AddNormArguments& own = of_layer(arguments).add_norm;
    load_tile(residual_, make_window<kPass>(View(own.residual), {work.n, work.m + line}));
    load_floats(weight_, own.weight, {work.n, 0});
  }

  KACHEL_DEVICE void store(const GemmArguments& arguments, const Work& work, int line,
                           Tile<Type::fp32, kPass> values) const {
    const AddNormArguments& own = of_layer(arguments).add_norm;
    const Coord origin{work.n, work.m + line};
    const auto window = make_window<kPass>(View(arguments.c.array), origin);
    Tile<C.c, kPass> sum;
    map_tile(sum, Plus{}, values, residual_);
    store_tile(window, sum);
    // The norm is that of the rounded sum. Columns past N may hold NaN.
    convert_tile(values, sum);
    mask_tile(values, [&](Coord where) KACHEL_INLINE_LAMBDA { return below(where.row, arguments.n); }, 0, origin);
    Tile<Type::fp32, Distribution{}> squares;
    squares.set(0, squares_in_span<C>(values));
    if (window.position.row % C.traits.tail_span == 0) {
      const int part = static_cast<int>(static_cast<u32>(window.position.row) / C.traits.tail_span);
      store_element(GlobalView<Type::fp32>(own.squares), {part, window.position.col}, squares);
    }
    map_tile(sum, Times{}, values, weight_);
    store_tile(make_window<kPass>(View(own.values), origin), sum);
  }

 private:
  Tile<C.c, kPass> residual_;
  Tile<Type::fp32, kPass.one_per_row()> weight_;
};

template <Config C>
class QkvTail {
  static constexpr Distribution kPass = pass_of_tail(C);
  static constexpr int kHead = C.traits.tail_span;
  static constexpr Distribution kRun = Distribution{}.repeat(Axis::row, kTailRun);
  using Run = Tile<Type::fp32, kRun>;

 public:
  static KACHEL_DEVICE void prefetch(const LayerParts& layer) {
    prefetch_column(layer.qkv.norms[0]);
    prefetch_column(layer.qkv.norms[1]);
  }

  KACHEL_DEVICE void load(const GemmArguments& arguments, const Work& work, int line) {
    const QkvArguments& qkv = of_layer(arguments).qkv;
    const Place own(qkv, work, line);
    position_ = static_cast<int>(load_element(TokenTable<C>::positions(), {0, own.token}).code(0));
    load_floats(cos_, qkv.cos, {own.first, position_}, 0);
    load_floats(sin_, qkv.sin, {own.first, position_}, 0);
    if (qkv.norms[0].array.rows == 0) return;
    KACHEL_UNROLL
    for (int half = 0; half < 2; ++half) {
      load_floats(weights_[half], own.kind == 0 ? qkv.norms[0] : qkv.norms[1], {half * kHead / 2 + own.first, 0}, 0);
    }
  }

  KACHEL_DEVICE void store(const GemmArguments& arguments, const Work& work, int line,
                           const Tile<Type::fp32, kPass>& values) const {
    const QkvArguments& qkv = of_layer(arguments).qkv;
    const Place own(qkv, work, line);
    Run halves[2];
    KACHEL_UNROLL
    for (int e = 0; e < 2 * kTailRun; ++e) halves[e / kTailRun].set(e % kTailRun, values.get(e));
    if (qkv.norms[0].array.rows > 0) {
      const float factor = arch::reciprocal_root(squares_in_span<C>(values) / kHead + qkv.eps);
      const auto normalised = [factor](float value, float weight)
                                  KACHEL_INLINE_LAMBDA { return value * factor * weight; };
      KACHEL_UNROLL
      for (int half = 0; half < 2; ++half) {
        if (own.kind < 2) map_tile(halves[half], normalised, halves[half], weights_[half]);
      }
    }
    if (own.kind < 2) turn(qkv, halves);
    write(qkv, work, own, halves);
  }

 private:
  /// Says where this thread's runs belong.
  struct Place {
    KACHEL_DEVICE Place(const QkvArguments& qkv, const Work& work, int line) {
      const Coord in_tile = place<kPass.thread>(thread_index());
      const int among_all = static_cast<int>(static_cast<u32>(work.n + in_tile.row) / kHead);
      token = line + in_tile.col;
      first = in_tile.row % kHead;
      kind = (among_all < qkv.heads ? 0 : 1) + (among_all < qkv.heads + qkv.kv_heads ? 0 : 1);
      head = among_all - (kind == 0 ? 0 : qkv.heads + (kind - 1) * qkv.kv_heads);
    }

    int token;  ///< It counts in the tile.
    int first;  ///< The first run starts at this value of the head.
    int kind;   ///< It is 0 for Q, 1 for K and 2 for V.
    int head;
  };

  /// A position that the tables lack gives NaN, as in rope.
  KACHEL_DEVICE void turn(const QkvArguments& qkv, Run (&halves)[2]) const {
    Run cos = cos_;
    if (!below(position_, qkv.cos.array.cols)) fill_tile(cos, bit_cast<float>(kFloatNan));
    rotate_halves(halves[0], halves[1], cos, sin_);
  }

  static KACHEL_DEVICE void write(const QkvArguments& qkv, const Work& work, const Place& own, const Run (&halves)[2]) {
    const auto slot = static_cast<int>(load_element(TokenTable<C>::slots(), {0, own.token}).code(0));
    const Coord row = own.kind == 0 ? Coord{work.m + own.token, 0} : split_by(qkv.page_size, slot);
    if (!below(row.row, own.kind == 0 ? qkv.slots.cols : qkv.pages)) return;
    const HeadArray& array = own.kind == 0 ? qkv.arrays[0] : own.kind == 1 ? qkv.arrays[1] : qkv.arrays[2];
    const auto heads = heads_of<C.c, C.traits.c_in_fours ? kTailRun : 1>(
        array, row, {own.kind == 0 ? qkv.heads : qkv.kv_heads, kHead});
    KACHEL_UNROLL
    for (int half = 0; half < 2; ++half)
      store_run(heads, {own.head, half * kHead / 2 + own.first}, transposed(halves[half]));
  }

  int position_ = 0;
  Run cos_;
  Run sin_;
  Run weights_[2];
};

template <Config C>
using TailOf = Conditional<C.traits.tail == Tail::qkv, QkvTail<C>, AddNormTail<C>>;

}  // namespace kachel::detail
