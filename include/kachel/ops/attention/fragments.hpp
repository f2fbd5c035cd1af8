// The two products of one warp in the warp loop, with the loads of their fragments.
#pragma once

#include "kachel/ops/attention/scores.hpp"
#include "kachel/ops/attention/stages.hpp"
#include "kachel/tile/hints.hpp"
#include "kachel/tile/reduce.hpp"

namespace kachel::detail {

/// Both products go through the head in pieces of 32 values, which bounds the registers of the fragments.
///
/// Stages of fp8 are read as they lie and widened to fp16, which takes one instruction for a pair. A lane then gets
/// other values of the head than the instruction expects. The queries are loaded in the same order as the keys, and
/// the sums come out in the order of the values.
///
/// The backward pass takes both products with each of the two stages, and so names the sizes itself.
template <AttentionConfig C, int HeadSize = C.head_size, int ValueSize = C.value_size>
class WarpFragments {
  using Stages = AttentionStages<C>;
  static constexpr bool kWidens = Stages::kType == Type::fp8;
  static constexpr int kPiece = 32;
  /// gfx1201 lacks the registers for that, and reads them from its L0 in each step.
  static constexpr bool kHoldsQueries = C.is_backward() ? C.query_in_registers : kArch != Arch::gfx1201;

 public:
  // NVRTC 12.4 takes a const member of a template argument for another type than an enumerator.
  static constexpr Type kType = kWidens ? Type::fp16 : Type{C.type};
  static constexpr int kKeys = C.keys / C.key_warps;
  static constexpr Distribution kScores = kWarpSums<kKeys>;
  using Source = GatheredRows<C.type, Access{.vector_bytes = C.aligned ? 16 : 0}>;
  using Scores = Tile<Type::fp32, kScores>;
  using Sums = Tile<Type::fp32, kWarpSums<ValueSize>>;

  /// Each lane supplies the address of one query. The warp takes each stage's keys from `first_key` on.
  KACHEL_DEVICE WarpFragments(const Source& queries, int first_key) : source_(queries), first_key_(first_key) {}

  KACHEL_DEVICE int first_key() const { return first_key_; }

  /// Queries that must be converted are loaded before the keys, behind which they would queue. Others only delay those.
  KACHEL_DEVICE void start_loading_queries() {
    if constexpr (kType != C.type) load_queries();
  }

  /// Makes operands of the loaded queries. It may change each row's scale by a power of two.
  KACHEL_DEVICE void prepare_queries([[maybe_unused]] Tile<Type::fp32, kScores.one_per_row()>& scales) {
    if constexpr (kType == C.type) {
      if constexpr (kHoldsQueries) {
        load_queries();
        queries_ = reinterpreted<kQueries, kType>(loaded_);
      }
    } else {
      queries_ = reinterpreted<kQueries, kType>(in_range_of_fp16(loaded_, scales));
    }
  }

  template <class Stage>
  KACHEL_DEVICE Scores scores(const Stage& keys) const {
    Scores scores;
    if constexpr (kHoldsQueries) {
      KACHEL_UNROLL
      for (int col = 0; col < HeadSize; col += kPiece) {
        ScoreProduct::add(scores, part_of<ScoreProduct::kLeft>(queries_, {0, col}), key_fragments(keys, col));
        keep_apart();
      }
    } else {
      auto queries = make_window<ScoreProduct::kLeft>(source_, {}, lane_index());
      KACHEL_NO_UNROLL
      for (int col = 0; col < HeadSize; col += kPiece) {
        ScoreProduct::add(scores, loaded<ScoreProduct::kLeft>(queries), key_fragments(keys, col));
        queries.move({0, kPiece});
      }
    }
    return scores;
  }

  template <class Stage>
  KACHEL_DEVICE void add_values(Sums& sums, const Tile<kType, kScores>& weights, const Stage& values) const {
    KACHEL_UNROLL
    for (int col = 0; col < ValueSize; col += kPiece) {
      auto piece = part_of<ValueProduct::kSums>(sums, {0, col});
      ValueProduct::add(piece, reinterpreted<ValueProduct::kLeft, kType>(weights), value_fragments(values, col));
      set_part(sums, {0, col}, piece);
      keep_apart();
    }
  }

  /// Returns the sums under the distribution that says which value each one is.
  static KACHEL_DEVICE auto results(const Sums& sums) {
    constexpr Distribution kWidened{
        Digits{}.then(2, {0, 2}).then(2, {8, 0}).then(2, {0, 1}).then(ValueSize / 16, {0, 16}), kFourInLane};
    if constexpr (kWidens) {
      return rearranged<kRunsOfFour<ValueSize>>(reinterpreted<kWidened, Type::fp32>(sums));
    } else {
      return sums;
    }
  }

 private:
  using ScoreProduct = WarpProduct<kType, kKeys, kPiece>;
  using ValueProduct = WarpProduct<kType, kPiece, kKeys>;
  static constexpr Distribution kQueries = WarpProduct<kType, kKeys, HeadSize>::kLeft;

