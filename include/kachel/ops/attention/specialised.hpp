// Attention on Hopper. Producers load, and consumer warpgroups take turns at the tensor cores, each with 64 rows.
#pragma once

#include "kachel/ops/attention/output.hpp"
#include "kachel/ops/attention/producer.hpp"
#include "kachel/pipeline/ping_pong.hpp"
#include "kachel/pipeline/warp_specialisation.hpp"

namespace kachel::detail {

/// Each turn starts this step's scores and the last step's product with the values, and the softmax begins while the
/// second is in flight. The steps of all the block's jobs form one such pipeline, so a job's end is no pause.
template <AttentionConfig C>
class AttentionConsumer {
 public:
  KACHEL_DEVICE AttentionConsumer(const AttentionArguments& arguments, AttentionRings<C>& rings)
      : a_(arguments), rings_(rings), warp_(warp_index()), turns_(warp_ / 4) {}

  KACHEL_DEVICE void run() {
    wait_for_previous_kernel();
    if (!begin_job()) return;
    turns_.start();
    wait_for(rings_.keys);
    start_scores();
    finish_mma<kScores>(scores_);
    bool begins = true;
    KACHEL_NO_UNROLL
    for (;;) {
      weigh(begins);
      const bool has_sums = !begins;
      begins = steps_left_ == 0;
      if (begins && !next_job()) return finish_last_job(has_sums);
      multiply(has_sums);
    }
  }

 private:
  using Stages = AttentionStages<C>;
  static constexpr AttentionResources kResources = Stages::kResources;
  static constexpr TiledMma kScores{wgmma(C.type, C.keys), {1, 1, C.head_size / 16}};
  static constexpr TiledMma kValues{wgmma(C.type, C.value_size), {1, 1, C.keys / 16}};
  using Softmax = OnlineSoftmax<C.type, kScores.c()>;
  using Modifiers = ScoreModifiers<C, kScores.c()>;

  /// Takes the warpgroup's turn, and returns when the scores are there.
  KACHEL_DEVICE void multiply(bool has_sums) {
    wait_for(rings_.keys);
    if constexpr (!C.tma) wait_for(rings_.values);
    turns_.wait();
    start_scores();
    if constexpr (C.tma) wait_for(rings_.values);
    start_values(has_sums);
    turns_.pass_on();
    finish_mma<kScores, 1>(scores_);
  }

  /// The last step's weights are in use until their product ends, so this step's early ones take other registers.
  KACHEL_DEVICE void weigh(bool begins) {
    rings_.keys.release_previous();
    if (--steps_left_ == 0 && !C.query_in_registers) release_queries();
    modify_scores();
    const Softmax ended = softmax_;
    if (begins) softmax_ = Softmax(to_log2());
    softmax_.begin(scores_);
    typename Softmax::Weights weights;
    softmax_.template weigh<0, C.early_keys>(weights, scores_);
    pin(weights);
    // ptxas moves a wait to the start of its basic block, so each branch has its own, after the exponentials.
    if (begins) {
      finish_values();
      if (ended_job_.value != 0) write_results(ended);
    } else {
      finish_values();
      rings_.values.release_previous();
    }
    keep_registers_apart(weights);
    softmax_.template weigh<C.early_keys>(weights, scores_);
    softmax_.end(weights, scores_);
    if constexpr (C.has_dropout) drop_weights(weights);
    if (!begins) softmax_.rescale(sums_);
    weights_ = weights;
  }

  /// ptxas would put the early weights straight into the registers that the running product reads, and then serialise
  /// all wgmmas. An operation with a zero that it does not know makes them other values.
  KACHEL_DEVICE void keep_registers_apart(typename Softmax::Weights& weights) const {
    const auto zero = static_cast<u32>(steps_left_ >> 31);
    KACHEL_UNROLL
    for (int i = 0; i < C.early_keys / 4; ++i) weights.words[i] = weights.words[i] ^ zero;
  }

  KACHEL_DEVICE void finish_last_job(bool has_sums) {
    wait_for(rings_.values);
    start_values(has_sums);
    finish_values();
    write_results(softmax_);
  }

  KACHEL_DEVICE float to_log2() const { return remaining_scale<C>(a_) * kLog2OfE; }

  KACHEL_DEVICE bool next_job() {
    ended_job_ = rings_.jobs.address();
    rings_.jobs.advance();
    return begin_job();
  }

