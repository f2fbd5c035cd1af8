// Makes one warp's weights again from their log-sum-exps, and the gradient of its scores from that of the weights.
#pragma once

#include "kachel/ops/attention/backward/rows.hpp"
#include "kachel/ops/attention/dropout.hpp"
#include "kachel/tile/reduce.hpp"

namespace kachel::detail {

/// The keys of a step's tile start at `low`, and those from `top` on belong to an earlier step.
struct GradientStep {
  WarpRows rows;
  int low;
  int top;
};

/// A step is modify() where the scores need it, weigh(), and differentiate(). `statistic(which)` gives a tile with a
/// value for each query. `at_step(body)` calls body(GradientStep), so that a plain step need not read its job.
template <AttentionConfig C, Distribution D>
class ScoreGradients {
 public:
  using Scores = Tile<Type::fp32, D>;
  using Rows = Tile<Type::fp32, D.one_per_row()>;

  KACHEL_DEVICE ScoreGradients(const AttentionArguments& arguments, const GradientArrays& arrays)
      : a_(arguments), arrays_(arrays) {}

  KACHEL_DEVICE void modify(Scores& scores, const GradientStep& step, bool is_edge) {
    const ScoreModifiers<C, D> modifiers(step.rows, step.low);
    Rows scales;
    fill_tile(scales, a_.scale * scale_of_cache(step.rows, a_.k_scales));
    v_scale_ = scale_of_cache(step.rows, a_.v_scales);
    modifiers.scale_and_cap(scores, scales);
    if constexpr (kHasSlopes) {
      const float inverse = fast_reciprocal(a_.soft_cap);
      const auto slope = [=](float capped) KACHEL_INLINE_LAMBDA { return 1 - capped * inverse * (capped * inverse); };
      map_tile(slopes_of_cap_, slope, scores);
    }
    modifiers.add_terms(scores);
    if (is_edge) modifiers.mask(scores, step.top);
  }

  /// Turns the scores into weights.
  template <class Statistics>
  KACHEL_DEVICE void weigh(Scores& scores, const Statistics& statistic) {
    const float to_log2 = a_.scale * kLog2OfE;
    const auto weight = [=](float score, float shift) KACHEL_INLINE_LAMBDA {
      return fast_exp2(C.scales_first() ? (score - shift) * kLog2OfE : multiply_add(score, to_log2, -shift));
    };
    map_tile(scores, weight, scores, statistic(Statistic::shift));
    if constexpr (C.has_added_bias() && C.is_transposed())
      map_tile(scores, Times{}, scores, statistic(Statistic::factor));
    if constexpr (C.has_added_bias() && !C.is_transposed()) fold_rows(totals_, scores, Plus{});
  }

  /// Turns the gradient of the weights into that of the scaled products, and drops weights as the forward pass has.
  template <class Statistics, class AtStep>
  KACHEL_DEVICE void differentiate(Scores& weights, Scores& gradients, const Statistics& statistic,
                                   const AtStep& at_step) const {
    Scores kept = weights;
    if constexpr (C.has_dropout)
      at_step([&](const GradientStep& step) KACHEL_INLINE_LAMBDA { drop_out<C, D>(step.rows, step.low, kept); });
    if constexpr (C.needs_score_gradients()) {
      const float factor = (C.has_dropout ? a_.dropout.factor : 1) * (C.odd_scale ? v_scale_ : 1);
      const auto of_score = [=](float weight, float left, float gradient, float delta) KACHEL_INLINE_LAMBDA {
        return C.has_dropout ? left * (gradient * factor) - weight * delta : weight * (gradient * factor - delta);
      };
      map_tile(gradients, of_score, weights, kept, gradients, statistic(Statistic::delta));
    }
    if constexpr (C.has_bias_gradient)
      at_step([&](const GradientStep& step) KACHEL_INLINE_LAMBDA { store_bias_gradient(gradients, step); });
    if constexpr (kHasSlopes) map_tile(gradients, Times{}, gradients, slopes_of_cap_);
    weights = kept;
  }

  /// Ends a job, and returns what each row's sums must still be multiplied by. The pass for dq sees whole rows, so
  /// it finds the factor of their weights, and leaves it for the other passes.
  KACHEL_DEVICE Rows end_job([[maybe_unused]] const WarpRows& rows) {
    Rows factors;
    fill_tile(factors, 1);
    if constexpr (C.has_added_bias() && !C.is_transposed()) {
      const auto window = make_window<D.one_per_row()>(statistics_of_rows<C>(arrays_.statistics, rows.job),
                                                       {rows.first, 0}, lane_index());
      const auto sinks = rows.for_each<D>(
          [&](const TileRow& row) KACHEL_INLINE_LAMBDA { return rows.of_head(a_.sinks, row.head, -kInfinity); });
      join_rows<D>(totals_, Plus{});
      const auto inverse = [](float total, float lse, float sink) KACHEL_INLINE_LAMBDA {
        return absolute(lse) < kHugeLse || total == 0 ? 1 : 1 / (total + fast_exp2((sink - lse) * kLog2OfE));
      };
      map_tile(factors, inverse, totals_, loaded<D.one_per_row()>(window), sinks);
      store_tile(window.moved({0, static_cast<int>(Statistic::factor)}), factors);
      totals_ = {};
    }
    if constexpr (C.odd_scale && !C.is_transposed()) {
      const float k_scale = scale_of_cache(rows, a_.k_scales);
      map_tile(factors, [=](float factor) KACHEL_INLINE_LAMBDA { return factor * k_scale; }, factors);
    }
    return factors;
  }

 private:
  static constexpr bool kHasSlopes = C.has_soft_cap && C.needs_score_gradients();
  /// Below it a log-sum-exp is exact enough, and may also be that of more keys than the call has.
  static constexpr float kHugeLse = 0x1p12F;

  KACHEL_DEVICE float scale_of_cache(const WarpRows& rows, const StridedArray& scales) const {
    return C.odd_scale ? rows.of_head(scales, rows.job.head / a_.group, 1) : 1;
  }

  KACHEL_DEVICE void store_bias_gradient(const Scores& gradients, const GradientStep& step) const {
    const AttentionJob& job = step.rows.job;
    const HeadArray& dbias = arrays_.dbias;
    TileRow row = step.rows.own();
    row.exists &= job.query + row.query < arrays_.dbias_rows && has_scores<C>(step.rows, row);
    const GatheredRows<Type::fp32> view(row.in<Type::fp32>(dbias, job, -job.query_row * dbias.inner_stride),
                                        lesser(lesser(step.top, job.end), arrays_.dbias_cols));
    store_tile(make_window<D>(view, {0, step.low}, lane_index()), gradients);
  }

  const AttentionArguments& a_;
  const GradientArrays& arrays_;
  Tile<Type::fp32, kHasSlopes ? D : Distribution{}> slopes_of_cap_;
  Rows totals_;
  float v_scale_ = 1;
};

}  // namespace kachel::detail
