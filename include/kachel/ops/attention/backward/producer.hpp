// The producers of the specialised kernel for attention's gradients, and the rings that they fill.
#pragma once

#include "kachel/ops/attention/backward/rows.hpp"
#include "kachel/ops/attention/producer.hpp"

namespace kachel::detail {

template <AttentionConfig C>
struct GradientRings : AttentionRings<C> {
  using Base = AttentionRings<C>;
  static constexpr int kPlanes = round_up(kStatistics<C>, 2);
  using Statistics = SharedView<Type::fp32, Layout::strided(kPlanes, C.keys, C.keys)>;
  static constexpr int kSecondBarriers = Base::kKeyBarriers + 2 * C.stages;

  TileRing<typename Base::Stages::Seconds, Base::kResources.seconds> seconds{
      Base::template barriers<kSecondBarriers>()};
  TileRing<Statistics, Base::kResources.statistics> statistics{
      Base::template barriers<kSecondBarriers + C.query_stages>()};

  KACHEL_DEVICE void initialise() const {
    seconds.set_up(1, Base::kConsumerWarps, thread_index() - 4 * kLanes);
    statistics.set_up(kLanes, Base::kConsumerWarps, thread_index() - 5 * kLanes);
    Base::initialise();
  }
};

/// Calls begin(job) and then step(job in its round, top, whether it is the job's first) as the consumers will need
/// them.
template <AttentionConfig C, class Begin, class Step>
KACHEL_DEVICE void for_each_gradient_step(JobRing<C>& jobs, const Begin& begin, const Step& step) {
  for (;;) {
    const AttentionJob job = jobs.take();
    if (job.steps == 0) return;
    begin(job);
    KACHEL_NO_UNROLL
    for (int round = 0; round < rounds_of<C>(job); ++round) {
      KACHEL_NO_UNROLL
      for (int index = 0; index < job.steps; ++index)
        step(in_round<C>(job, round), job.top - index * C.keys, round + index == 0);
    }
  }
}

template <AttentionConfig C>
KACHEL_DEVICE void load_operands(const MappedGradientArguments& arguments, GradientRings<C>& rings) {
  // A single stage of rows is in use until the last job's last products, so the loads that need not wait go first.
  constexpr bool kRowsFirst = C.query_stages > 1;
  const TmaLoads<C> loads(arguments.mapped);
  if (C.needs_score_gradients() && elect_lane()) prefetch_tensor_map(arguments.second);
  follow_previous_kernel();
  AttentionJob own;
  const auto load_rows = [&]() KACHEL_INLINE_LAMBDA {
    loads.queries(rings.queries, own);
    if constexpr (C.needs_score_gradients()) loads.rows(rings.seconds, own, arguments.second, arguments.arrays.second);
  };
  const auto begin = [&](const AttentionJob& job) KACHEL_INLINE_LAMBDA {
    own = with_head_of_rows<C>(job);
    if constexpr (kRowsFirst) load_rows();
  };
  for_each_gradient_step(rings.jobs, begin, [&](const AttentionJob& job, int top, bool is_first) KACHEL_INLINE_LAMBDA {
    loads.values(rings.values, loads.keys(rings.keys, job, top));
    if (!kRowsFirst && is_first) load_rows();
  });
}

/// A sequence may start anywhere, and TMA only at multiples of 16 bytes. So a warp copies these by cp.async.
template <AttentionConfig C>
KACHEL_DEVICE void load_statistics(const HeadArray& statistics, GradientRings<C>& rings) {
  constexpr Distribution kCopy = Distribution{}
                                     .spread(Axis::col, 16)
                                     .spread(Axis::row, 2)
                                     .repeat(Axis::col, C.keys / 16)
                                     .repeat(Axis::row, GradientRings<C>::kPlanes / 2);
  wait_for_previous_kernel();
  const auto step = [&](const AttentionJob& job, int top, bool /*is_first*/) KACHEL_INLINE_LAMBDA {
    const Coord origin{0, lowest_key<C>(job, top) - job.used_first};
    rings.statistics.load(make_window<kCopy>(statistics_of_steps<C>(statistics, job), origin, lane_index()),
                          lane_index());
  };
  for_each_gradient_step(rings.jobs, [](const AttentionJob&) KACHEL_INLINE_LAMBDA {}, step);
  commit_async_loads();
  wait_async_loads<0>();
}

template <AttentionConfig C>
KACHEL_DEVICE void produce_gradients(const MappedGradientArguments& arguments, GradientRings<C>& rings, int warp) {
  if (warp == 0) {
    load_operands(arguments, rings);
  } else if (warp == 1) {
    if constexpr (C.is_transposed()) load_statistics(arguments.arrays.statistics, rings);
  } else if (warp == 3) {
    schedule_all_jobs(arguments.mapped.call, rings.jobs);
  }
}

}  // namespace kachel::detail
