// Attention's gradients in the warp loop, in which every warp loads and multiplies. It runs on all targets.
#pragma once

#include "kachel/ops/attention/backward/output.hpp"
#include "kachel/ops/attention/backward/score_gradients.hpp"
#include "kachel/ops/attention/fragments.hpp"
#include "kachel/ops/attention/key_value_feed.hpp"

namespace kachel::detail {

/// One warp's share of a job.
template <AttentionConfig C>
class WarpGradients {
 public:
  KACHEL_DEVICE WarpGradients(const GradientArguments& arguments, const AttentionJob& job, int warp)
      : a_(arguments.call),
        arrays_(arguments.arrays),
        rows_{a_, job, warp * kWarpRows},
        warp_(warp),
        first_(source(a_.q, a_.head_size), 0),
        second_(source(arrays_.second, a_.value_size), 0),
        gradients_(a_, arrays_) {}

  KACHEL_DEVICE void run() {
    // As members, these would make the object too large for clang to keep in registers.
    typename First::Sums of_first;
    typename Second::Sums dv;
    typename Gradients::Rows unused;
    first_.prepare_queries(unused);
    if constexpr (C.needs_score_gradients()) second_.prepare_queries(unused);
    if constexpr (!C.is_transposed()) held_.load(arrays_.statistics, rows_);
    KACHEL_NO_UNROLL
    for (int round = 0; round < rounds_of<C>(rows_.job); ++round) {
      if (round > 0) sync_shared(KeyValueFeed<C>::kLoop.threads);
      add_steps(of_first, dv, in_round<C>(rows_.job, round));
    }
    const GradientRows<C> results(rows_, arrays_);
    if constexpr (C.needs_score_gradients()) results.store_of_first(of_first, gradients_.end_job(rows_));
    if constexpr (C.gives_dv()) results.store_dv(dv);
  }

 private:
  using First = WarpFragments<C, C.head_size, C.head_size>;
  using Second = WarpFragments<C, C.value_size, C.value_size>;
  static constexpr Distribution kScores = First::kScores;
  using Gradients = ScoreGradients<C, kScores>;

  KACHEL_DEVICE typename First::Source source(const HeadArray& array, int cols) const {
    const AttentionJob job = with_head_of_rows<C>(rows_.job);
    return {WarpRows{a_, job, rows_.first}.own().in<C.type>(array, job), cols, array.col_stride};
  }

  KACHEL_DEVICE void add_steps(typename First::Sums& of_first, typename Second::Sums& dv, const AttentionJob& job) {
    KeyValueFeed<C> feed(a_, job, warp_);
    Feed nothing;
    int top = job.top;
    const auto compute = [&](Slot slot) KACHEL_INLINE_LAMBDA {
      const GradientStep step{{a_, job, rows_.first}, top - C.keys, top};
      if constexpr (C.is_transposed()) {
        const auto view = statistics_of_steps<C>(arrays_.statistics, job);
        add_step(of_first, dv, step, slot.shared,
                 StepStatistics<kScores, decltype(view)>{view, step.low - job.used_first});
      } else {
        add_step(of_first, dv, step, slot.shared, held_);
      }
      top -= C.keys;
    };
    multistage_loop<KeyValueFeed<C>::kLoop>(feed, nothing, job.steps, compute, DoNothing{});
  }

  template <class Statistics>
  KACHEL_DEVICE void add_step(typename First::Sums& of_first, typename Second::Sums& dv, const GradientStep& step,
                              int slot, const Statistics& statistics) {
    auto weights = first_.scores(KeyValueFeed<C>::keys(slot));
    gradients_.modify(weights, step, ScoreModifiers<C, kScores>(step.rows, step.low).needs_mask(step.top));
    gradients_.weigh(weights, statistics);
    typename Gradients::Scores of_scores;
    if constexpr (C.needs_score_gradients()) of_scores = second_.scores(KeyValueFeed<C>::values(slot));
    gradients_.differentiate(weights, of_scores, statistics,
                             [&](const auto& body) KACHEL_INLINE_LAMBDA { body(step); });
    Tile<C.type, kScores> rounded;
    if constexpr (C.gives_dv()) {
      convert_tile(rounded, weights);
      second_.add_values(dv, rounded, KeyValueFeed<C>::values(slot));
    }
    if constexpr (C.needs_score_gradients()) {
      convert_tile(rounded, of_scores);
      first_.add_values(of_first, rounded, KeyValueFeed<C>::keys(slot));
    }
  }

  const AttentionArguments& a_;
  const GradientArrays& arrays_;
  WarpRows rows_;
  int warp_;
  First first_;
  Second second_;
  Gradients gradients_;
  HeldStatistics<C, kScores> held_;
};

template <AttentionConfig C>
struct WarpGradientKernel {
  using Arguments = GradientArguments;
  static constexpr int kThreads = KeyValueFeed<C>::kLoop.threads;
  static constexpr int kBlocksPerSm = C.blocks_per_sm;

  static KACHEL_DEVICE void run(const Arguments& arguments) {
    follow_previous_kernel();
    const AttentionJobs<C> jobs(arguments.call);
    if (block_index() >= jobs.units()) return;
    const UnitRun run = jobs.run_of(block_index());
    AttentionJob job = jobs.job_without_keys(run, block_index(), false, 0);
    jobs.add_keys(job, run);
    WarpGradients<C>(arguments, job, warp_index()).run();
  }
};

}  // namespace kachel::detail
