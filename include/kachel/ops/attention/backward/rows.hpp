// Where a job of the backward pass finds its rows and their statistics.
#pragma once

#include "kachel/ops/attention/backward/arguments.hpp"
#include "kachel/ops/attention/scores.hpp"

namespace kachel::detail {

/// A job of the transposed problem has one head of k, and goes through the heads of q that its chunk has. These two
/// give it with the heads that its rows have, and that the steps of one of those rounds have.
template <AttentionConfig C>
KACHEL_DEVICE AttentionJob with_head_of_rows(AttentionJob job) {
  if constexpr (C.is_transposed()) job.head = job.kv_head;
  return job;
}

template <AttentionConfig C>
KACHEL_DEVICE AttentionJob in_round(AttentionJob job, [[maybe_unused]] int round) {
  if constexpr (C.is_transposed()) job.kv_head = job.head += round;
  return job;
}

template <AttentionConfig C>
KACHEL_DEVICE int rounds_of(const AttentionJob& job) {
  return C.is_transposed() ? job.heads : 1;
}

/// Says whether a row has any score. All others may hold NaN, and their gradients are 0.
template <AttentionConfig C>
KACHEL_DEVICE bool has_scores(const WarpRows& rows, const TileRow& row) {
  const AttentionJob& job = rows.job;
  const bool is_within = !C.is_transposed() || job.query + row.query < length_of(rows.a, job, kLongestSequence);
  return is_within && greater(job.lower + row.query, job.first) < lesser(job.upper + row.query, job.end);
}

template <AttentionConfig C>
inline constexpr int kStatistics = C.has_added_bias() ? 3 : 2;

KACHEL_DEVICE char* statistics_of(const HeadArray& array, const AttentionJob& job, int row) {
  const i64 first = job.sequence * array.outer_stride + job.head * array.head_stride + row;
  return static_cast<char*>(array.data) + bytes_for<Type::fp32>(first);
}

/// It has a row for each of the job's queries.
template <AttentionConfig C>
KACHEL_DEVICE auto statistics_of_rows(const HeadArray& array, const AttentionJob& job) {
  return GlobalView<Type::fp32>(
      {statistics_of(array, job, job.query_row + job.query), job.queries, kStatistics<C>, 1, array.col_stride});
}

/// In the transposed problem it has a column for each query from `used_first` on.
template <AttentionConfig C>
KACHEL_DEVICE auto statistics_of_steps(const HeadArray& array, const AttentionJob& job) {
  return GlobalView<Type::fp32>({statistics_of(array, job, job.key_row + job.used_first), kStatistics<C>,
                                 job.used_end - job.used_first, array.col_stride, 1});
}

/// A warp holds these of its rows throughout a job of the pass for dq.
template <AttentionConfig C, Distribution D>
struct HeldStatistics {
  static constexpr Distribution kPerRow = D.one_per_row();

  KACHEL_DEVICE void load(const HeadArray& array, const WarpRows& rows) {
    const auto window = make_window<kPerRow>(statistics_of_rows<C>(array, rows.job), {rows.first, 0}, lane_index());
    load_tile(shift, window);
    load_tile(delta, window.moved({0, static_cast<int>(Statistic::delta)}));
  }

  KACHEL_DEVICE const auto& operator()(Statistic which) const { return which == Statistic::shift ? shift : delta; }

  Tile<Type::fp32, kPerRow> shift;
  Tile<Type::fp32, kPerRow> delta;
};

/// These are read anew in each step of the transposed problem, from a view with a row for each statistic.
template <Distribution D, class View>
struct StepStatistics {
  static constexpr Distribution kPerCol = D.one_per(Axis::col);

  KACHEL_DEVICE auto operator()(Statistic which) const {
    return loaded<kPerCol>(make_window<kPerCol>(view, {static_cast<int>(which), first}, lane_index()));
  }

  View view;
  int first;
};

}  // namespace kachel::detail
