// Holds what the epilogue must know of each of a tile's tokens. The consumers work that out while they wait for their
// first stage.
#pragma once

#include "kachel/gemm/scheduler.hpp"
#include "kachel/pipeline/stages.hpp"
#include "kachel/tile/arithmetic.hpp"
#include "kachel/tile/reduce.hpp"

namespace kachel::detail {

template <Config C>
class TokenTable {
  static constexpr Layout kRow = Layout::strided(1, C.tile.m, C.tile.m, 1);

 public:
  /// These finish the RMS norm of A's rows.
  static KACHEL_DEVICE auto factors() { return stage_at<SharedView<Type::fp32, kRow>, kShared<C>.tokens>(0); }
  static KACHEL_DEVICE auto positions() { return stage_at<SharedView<Type::int32, kRow>, kShared<C>.tokens>(1); }
  /// A slot that a later token has too is -1 here.
  static KACHEL_DEVICE auto slots() { return stage_at<SharedView<Type::int32, kRow>, kShared<C>.tokens>(2); }

  /// All consumers call it, once the previous kernel has ended.
  static KACHEL_DEVICE void fill(const LayerParts& layer, const Work& work) {
    KACHEL_NO_UNROLL
    for (int first = warp_index() * kTokens; first < C.tile.m; first += kWarps * kTokens) {
      Places places;
      if constexpr (kHasPlaces) places.load(layer.qkv, work.m + first);
      if constexpr (C.traits.a_has_squares) fill_factors(layer.squares, work.m, first);
      if constexpr (kHasPlaces) places.store(layer.qkv, work.m, first);
    }
    if constexpr (kHasPlaces || C.traits.a_has_squares) sync_shared(kThreads<C>.consumers);
  }

 private:
  static constexpr bool kHasPlaces = C.traits.tail == Tail::qkv;
  static constexpr int kWarps = kThreads<C>.consumers / kLanes;
  /// A warp takes this many tokens at a time. Where they are few, each has many partial sums.
  static constexpr int kTokens = C.tile.m <= 8 ? (kWarps < 8 ? 2 : 1) : 4;
  static constexpr int kPartsInLane = C.tile.m <= 8 ? 8 : 2;
  static constexpr Distribution kAcrossWarp = Distribution{}.spread(Axis::col, kLanes);
  static constexpr Distribution kOfTokens = Distribution{}.repeat(Axis::col, kTokens);

  template <class View, class Values>
  static KACHEL_DEVICE void store_once(const View& row, int first, const Values& values) {
    if (lane_index() == 0) store_tile(make_window<kOfTokens>(row, {0, first}, 0), values);
  }

  /// The order of the sum does not depend on the tile.
  static KACHEL_DEVICE void fill_factors(const SquaresOfA& squares, int corner, int first) {
    constexpr Distribution kParts = kAcrossWarp.repeat(Axis::col, kPartsInLane).repeat(Axis::row, kTokens);
    const GlobalView<Type::fp32> parts(squares.parts);
    Tile<Type::fp32, kParts.one_per_row()> sums;
    const int count = below(corner + first, parts.shape().row) ? parts.shape().col : 0;
    KACHEL_NO_UNROLL
    for (int part = 0; part < count; part += kLanes * kPartsInLane) {
      fold_rows(sums, loaded<kParts>(make_window<kParts>(parts, {corner + first, part}, lane_index())), Plus{});
    }
    if (count > 0) join_rows<kParts>(sums, Plus{});
    Tile<Type::fp32, kOfTokens> values;
    KACHEL_UNROLL
    for (int i = 0; i < kTokens; ++i)
      values.set(i, arch::reciprocal_root(sums.get(i) * squares.inverse_count + squares.eps));
    store_once(factors(), first, values);
  }

  struct Places {
    using Integers = GlobalView<Type::int32>;

    KACHEL_DEVICE void load(const QkvArguments& qkv, int token) {
      load_tile(own_positions, make_window<kOfTokens>(Integers(qkv.positions), {0, token}, 0));
      load_tile(own_slots, make_window<kOfTokens>(Integers(qkv.slots), {0, token}, 0));
      later = load_element(Integers(qkv.slots), {0, token + lane_index()}).code(0);
    }

    KACHEL_DEVICE void store(const QkvArguments& qkv, int corner, int first) {
      const int token = corner + first;
      int overwritten = 0;
      KACHEL_NO_UNROLL
      for (int other = token + lane_index(); other < qkv.slots.cols; other += kLanes) {
        KACHEL_UNROLL
        for (int i = 0; i < kTokens; ++i) overwritten |= other > token + i && later == own_slots.code(i) ? 1 << i : 0;
        later = load_element(Integers(qkv.slots), {0, other + kLanes}).code(0);
      }
      KACHEL_UNROLL
      for (int i = 0; i < kTokens; ++i) {
        if (any_lane((overwritten >> i & 1) != 0) || token + i >= qkv.slots.cols) own_slots.set_code(i, ~0U);
      }
      store_once(positions(), first, own_positions);
      store_once(slots(), first, own_slots);
    }

    Tile<Type::int32, kOfTokens> own_positions;
    Tile<Type::int32, kOfTokens> own_slots;
    u32 later = 0;  ///< This is the slot of the token that this lane compares next.
  };
};

}  // namespace kachel::detail