  /// Returns false after the last job.
  KACHEL_DEVICE bool begin_job() {
    rings_.jobs.wait_until_full();
    const AttentionJob job = read_job(rings_.jobs.address());
    if (job.steps == 0) return false;
    steps_left_ = job.steps;
    top_ = job.top;
    open_first_ = job.open_first;
    open_end_ = job.open_end;
    rings_.queries.wait_until_full();
    if constexpr (C.query_in_registers) {
      load_tile(queries_, make_window<kScores.a()>(rings_.queries.stage(), {warp_ * kWarpRows, 0}, lane_index()));
      // The arrival does not wait for these loads, so without the fence TMA could overwrite what they have yet to read.
      publish_to_async_units();
      sync_warp();
      release_queries();
    }
    return true;
  }

  KACHEL_DEVICE void release_queries() {
    rings_.queries.advance();
    rings_.queries.release_previous();
  }

  template <class Ring>
  static KACHEL_DEVICE void wait_for(const Ring& ring) {
    ring.wait_until_full();
    if constexpr (!C.tma) publish_to_async_units();
  }

  KACHEL_DEVICE void start_scores() {
    const SharedOperand keys(rings_.keys.stage(), {});
    rings_.keys.advance();
    if constexpr (C.query_in_registers) {
      mma<kScores>(scores_, queries_, keys, false);
    } else {
      mma<kScores>(scores_, SharedOperand(rings_.queries.stage(), {warp_ / 4 * 64, 0}), keys, false);
    }
  }

  KACHEL_DEVICE void modify_scores() {
    const bool is_edge = top_ > open_end_ || top_ - C.keys < open_first_;
    if (Modifiers::kInEveryStep || is_edge) {
      const AttentionJob job = read_job(rings_.jobs.address());
      const WarpRows rows{a_, job, warp_ * kWarpRows};
      const Modifiers modifiers(rows, lowest_key<C>(job, top_));
      modifiers.apply(scores_, scales_of<C, kScores.c()>(rows));
      if (is_edge) modifiers.mask(scores_, top_);
    }
    top_ -= C.keys;
  }

  KACHEL_DEVICE void drop_weights(typename Softmax::Weights& weights) const {
    const AttentionJob job = read_job(rings_.jobs.address());
    drop_out<C, kScores.c()>({a_, job, warp_ * kWarpRows}, lowest_key<C>(job, top_ + C.keys), weights);
  }

  KACHEL_DEVICE void start_values(bool has_sums) {
    using Transposed = typename Stages::template Transposed<kResources.value_width>;
    mma<kValues>(sums_, weights_, SharedOperand(Transposed(rings_.values.stage().start), {}), has_sums);
    rings_.values.advance();
  }

  KACHEL_DEVICE void finish_values() { finish_mma<kValues>(sums_); }

  KACHEL_DEVICE void write_results(const Softmax& softmax) {
    rings_.values.release_previous();
    const AttentionJob job = read_job(ended_job_);
    const WarpRows rows{a_, job, warp_ * kWarpRows};
    const ResultRows<C> results(a_, job, rows.own());
    const auto ending = row_ending<C, kScores.c()>(softmax, rows, value_scale<C>(rows), job.split == 0);
    map_tile(sums_, Times{}, sums_, ending.factors());
    results.store_lses(ending.lses());
    rings_.jobs.release_previous();
    if constexpr (C.staged_output) {
      using Staging = SharedView<C.type, Layout::strided(kWarpRows, C.value_size, kResources.result_pitch)>;
      results.store(sums_, stage_at<Staging, kResources.results>(warp_));
    } else {
      results.store(sums_);
    }
  }

  const AttentionArguments& a_;
  AttentionRings<C>& rings_;
  int warp_;
  PingPong<C.ping_pong ? C.rows / 64 : 1, 128> turns_;
  int steps_left_ = 0;
  int top_ = 0;
  int open_first_ = 0;
  int open_end_ = 0;
  SharedAddress ended_job_;  ///< It is 0 during the first job.
  Softmax softmax_{to_log2()};
  Tile<C.type, C.query_in_registers ? kScores.a() : Distribution{}> queries_;
  Tile<Type::fp32, kScores.c()> scores_;
  Tile<C.type, kValues.a()> weights_;
  Tile<Type::fp32, kValues.c()> sums_;
};

template <AttentionConfig C>
struct SpecialisedAttentionKernel {
  using Arguments = MappedAttentionArguments;
  static constexpr AttentionResources kResources{C, kArch};
  static constexpr int kThreads = kResources.threads;
  static constexpr int kBlocksPerSm = C.blocks_per_sm;

  static KACHEL_DEVICE void run(const Arguments& arguments) {
    AttentionRings<C> rings;
    rings.initialise();
    specialise_warps<kResources.split>(
        [&](int warp) KACHEL_INLINE_LAMBDA { produce_attention<C>(arguments, rings, warp); },
        [&]() KACHEL_INLINE_LAMBDA { AttentionConsumer<C>(arguments.call, rings).run(); });
  }
};

}  // namespace kachel::detail
