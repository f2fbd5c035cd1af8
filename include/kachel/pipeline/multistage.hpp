// All warps both load and compute in the multistage loop, which runs on every target. How it waits for a stage is a
// policy, since NVIDIA's GPUs wait for commit groups and AMD's count loads.
#pragma once

#include "kachel/pipeline/feed.hpp"
#include "kachel/tile/hints.hpp"

namespace kachel::detail {

struct Multistage {
  bool async = true;           ///< The feeds copy straight to shared memory, and not through registers.
  bool one_at_a_time = false;  ///< Registers are short, so a single stage's two operands pass through them one by one.
  int stages = 2;
  int register_stages = 1;  ///< This is also the loop's unroll factor.
  int threads = 0;
};

/// These two feeds advance together. Only the second may load before the previous kernel has ended.
template <Multistage M, class A, class B>
struct FeedPair {
  A& a;
  B& b;

  /// A step without loads still commits, so that a wait can count steps.
  KACHEL_DEVICE void fetch(int slot, bool wanted, bool with_b = true) {
    if (wanted) a.fetch(slot);
    if (wanted && with_b) b.fetch(slot);
    if constexpr (M.async) commit_async_loads();
  }

  KACHEL_DEVICE void deliver(int slot, bool wanted) {
    if (!wanted) return;
    a.deliver(slot);
    b.deliver(slot);
  }

  KACHEL_DEVICE void refill(int slot, int step) {
    a.refill(slot, step);
    b.refill(slot, step);
  }

  KACHEL_DEVICE void fill_only_stage() {
    if constexpr (M.one_at_a_time) {
      a.fetch(0);
      a.deliver(0);
      keep_apart();
      b.fetch(0);
      if constexpr (M.async) commit_async_loads();
      b.deliver(0);
    } else {
      fetch(0, true);
      deliver(0, true);
    }
  }
};

/// On NVIDIA each step's copies are a commit group, and a step past the end loads nothing.
template <Multistage M, class A, class B>
struct CommitGroups {
  static constexpr bool kLoadsPastTheEnd = false;

  static KACHEL_DEVICE void prologue(FeedPair<M, A, B>& feeds, int steps) {
    constexpr bool kEarlyB = B::kMayStartEarly && M.async;
    feeds.b.fill_registers();
    KACHEL_UNROLL
    for (int step = 0; step < M.stages - 1; ++step) {
      if (kEarlyB && step < steps) feeds.b.fetch(step);
    }
    follow_previous_kernel();
    KACHEL_UNROLL
    for (int step = 0; step < M.stages - 1; ++step) {
      feeds.fetch(step, step < steps, !kEarlyB);
      feeds.deliver(step, step < steps);
    }
  }

  static KACHEL_DEVICE void wait_for_stage(bool /*near_the_end*/) { wait_async_loads<greater(M.stages - 2, 0)>(); }

  template <class Body>
  static KACHEL_DEVICE void run_steps(int steps, const Body& body) {
    for_each_step<M.register_stages>(steps, body);
  }
};

/// On AMD a wave's loads complete in order, and a wait says how many may remain. So that the count always holds, every
/// step makes the same loads, also before the loop and past the end, where they bring zeros.
template <Multistage M, class A, class B>
struct CountedLoads {
  static constexpr bool kLoadsPastTheEnd = true;

  static KACHEL_DEVICE void prologue(FeedPair<M, A, B>& feeds, int /*steps*/) {
    if constexpr (M.async) wait_async_loads<0>();  // Otherwise the loop would wait for an earlier tile's loads.
    feeds.refill(0, 0);
    KACHEL_UNROLL
    for (int step = 0; step < M.stages - 1; ++step) {
      feeds.fetch(step, true);
      feeds.refill(step + 1, step + 1);
      feeds.deliver(step, true);
    }
  }

  /// Each step fetches a stage and later refills registers, so all that came after this stage's fetch may stay in
  /// flight. Near the end the compiler drops the refills that nothing reads, and there they do not count.
  static KACHEL_DEVICE void wait_for_stage(bool near_the_end) {
    constexpr int kLaterStages = greater(M.stages - 2, 0);
    constexpr int kFetches = kLaterStages * (A::loads().fetch + B::loads().fetch);
    constexpr int kRefills = (M.stages - 1) * (A::loads().refill + B::loads().refill);
    near_the_end ? wait_async_loads<kLaterStages, kFetches>() : wait_async_loads<kLaterStages, kFetches + kRefills>();
  }

  /// The loop runs whole rounds, since at an exit in mid-round the compiler would lose count and wait for all loads.
  /// The steps that are left follow it, and are the ones near the end.
  template <class Body>
  static KACHEL_DEVICE void run_steps(int steps, const Body& body) {
    int first = 0;
    KACHEL_NO_UNROLL
    for (; first + M.register_stages <= steps; first += M.register_stages) {
      KACHEL_UNROLL
      for (int slot = 0; slot < M.register_stages; ++slot) body(slot, first + slot);
    }
    KACHEL_UNROLL
    for (int slot = 0; slot < M.register_stages - 1; ++slot) {
      if (first + slot >= steps) break;
      body(slot, first + slot, true);
    }
    if constexpr (M.async) wait_async_loads<0>();  // The caller may give the stages another use.
  }
};

struct DoNothing {
  KACHEL_DEVICE void operator()() const {}
};

/// Calls compute(slot) for each step, with the feeds `stages` - 1 steps ahead, and after_loads() once the step's loads
/// have been issued. One barrier a step says both that this step's stage has landed and that the last step's is free. A
/// single stage needs a barrier for each.
/// before_steps() runs while the first loads are in flight.
template <Multistage M, class A, class B, class Compute, class AfterLoads, class BeforeSteps = DoNothing>
KACHEL_DEVICE void multistage_loop(A& a, B& b, int steps, const Compute& compute, const AfterLoads& after_loads,
                                   const BeforeSteps& before_steps = {}) {
  using Waits = Conditional<is_amd(kArch), CountedLoads<M, A, B>, CommitGroups<M, A, B>>;
  constexpr int kAhead = M.stages - 1;
  FeedPair<M, A, B> feeds{a, b};
  Waits::prologue(feeds, steps);
  before_steps();
  Waits::run_steps(steps, [&](int in_registers, int step, bool near_the_end = false) KACHEL_INLINE_LAMBDA {
    const Slot slot{in_registers, M.register_stages == M.stages ? in_registers : step % M.stages};
    const int free_slot = (slot.shared + kAhead) % M.stages;
    const bool more = Waits::kLoadsPastTheEnd || step + kAhead < steps;
    if constexpr (kAhead == 0) {
      sync_shared(M.threads);
      feeds.fill_only_stage();
    }
    if constexpr (M.async) Waits::wait_for_stage(near_the_end);
    sync_shared(M.threads);
    if constexpr (kAhead > 0) feeds.fetch(free_slot, more);
    compute(slot);
    feeds.refill(in_registers, step + M.stages);
    after_loads();
    if constexpr (kAhead > 0) feeds.deliver(free_slot, more);
    keep_apart();
  });
}

}  // namespace kachel::detail
