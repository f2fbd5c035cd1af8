// Attention's gradients on Hopper. Producers load, and consumer warpgroups take turns at the tensor cores.
#pragma once

#include "kachel/ops/attention/backward/output.hpp"
#include "kachel/ops/attention/backward/producer.hpp"
#include "kachel/ops/attention/backward/score_gradients.hpp"
#include "kachel/pipeline/ping_pong.hpp"
#include "kachel/pipeline/warp_specialisation.hpp"

namespace kachel::detail {

/// Each turn adds the last step to the gradients, and starts this step's scores and the gradient of its weights. The
/// steps of all the block's jobs form one such pipeline, so a job's results leave during the other warpgroup's turn.
template <AttentionConfig C>
class GradientConsumer {
 public:
  KACHEL_DEVICE GradientConsumer(const MappedGradientArguments& arguments, GradientRings<C>& rings)
      : a_(arguments.mapped.call), arrays_(arguments.arrays), rings_(rings), warp_(warp_index()), turns_(warp_ / 4) {}

  KACHEL_DEVICE void run() {
    wait_for_previous_kernel();
    if (!begin_job()) return;
    turns_.start();
    start_scores();
    start_weight_gradients();
    // ptxas would add these waits itself, as it moves the products on the way into the loop.
    finish_mma<kScores>(scores_);
    if constexpr (kHasSeconds) finish_mma<kOfWeights>(of_weights_);
    bool has_sums = false;
    KACHEL_NO_UNROLL
    for (;;) {
      differentiate();
      const bool ends = !next_step();
      if (ends && !next_job()) break;
      multiply(has_sums);
      if (ends) write_results();
      has_sums = !ends;
    }
    start_sums(has_sums);
    finish_sums<0>();
    write_results();
  }

 private:
  using Stages = AttentionStages<C>;
  static constexpr AttentionResources kResources = Stages::kResources;
  static constexpr bool kHasSeconds = C.needs_score_gradients();
  static constexpr TiledMma kScores{wgmma(C.type, C.keys), {1, 1, C.head_size / 16}};
  static constexpr TiledMma kOfWeights{wgmma(C.type, C.keys), {1, 1, C.value_size / 16}};
  static constexpr TiledMma kOfFirst{wgmma(C.type, C.head_size), {1, 1, C.keys / 16}};
  static constexpr TiledMma kOfValues{wgmma(C.type, C.value_size), {1, 1, C.keys / 16}};
  using Gradients = ScoreGradients<C, kScores.c()>;
  using Scores = typename Gradients::Scores;

  /// The gradient of the weights takes the registers of the last step's operands, while the scores are in flight.
  KACHEL_DEVICE void multiply(bool has_sums) {
    turns_.wait();
    start_sums(has_sums);
    start_scores();
    if constexpr (!kHasSeconds) turns_.pass_on();
    finish_sums<1>();
    start_weight_gradients();
    if constexpr (kHasSeconds) turns_.pass_on();
  }

  KACHEL_DEVICE void start_scores() {
    rings_.keys.wait_until_full();
    start_product<kScores>(scores_, rings_.queries.stage(), rings_.keys.stage());
  }

  KACHEL_DEVICE void start_weight_gradients() {
    rings_.values.wait_until_full();
    if constexpr (kHasSeconds) start_product<kOfWeights>(of_weights_, rings_.seconds.stage(), rings_.values.stage());
  }

  template <TiledMma M, class Rows, class Step>
  KACHEL_DEVICE void start_product(Scores& product, const Rows& rows, const Step& step) {
    // With one stage of rows, the compiler would keep each slice's descriptor from step to step, and spill them. A zero
    // that it does not know has them worked out anew.
    const int group = warp_ / 4 + (C.query_stages == 1 ? steps_left_ >> 31 : 0);
    mma<M>(product, SharedOperand(rows, {group * 64, 0}), SharedOperand(step, {}), false);
  }

  KACHEL_DEVICE void start_sums(bool has_sums) {
    if constexpr (kHasSeconds) add_step<kOfFirst, kResources.key_width>(of_first_, of_scores_, rings_.keys, has_sums);
    if constexpr (C.gives_dv()) add_step<kOfValues, kResources.value_width>(dv_, weights_, rings_.values, has_sums);
  }

  template <TiledMma M, int Width, class Sums, class Operand, class Ring>
  static KACHEL_DEVICE void add_step(Sums& sums, const Operand& operand, Ring& ring, bool has_sums) {
    using Transposed = typename Stages::template Transposed<Width>;
    mma<M>(sums, operand, SharedOperand(Transposed(ring.stage().start), {}), has_sums);
    ring.advance();
  }

  template <int InFlight>
  KACHEL_DEVICE void finish_sums() {
    if constexpr (kHasSeconds) finish_mma<kOfFirst, InFlight>(of_first_);
    if constexpr (C.gives_dv()) finish_mma<kOfValues, InFlight>(dv_);
    if constexpr (kHasSeconds) rings_.keys.release_previous();
    if constexpr (C.gives_dv()) rings_.values.release_previous();
  }

  KACHEL_DEVICE void differentiate() {
    if constexpr (C.is_transposed()) {
      const auto stage = rings_.statistics.acquire();
      differentiate(StepStatistics<kScores.c(), decltype(stage)>{stage, 0});
      sync_warp();
      rings_.statistics.release_previous();
    } else {
      differentiate(held_);
    }
  }

