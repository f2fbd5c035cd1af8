// Attention in the warp loop, in which every warp loads and multiplies. It runs on all targets. With several key warps
// and few rows it is the kernel for decoding.
#pragma once

#include "kachel/ops/attention/fragments.hpp"
#include "kachel/ops/attention/key_value_feed.hpp"
#include "kachel/ops/attention/merging.hpp"
#include "kachel/tile/prefetch.hpp"

namespace kachel::detail {

template <AttentionConfig C>
struct WarpAttentionKernel {
  using Arguments = AttentionArguments;
  static constexpr AttentionResources kResources{C, kArch};
  static constexpr int kThreads = kResources.threads;
  static constexpr int kBlocksPerSm = C.blocks_per_sm;

  /// A step of decoding takes few microseconds, in which each instruction counts. So all that follows from the sizes
  /// alone is worked out while the previous kernel still runs.
  static KACHEL_DEVICE void run(const Arguments& a) {
    const bool is_packed = a.query_ends.cols > 0;
    if (is_packed) follow_previous_kernel();
    const AttentionJobs<C> jobs(a);
    const int unit = a.splits.quotient(block_index());
    if (unit >= jobs.units()) return;
    const UnitRun run = jobs.run_of(unit);
    AttentionJob job = jobs.job_without_keys(run, unit, false, block_index() - unit * a.splits.value);
    const int warp = warp_index();
    const WarpRows rows{a, job, warp / C.key_warps * kWarpRows};
    char* const own_query = computed_here(rows.own().in<C.type>(a.q, job));

    if (!is_packed) follow_previous_kernel();
    Fragments fragments({own_query, a.head_size, a.q.col_stride}, warp % C.key_warps * Fragments::kKeys);
    jobs.add_keys(job, run);
    const float v_scale = value_scale<C>(rows);
    typename Fragments::Sums sums;
    const Softmax softmax = attend(sums, fragments, rows, warp);
    prefetch_for_later(a.prefetch);
    const auto ending =
        row_ending<C, Fragments::kScores>(softmax, rows, v_scale, job.split == 0 && warp % C.key_warps == 0);
    if constexpr (C.key_warps > 1) {
      TileMerger<C>(a, job, warp).merge(Fragments::results(sums), ending);
    } else {
      const ResultRows<C> results(a, job, rows.own());
      map_tile(sums, Times{}, sums, ending.factors());
      results.store(Fragments::results(sums));
      results.store_lses(ending.lses());
    }
  }

 private:
  using Fragments = WarpFragments<C>;
  /// Weights in fp16 that stand in for bf16 lie high in its range, so that small ones keep their bits.
  using Softmax = OnlineSoftmax<Fragments::kType, Fragments::kScores, Fragments::kType == C.type ? 0 : 10>;

  /// The memory would idle while the parts are merged, and through most of the small product that follows. An earlier
  /// prefetch would hold up the keys and values.
  static KACHEL_DEVICE void prefetch_for_later(const PrefetchArguments& p) {
    if (block_index() < p.first_block) return;
    KACHEL_NO_UNROLL
    for (int piece = thread_index() * p.blocks + block_index() - p.first_block; piece < p.pieces;
         piece += kThreads * p.blocks) {
      prefetch_bytes(p.first + piece * PrefetchArguments::kPieceBytes, PrefetchArguments::kPieceBytes);
    }
  }

  static KACHEL_DEVICE Softmax attend(typename Fragments::Sums& sums, Fragments& fragments, const WarpRows& rows,
                                      int warp) {
    KeyValueFeed<C> feed(rows.a, rows.job, warp);
    Feed nothing;
    fragments.start_loading_queries();
    auto scales = scales_of<C, Fragments::kScores>(rows);
    Softmax softmax(remaining_scale<C>(rows.a) * kLog2OfE);
    int top = rows.job.top;
    const auto compute = [&](Slot slot) KACHEL_INLINE_LAMBDA {
      auto scores = fragments.scores(feed.keys(slot.shared));
      const int low = top - C.keys + fragments.first_key();
      const ScoreModifiers<C, Fragments::kScores> modifiers(rows, low);
      modifiers.apply(scores, scales);
      if (modifiers.needs_mask(top)) modifiers.mask(scores, top);
      typename Softmax::Weights weights;
      softmax.begin(scores);
      softmax.weigh(weights, scores);
      softmax.end(weights, scores);
      if constexpr (C.has_dropout) drop_out<C, Fragments::kScores>(rows, low, weights);
      if (top != rows.job.top) softmax.rescale(sums);
      fragments.add_values(sums, weights, feed.values(slot.shared));
      top -= C.keys;
    };
    multistage_loop<KeyValueFeed<C>::kLoop>(feed, nothing, rows.job.steps, compute, DoNothing{},
                                            [&]() KACHEL_INLINE_LAMBDA { fragments.prepare_queries(scales); });
    return softmax;
  }
};

}  // namespace kachel::detail