  static constexpr Digits kFourInLane = Digits{}.then(4, {0, 4}).then(8, {1, 0});
  template <int Cols>
  static constexpr Distribution kRunsOfFour{Digits{}.then(4, {0, 1}).then(2, {8, 0}).then(Cols / 16, {0, 16}),
                                            kFourInLane};
  static constexpr Distribution kLoaded =
      kWidens ? Distribution{Digits{}.then(2, {0, 1}).then(2, {8, 0}).then(2, {0, 2}).then(HeadSize / 16, {0, 16}),
                             kFourInLane}
              : kQueries;

  KACHEL_DEVICE void load_queries() { load_tile(loaded_, make_window<kLoaded>(source_, {}, lane_index())); }

  /// Scales each row so that its largest value is just under 2^15. All of bf16's bits then fit, down to 2^-31 of that.
  static KACHEL_DEVICE auto in_range_of_fp16(const Tile<C.type, kLoaded>& queries,
                                             Tile<Type::fp32, kScores.one_per_row()>& scales) {
    Tile<Type::fp32, kLoaded> values;
    map_tile(values, [](float value) KACHEL_INLINE_LAMBDA { return absolute(value); }, queries);
    Tile<Type::fp32, kLoaded.one_per_row()> factors;
    reduce_rows(factors, values, Maximum{});
    KACHEL_UNROLL
    for (int row = 0; row < decltype(factors)::kElements; ++row) {
      const int exponent = greater(static_cast<int>(factors.code(row) >> 23) - 127, -64) - 14;
      factors.set(row, power_of_two(-exponent));
      scales.set(row, scales.get(row) * power_of_two(exponent));
    }
    Tile<Type::fp16, kLoaded> scaled;
    map_tile(scaled, Times{}, queries, factors);
    return scaled;
  }

  /// A stage's panels lie a constant apart, so the pieces of all of them share their address arithmetic.
  template <Distribution D, class Stage>
  KACHEL_DEVICE auto window(const Stage& stage, int col) const {
    constexpr int kPanel = 1024 / bits_of(Stage::kType);
    return make_window<D>(stage.from({0, col / kPanel * kPanel}), {first_key_, col % kPanel}, lane_index());
  }

  template <class Stage>
  KACHEL_DEVICE auto key_fragments(const Stage& keys, int col) const {
    if constexpr (kWidens) {
      constexpr Distribution kCodes = TiledMma{mma_sync(Type::fp8), {1, kKeys / 8, 1}}.b();
      Tile<kType, kCodes> widened;
      load_and_convert_tile(widened, window<kCodes>(keys, col));
      return reinterpreted<ScoreProduct::kRight, kType>(widened);
    } else {
      return loaded<ScoreProduct::kRight>(window<ScoreProduct::kRight>(keys, col));
    }
  }

  template <class Stage>
  KACHEL_DEVICE auto value_fragments(const Stage& values, int col) const {
    if constexpr (kWidens) {
      return widened_values(values, col);
    } else {
      // The values' keys come in the order in which the accumulator has left the weights. On MFMA that is not its
      // operand's order.
      constexpr Distribution kOrder = is_amd(kArch) ? kScores.repeat(Axis::row, kPiece / 16) : ValueProduct::kRight;
      Tile<kType, kOrder> fragments;
      load_tile_transpose(fragments, window<kOrder.transposed()>(values, col));
      return reinterpreted<ValueProduct::kRight, kType>(fragments);
    }
  }

  /// ldmatrix transposes only 16-bit elements, so it moves pairs of codes, and a register gets two keys of two values.
  KACHEL_DEVICE auto widened_values(const typename Stages::Values& values, int col) const {
    using Pairs = SharedView<kType, stage_layout(C, kType, {C.keys, Stages::kResources.value_width / 2})>;
    constexpr Distribution kPairs = WarpProduct<kType, kPiece / 2, kKeys>::kRight;
    constexpr Digits kLanesOfCodes = Digits{}.then(4, {0, 2}).then(8, {2, 0});
    constexpr Distribution kCodes{Digits{}.then(2, {1, 0}).then(2, {0, 1}).then(kKeys / 8, {0, 8}).then(2, {16, 0}),
                                  kLanesOfCodes};
    constexpr Distribution kOperand{Digits{}.then(2, {0, 1}).then(kKeys / 8, {0, 8}).then(2, {1, 0}).then(2, {16, 0}),
                                    kLanesOfCodes};
    Tile<kType, kPairs> pairs;
    load_tile_transpose(pairs, window<kPairs.transposed()>(Pairs(values.start), col / 2));
    Tile<kType, kCodes> widened;
    convert_tile(widened, reinterpreted<kCodes, Type::fp8>(pairs));
    return reinterpreted<ValueProduct::kRight, kType>(rearranged<kOperand>(widened));
  }

  Source source_;
  int first_key_;
  Tile<C.type, kHoldsQueries ? kLoaded : Distribution{}> loaded_;
  Tile<kType, kHoldsQueries ? kQueries : Distribution{}> queries_;
};

}  // namespace kachel::detail
