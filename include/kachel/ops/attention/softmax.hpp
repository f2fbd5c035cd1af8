// The online softmax of every attention kernel.
#pragma once

#include "kachel/ops/attention/warp_product.hpp"
#include "kachel/tile/arithmetic.hpp"
#include "kachel/tile/reduce.hpp"

namespace kachel::detail {

/// Turns one warp's scores, in distribution D, into weights of type T against a reference for each row. The reference
/// starts as the first step's maximum. It need not follow the maximum after that, as long as no weight overflows. So a
/// usual step looks for no maximum, and rescales nothing: it checks its sums, and starts again if one is too large.
///
/// A step is begin(), weigh() for all of its keys, and end(). Each row decides by its own scores, so its bits do not
/// depend on its neighbours. The whole warp makes each call. The reference weighs 2 to the power Boost.
template <Type T, Distribution D, int Boost = 0>
class OnlineSoftmax {
 public:
  using Rows = Tile<Type::fp32, D.one_per_row()>;
  using Scores = Tile<Type::fp32, D>;
  using Weights = Tile<T, D>;
  static constexpr int kKeys = D.shape().col;
  static constexpr float kReferenceWeight = 1 << Boost;

  /// `to_log2` is positive, and brings a score to units of log 2.
  KACHEL_DEVICE explicit OnlineSoftmax(float to_log2) : to_log2_(to_log2) { fill_tile(reference_, -kInfinity); }

  KACHEL_DEVICE void begin(Scores& scores) {
    has_moved_ = false;
    sums_ = {};
    if (is_settled_) return;
    Rows moves;
    map_tile(
        moves, [&](float reference) KACHEL_INLINE_LAMBDA { return is_moderate(reference) ? 0.0F : 1.0F; }, reference_);
    move_references(scores, moves);
  }

  /// The two bounds are multiples of 16.
  template <int First = 0, int End = kKeys>
  KACHEL_DEVICE void weigh(Weights& weights, const Scores& scores) {
    constexpr Distribution kPiece = kWarpSums<16>;
    const auto shifts = reinterpreted<kPiece.one_per_row(), Type::fp32>(shifts_);
    auto sums = reinterpreted<kPiece.one_per_row(), Type::fp32>(sums_);
    KACHEL_UNROLL
    for (int key = First; key < End; key += 16) {
      auto piece = part_of<kPiece>(scores, {0, key});
      map_tile(
          piece,
          [&](float score, float shift)
              KACHEL_INLINE_LAMBDA { return fast_exp2(multiply_add(score, to_log2_, -shift)); },
          piece, shifts);
      fold_rows(sums, piece, Plus{});
      Tile<T, kPiece> rounded;
      convert_tile(rounded, piece);
      set_part(weights, {0, key}, rounded);
    }
    sums_ = reinterpreted<D.one_per_row(), Type::fp32>(sums);
  }

  KACHEL_DEVICE void end(Weights& weights, Scores& scores) {
    Rows moves;
    map_tile(moves, [](float sum) KACHEL_INLINE_LAMBDA { return sum > kLargestSum ? 1.0F : 0.0F; }, sums_);
    if (in_any_row(moves)) {
      join_rows<D>(moves, Maximum{});
      move_references(scores, moves);
      sums_ = {};
      weigh(weights, scores);
    }
    map_tile(total_, Plus{}, total_, sums_);
  }

  /// Brings the results of the earlier steps to the last step's references.
  template <Distribution Of>
  KACHEL_DEVICE void rescale(Tile<Type::fp32, Of>& results) const {
    if (has_moved_) map_tile(results, Times{}, results, factors_);
  }

  KACHEL_DEVICE const Rows& reference() const { return reference_; }

  /// Returns each row's sum of weights, as if the reference weighed 1.
  KACHEL_DEVICE Rows total() const {
    Rows total;
    map_tile(total, [](float sum) KACHEL_INLINE_LAMBDA { return sum / kReferenceWeight; }, total_);
    join_rows<D>(total, Plus{});
    return total;
  }

 private:
  /// No weight exceeds it. bf16 has the range of fp32, and leaves most of that to the values.
  static constexpr float kLargestSum = T == Type::fp16 ? 0x1p15F : 0x1p20F;

  /// Only then is the rounding error of a shift too small to matter. Any other reference is subtracted from the scores
  /// first, which is exact where it counts.
  KACHEL_DEVICE bool is_moderate(float reference) const { return absolute(reference * to_log2_) < 1024; }

  static KACHEL_DEVICE bool in_any_row(const Rows& values) {
    bool any = false;
    KACHEL_UNROLL
    for (int row = 0; row < Rows::kElements; ++row) any |= values.get(row) != 0;
    return any_lane(any);
  }

  /// Raises the references of the rows for which `moves` is not 0 to their largest scores.
  KACHEL_DEVICE void move_references(Scores& scores, const Rows& moves) {
    Rows most = reference_;
    reduce_rows(most, scores, Maximum{});
    Rows subtracted;
    Rows unsettled;
    KACHEL_UNROLL
    for (int row = 0; row < Rows::kElements; ++row) {
      const float old = reference_.get(row);
      const float reference = moves.get(row) != 0 ? most.get(row) : old;
      const float factor = reference == old ? 1 : fast_exp2((old - reference) * to_log2_);
      reference_.set(row, reference);
      total_.set(row, total_.get(row) * factor);
      factors_.set(row, has_moved_ ? factors_.get(row) * factor : factor);
      shifts_.set(row, (is_moderate(reference) ? reference * to_log2_ : 0) - Boost);
      unsettled.set(row, is_moderate(reference) ? 0 : 1);
      subtracted.set(row, moves.get(row) == 0 || is_moderate(reference) || reference == -kInfinity ? 0 : reference);
    }
    has_moved_ = true;
    is_settled_ = !in_any_row(unsettled);
    if (!is_settled_)
      map_tile(scores, [](float score, float by) KACHEL_INLINE_LAMBDA { return score - by; }, scores, subtracted);
  }

  float to_log2_;
  Rows reference_;
  Rows shifts_;  ///< These are the references in units of log 2, or 0 where they have been subtracted already.
  Rows total_;   ///< This and the next are the lane's own shares, over the earlier steps and over this one.
  Rows sums_;
  Rows factors_;
  bool is_settled_ = false;  ///< All the warp's rows have moderate references.
  bool has_moved_ = false;
};

}  // namespace kachel::detail
