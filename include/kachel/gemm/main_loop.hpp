// The two main loops. Types, padding and the operands' routes are the feeds' business.
#pragma once

#include "kachel/gemm/accumulator.hpp"
#include "kachel/gemm/feed.hpp"
#include "kachel/tile/hints.hpp"

namespace kachel::detail {

template <Config C>
inline constexpr int kSlices = group_k(C) / slice_k(C);
template <Config C>
inline constexpr int kTurns = register_stages(C);

/// Ends the part of a kernel that may only read the packed weight. The next kernel starts no sooner: with three in
/// flight, the blocks of the third crowd onto the few SMs that have room, and then run at half speed.
KACHEL_DEVICE void follow_previous_kernel() {
  wait_for_previous_kernel();
  let_next_kernel_start();
}

/// Multiplies a step's slices, and calls last_step_done() once the tensor cores have finished with the step before.
template <Config C, class A, class B, class Done>
KACHEL_DEVICE void multiply_step(const A& a, const B& b, Accumulator<C>& sum, Slot slot, const Done& last_step_done) {
  constexpr bool kDefers = defers_partial_sum(C);
  const auto of_a = a.scales(slot);
  const auto of_b = b.scales(slot);
  KACHEL_UNROLL
  for (int slice = 0; slice < kSlices<C>; ++slice) {
    sum.add(slice, b.operand(slot, slice, of_b), a.operand(slot, slice, of_a), of_b, of_a, last_step_done);
    wait_mma<kMma<C>, 1>();
    if (!kDefers && slice == 0) last_step_done();
    // Left to itself, AMD's compiler reads and widens all of a step's slices first, and runs out of registers.
    if constexpr (!interleaves(C)) keep_apart();
  }
}

template <Config C, class A, class B>
KACHEL_DEVICE void interleave_step() {
  constexpr TiledMma kSlice = kMma<C>;
  constexpr int kParts = kSlice.instruction.shape.k / hardware_form(C.arch, kSlice.instruction).k;
  constexpr int kProducts = kSlice.repeats.m * kSlice.repeats.n * kSlice.repeats.k * kParts;
  constexpr int kStaged = (A::loads().fetch > 0 ? kSlice.repeats.n : 0) + (B::loads().fetch > 0 ? kSlice.repeats.m : 0);
  constexpr int kToRegisters =
      A::loads().refill + B::loads().refill + (C.async ? 0 : A::loads().fetch + B::loads().fetch);
  interleave_with_products<kSlices<C> * kProducts, kSlices<C> * kStaged * kSlice.repeats.k, kToRegisters>();
}

/// Waits for this thread's share of the stage that was fetched `stages` - 1 steps ago. Each step fetches a stage and
/// later refills registers, so all that came after that fetch may stay in flight. Near the end the compiler drops the
/// refills that nothing reads, and there they do not count.
template <Config C, class A, class B>
KACHEL_DEVICE void wait_for_stage(bool near_the_end) {
  constexpr int kLaterStages = greater(C.stages - 2, 0);
  if constexpr (loads_in_every_step(C)) {
    constexpr int kFetches = kLaterStages * (A::loads().fetch + B::loads().fetch);
    constexpr int kRefills = (C.stages - 1) * (A::loads().refill + B::loads().refill);
    near_the_end ? wait_async_loads<kLaterStages, kFetches>() : wait_async_loads<kLaterStages, kFetches + kRefills>();
  } else {
    wait_async_loads<kLaterStages>();
  }
}

/// Where registers are short, one operand passes through them at a time.
template <Config C, class A, class B>
KACHEL_DEVICE void fill_only_stage(A& a, B& b) {
  constexpr bool kInTurn = C.unstable.may_spill;
  a.fetch(0);
  if constexpr (kInTurn) {
    a.deliver(0);
    keep_apart();
  }
  b.fetch(0);
  if constexpr (C.async) commit_async_loads();
  if constexpr (!kInTurn) a.deliver(0);
  b.deliver(0);
}

/// Every warp loads and multiplies. One barrier a step says both that this step's stage has landed and that the last
/// step's is free. A single stage needs a barrier for each.
template <Config C, class A, class B>
KACHEL_DEVICE void warp_loop(A& a, B& b, Accumulator<C>& sum, int steps) {
  constexpr int kAhead = C.stages - 1;
  constexpr bool kEarlyB = B::kMayStartEarly && C.async;
  constexpr bool kAlways = loads_in_every_step(C);
  // A step without loads still commits, so that the wait can count steps.
  const auto fetch = [&](int slot, bool wanted, bool with_b = true) KACHEL_INLINE_LAMBDA {
    if (wanted) a.fetch(slot);
    if (wanted && with_b) b.fetch(slot);
    if constexpr (C.async) commit_async_loads();
  };
  const auto deliver = [&](int slot, bool wanted) KACHEL_INLINE_LAMBDA {
    if (!wanted) return;
    a.deliver(slot);
    b.deliver(slot);
  };
  const auto refill = [&](int slot, int step) KACHEL_INLINE_LAMBDA {
    a.refill(slot, step);
    b.refill(slot, step);
  };
  // Where loads are counted, those before the loop come in the loop's own order.
  if constexpr (kAlways) {
    if constexpr (C.async) wait_async_loads<0>();  // else the loop would wait for an earlier tile's
    refill(0, 0);
  } else {
    b.fill_registers();
  }
  KACHEL_UNROLL
  for (int step = 0; step < kAhead; ++step) {
    if (kEarlyB && step < steps) b.fetch(step);
  }
  follow_previous_kernel();
  KACHEL_UNROLL
  for (int step = 0; step < kAhead; ++step) {
    fetch(step, kAlways || step < steps, !kEarlyB);
    if constexpr (kAlways) refill(step + 1, step + 1);
    deliver(step, kAlways || step < steps);
  }
  const auto run_step = [&](int turn, int step, bool near_the_end = false) KACHEL_INLINE_LAMBDA {
    const Slot slot{turn, kTurns<C> == C.stages ? turn : step % C.stages};
    const int free_slot = (slot.shared + kAhead) % C.stages;
    const bool more = kAlways || step + kAhead < steps;
    if constexpr (kAhead == 0) {
      sync_shared(kThreads<C>.consumers);
      fill_only_stage<C>(a, b);
    }
    if constexpr (C.async) wait_for_stage<C, A, B>(near_the_end);
    sync_shared(kThreads<C>.consumers);
    if constexpr (kAhead > 0) fetch(free_slot, more);
    multiply_step<C>(a, b, sum, slot, []() KACHEL_INLINE_LAMBDA {});
    refill(turn, step + C.stages);
    if constexpr (interleaves(C)) interleave_step<C, A, B>();
    if constexpr (kAhead > 0) deliver(free_slot, more);
    keep_apart();
  };
  if constexpr (kAlways) {
    for_each_step_in_rounds<kTurns<C>>(steps, run_step);
    if constexpr (C.async) wait_async_loads<0>();  // the epilogue takes the stages' place
  } else {
    for_each_step<kTurns<C>>(steps, run_step);
  }
}

template <Config C>
using Ring = StageRing<C.stages, C.unstable.multicast>;

/// The producers' half of the specialised loop: fill(step) loads into the ring's current stage. A producer that starts
/// early would put the other's first loads behind a whole ring of its own. With HoldsBack it lets them pass, which pays
/// where the consumers take longer than the loads.
template <Config C, bool HoldsBack, class Fill>
KACHEL_DEVICE void producer_loop(Ring<C>& ring, int steps, const Fill& fill) {
  constexpr int kHeadStart = 3;
  const Ring<C> at_first_step = ring;
  KACHEL_NO_UNROLL
  for (int step = 0; step < steps; ++step) {
    if (HoldsBack && kHeadStart < C.stages && step == kHeadStart) at_first_step.wait_until_full();
    ring.wait_until_empty();
    fill(step);
    ring.advance();
  }
}

/// The consumers' half. While one slice is in the tensor cores, the next one's weights are converted.
template <Config C, class A, class B>
KACHEL_DEVICE void consumer_loop(Ring<C>& ring, const A& a, B& b, Accumulator<C>& sum, int steps) {
  constexpr bool kFinishesEachStep = finishes_each_step(C);
  // For when wgmma is done with a step: with its stage, and with its registers, which for 16-bit weights are the very
  // ones that they were loaded into.
  const auto retire = [&](int turn, int step) KACHEL_INLINE_LAMBDA {
    ring.release_previous();
    b.refill(turn, step + kTurns<C>);
  };
  b.fill_registers();
  follow_previous_kernel();
  for_each_step<kTurns<C>>(steps, [&](int turn, int step) KACHEL_INLINE_LAMBDA {
    ring.wait_until_full();
    multiply_step<C>(a, b, sum, {turn, ring.slot()}, [&]() KACHEL_INLINE_LAMBDA {
      if (!kFinishesEachStep && step > 0) retire((turn + kTurns<C> - 1) % kTurns<C>, step - 1);
    });
    ring.advance();
    if constexpr (kFinishesEachStep) {
      wait_mma<kMma<C>, 0>();
      retire(turn, step);
    }
  });
  sum.finish();
  if (C.persistent && !kFinishesEachStep && steps > 0) ring.release_previous();
}

}  // namespace kachel::detail