  template <class Statistics>
  KACHEL_DEVICE void differentiate(const Statistics& statistics) {
    const auto at_step = [&](const auto& body) KACHEL_INLINE_LAMBDA {
      const AttentionJob job = in_round<C>(read_job(rings_.jobs.address()), round_);
      body(GradientStep{{a_, job, warp_ * kWarpRows}, lowest_key<C>(job, top_), top_});
    };
    finish_mma<kScores, kHasSeconds ? 1 : 0>(scores_);
    if constexpr (!kHasSeconds) release(rings_.keys);
    const bool is_edge = top_ > open_end_ || top_ - C.keys < open_first_;
    if (ScoreModifiers<C, kScores.c()>::kInEveryStep || is_edge)
      at_step([&](const GradientStep& step) KACHEL_INLINE_LAMBDA { gradients_.modify(scores_, step, is_edge); });
    gradients_.weigh(scores_, statistics);
    if constexpr (kHasSeconds) finish_mma<kOfWeights>(of_weights_);
    if constexpr (!C.gives_dv()) release(rings_.values);
    gradients_.differentiate(scores_, of_weights_, statistics, at_step);
    if constexpr (kHasSeconds) convert_tile(of_scores_, of_weights_);
    if constexpr (C.gives_dv()) convert_tile(weights_, scores_);
  }

  template <class Ring>
  static KACHEL_DEVICE void release(Ring& ring) {
    ring.advance();
    ring.release_previous();
  }

  /// Returns false after the job's last step.
  KACHEL_DEVICE bool next_step() {
    top_ -= C.keys;
    if (--steps_left_ > 0) return true;
    const AttentionJob job = read_job(rings_.jobs.address());
    steps_left_ = job.steps;
    top_ = job.top;
    return ++round_ < rounds_of<C>(job);
  }

  KACHEL_DEVICE bool next_job() {
    ended_job_ = rings_.jobs.address();
    rings_.jobs.advance();
    rings_.queries.advance();
    rings_.seconds.advance();
    if constexpr (!C.stages_in_queries()) release_rows();
    return begin_job();
  }

  /// Returns false after the last job.
  KACHEL_DEVICE bool begin_job() {
    rings_.jobs.wait_until_full();
    const AttentionJob job = read_job(rings_.jobs.address());
    if (job.steps == 0) return false;
    steps_left_ = job.steps;
    round_ = 0;
    top_ = job.top;
    open_first_ = job.open_first;
    open_end_ = job.open_end;
    if constexpr (!C.is_transposed()) held_.load(arrays_.statistics, {a_, job, warp_ * kWarpRows});
    rings_.queries.wait_until_full();
    if constexpr (kHasSeconds) rings_.seconds.wait_until_full();
    return true;
  }

  KACHEL_DEVICE void release_rows() const {
    rings_.queries.release_previous();
    if constexpr (kHasSeconds) rings_.seconds.release_previous();
  }

  KACHEL_DEVICE void write_results() {
    const AttentionJob job = read_job(ended_job_);
    const WarpRows rows{a_, job, warp_ * kWarpRows};
    if constexpr (C.stages_in_queries()) {
      const int slot = rings_.queries.slot() ^ 1;
      store_results(rows, stage_at<typename Stages::Queries, kResources.queries>(slot).from({rows.first, 0}),
                    stage_at<typename Stages::Seconds, kResources.seconds>(slot).from({rows.first, 0}));
      publish_to_async_units();
      sync_warp();
      release_rows();
    } else if constexpr (C.staged_output) {
      using Staging =
          SharedView<C.type, Layout::strided(kWarpRows, kResources.result_pitch - 8, kResources.result_pitch)>;
      store_results(rows, stage_at<Staging, kResources.results>(warp_), stage_at<Staging, kResources.results>(warp_));
    } else {
      const GradientRows<C> results(rows, arrays_);
      if constexpr (kHasSeconds) results.store_of_first(of_first_, gradients_.end_job(rows));
      if constexpr (C.gives_dv()) results.store_dv(dv_);
    }
    rings_.jobs.release_previous();
  }

  template <class ForFirst, class ForValues>
  KACHEL_DEVICE void store_results(const WarpRows& rows, const ForFirst& for_first, const ForValues& for_values) {
    const GradientRows<C> results(rows, arrays_);
    if constexpr (kHasSeconds) results.store_of_first(of_first_, gradients_.end_job(rows), for_first);
    if constexpr (C.gives_dv()) results.store_dv(dv_, for_values);
  }

  const AttentionArguments& a_;
  const GradientArrays& arrays_;
  GradientRings<C>& rings_;
  int warp_;
  PingPong<C.ping_pong ? C.rows / 64 : 1, 128> turns_;
  int steps_left_ = 0;  ///< It counts those of this round.
  int round_ = 0;
  int top_ = 0;
  int open_first_ = 0;
  int open_end_ = 0;
  SharedAddress ended_job_;
  Gradients gradients_{a_, arrays_};
  HeldStatistics<C, kScores.c()> held_;
  Scores scores_;
  Scores of_weights_;
  Tile<C.type, kOfFirst.a()> of_scores_;
  Tile<C.type, kOfValues.a()> weights_;
  Tile<Type::fp32, kOfFirst.c()> of_first_;
  Tile<Type::fp32, kOfValues.c()> dv_;
};

template <AttentionConfig C>
struct SpecialisedGradientKernel {
  using Arguments = MappedGradientArguments;
  static constexpr AttentionResources kResources{C, kArch};
  static constexpr int kThreads = kResources.threads;
  static constexpr int kBlocksPerSm = C.blocks_per_sm;

  static KACHEL_DEVICE void run(const Arguments& arguments) {
    GradientRings<C> rings;
    rings.initialise();
    specialise_warps<kResources.split>([&](int warp)
                                           KACHEL_INLINE_LAMBDA { produce_gradients<C>(arguments, rings, warp); },
                                       [&]() KACHEL_INLINE_LAMBDA { GradientConsumer<C>(arguments, rings).run(); });
  }
};

}  // namespace kachel::detail
