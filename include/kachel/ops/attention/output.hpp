// Ends a job: normalises one warp's rows, lets the sinks in, and writes the results and their log-sum-exps.
#pragma once

#include "kachel/ops/attention/dropout.hpp"
#include "kachel/ops/attention/softmax.hpp"

namespace kachel::detail {

/// A row's result is its sums times `scale` over `total`, and its weights are relative to a score of `top`. One
/// log-sum-exp would not do for merging: beside a finite mask's huge value it has no bits left for the total.
template <Distribution PerRow>
struct RowEnding {
  using Rows = Tile<Type::fp32, PerRow>;

  Rows scale;
  Rows top;
  Rows total;

  KACHEL_DEVICE Rows factors() const {
    Rows factors;
    map_tile(
        factors, [](float by, float sum) KACHEL_INLINE_LAMBDA { return sum == 0 ? 0 : by * fast_reciprocal(sum); },
        scale, total);
    return factors;
  }

  KACHEL_DEVICE Rows lses() const {
    Rows lses;
    map_tile(
        lses, [](float score, float sum) KACHEL_INLINE_LAMBDA { return score + fast_log2(sum) * kLogOf2; }, top, total);
    return lses;
  }
};

/// Returns the weight of a score beside one that is no lower.
KACHEL_DEVICE float weight_below(float score, float top) {
  return score == top ? 1 : fast_exp2((score - top) * kLog2OfE);
}

template <AttentionConfig C>
KACHEL_DEVICE float value_scale(const WarpRows& rows) {
  const float of_cache = C.cache_type == C.type ? 1 : rows.of_head(rows.a.v_scales, rows.job.kv_head, 1);
  return C.has_dropout ? of_cache * rows.a.dropout.factor : of_cache;
}

/// D is the distribution of the scores. Of the warps that share a row's keys, one has `with_sinks`.
template <AttentionConfig C, Distribution D, class Softmax>
KACHEL_DEVICE auto row_ending(const Softmax& softmax, const WarpRows& rows, float v_scale, bool with_sinks) {
  const AttentionArguments& a = rows.a;
  const float scale = remaining_scale<C>(a);
  RowEnding<D.one_per_row()> ending{{}, softmax.reference(), softmax.total()};
  fill_tile(ending.scale, v_scale / Softmax::kReferenceWeight);
  map_tile(ending.top, [=](float reference) KACHEL_INLINE_LAMBDA { return reference * scale; }, ending.top);
  if (!with_sinks || a.sinks.cols == 0) return ending;
  const auto sinks =
      rows.for_each<D>([&](const TileRow& row) KACHEL_INLINE_LAMBDA { return rows.of_head(a.sinks, row.head, 0); });
  KACHEL_UNROLL
  for (int row = 0; row < decltype(sinks)::kElements; ++row) {
    const float top = Maximum{}(ending.top.get(row), sinks.get(row));
    const float kept = weight_below(ending.top.get(row), top);
    const float sink = sinks.get(row) == -kInfinity ? 0 : weight_below(sinks.get(row), top);
    ending.scale.set(row, ending.scale.get(row) * kept);
    ending.total.set(row, ending.total.get(row) * kept + sink);
    ending.top.set(row, top);
  }
  return ending;
}

/// Stores a warp's accumulator through `staging`, of which the warp owns the first 16 rows.
template <class View, Distribution D, class Staging>
KACHEL_DEVICE void store_in_lines(const View& view, const Tile<Type::fp32, D>& values, const Staging& staging) {
  constexpr int kRuns = D.shape().col / 8;
  constexpr int kAcross = common_divisor(kRuns, 8);
  constexpr Distribution kLines = Distribution{}
                                      .repeat(Axis::col, 8)
                                      .spread(Axis::col, kAcross)
                                      .spread(Axis::row, kLanes / kAcross)
                                      .repeat(Axis::col, kRuns / kAcross)
                                      .repeat(Axis::row, kWarpRows * kAcross / kLanes);
  convert_and_store_tile(make_window<D>(staging, {}, lane_index()), values);
  sync_warp();
  const auto lines = loaded<kLines>(make_window<kLines>(staging, {}, lane_index()));
  store_tile(make_window<kLines>(view, {}, lane_index()), lines);
}

/// Writes rows to the call's results, or to the job's partial ones. The whole warp makes each call, and each lane
/// supplies one row.
template <AttentionConfig C>
class ResultRows {
 public:
  KACHEL_DEVICE ResultRows(const AttentionArguments& a, const AttentionJob& job, const TileRow& own)
      : a_(a), job_(job), own_(own), part_(a.cluster.quotient(job.split)) {}

  KACHEL_DEVICE bool are_partial() const { return a_.lse_step != 0; }

  template <Distribution D>
  KACHEL_DEVICE void store_lses(const Tile<Type::fp32, D>& lses) const {
    if (a_.lse.data == nullptr) return;
    const GatheredRows<Type::fp32> view(own_.in<Type::fp32>(a_.lse, job_, part_ * a_.lse_step), 1);
    store_tile(make_window<D>(view, {}, lane_index()), lses);
  }

  template <Distribution D>
  KACHEL_DEVICE void store(const Tile<Type::fp32, D>& values) const {
    if (are_partial()) {
      store_tile(make_window<D>(view<Type::fp32>(), {}, lane_index()), values);
    } else {
      convert_and_store_tile(make_window<D>(view<C.type>(), {}, lane_index()), values);
    }
  }

  /// Stores a warp's accumulator through `staging`, which the warp owns.
  template <Distribution D, class Staging>
  KACHEL_DEVICE void store(const Tile<Type::fp32, D>& values, const Staging& staging) const {
    if (are_partial()) return store_tile(make_window<D>(view<Type::fp32>(), {}, lane_index()), values);
    store_in_lines(view<C.type>(), values, staging);
  }

 private:
  template <Type T>
  KACHEL_DEVICE auto view() const {
    constexpr Access kAccess{.vector_bytes = C.aligned ? 16 : 0};
    return GatheredRows<T, kAccess>(own_.in<T>(a_.out, job_, part_ * a_.out_step), a_.value_size, a_.out.col_stride);
  }

  const AttentionArguments& a_;
  const AttentionJob& job_;
  TileRow own_;
  int part_;
};

}  // namespace kachel::detail
