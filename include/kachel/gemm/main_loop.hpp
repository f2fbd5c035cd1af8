// The GEMM has two main loops. The feeds take care of types, predication and the operands' load paths.
#pragma once

#include "kachel/gemm/accumulator.hpp"
#include "kachel/pipeline/multistage.hpp"
#include "kachel/pipeline/warp_specialisation.hpp"

namespace kachel::detail {

template <Config C>
inline constexpr int kSlices = group_k(C) / slice_k(C);

/// Multiplies a step's slices, and calls last_step_done() once the tensor cores have finished with the step before.
template <Config C, class A, class B, class Done>
KACHEL_DEVICE void multiply_step(const A& a, const B& b, Accumulator<C>& sum, Slot slot, const Done& last_step_done) {
  constexpr bool kDefers = defers_partial_sum(C);
  const auto a_scales = a.scales(slot);
  const auto b_scales = b.scales(slot);
  KACHEL_UNROLL
  for (int slice = 0; slice < kSlices<C>; ++slice) {
    // There are no registers for a second operand beside the partial sum.
    if constexpr (kDefers && !b_stays_in_stage(C)) wait_mma<kMma<C>, 0>();
    sum.add(slice, b.operand(slot, slice, b_scales), a.operand(slot, slice, a_scales), b_scales, a_scales,
            last_step_done);
    wait_mma<kMma<C>, 1>();
    if (!kDefers && slice == 0) last_step_done();
    // Left to itself, AMD's compiler reads and widens all of a step's slices first, and runs out of registers.
    if constexpr (!interleaves(C)) keep_apart();
  }
}

/// Asks AMD's compiler to interleave the loads of the step that has just been issued with its matrix instructions.
template <Config C, class A, class B>
KACHEL_DEVICE void interleave_step() {
  if constexpr (interleaves(C)) {
    constexpr TiledMma kSlice = kMma<C>;
    constexpr int kIssues = kSlice.instruction.shape.k / hardware_form(C.arch, kSlice.instruction).k;
    constexpr int kProducts = kSlice.repeats.m * kSlice.repeats.n * kSlice.repeats.k * kIssues;
    constexpr int kStaged =
        (A::loads().fetch > 0 ? kSlice.repeats.n : 0) + (B::loads().fetch > 0 ? kSlice.repeats.m : 0);
    constexpr int kToRegisters =
        A::loads().refill + B::loads().refill + (C.async ? 0 : A::loads().fetch + B::loads().fetch);
    interleave_with_products<kSlices<C> * kProducts, kSlices<C> * kStaged * kSlice.repeats.k, kToRegisters>();
  }
}

/// In the warp loop every warp loads and multiplies. before_steps() runs while the first loads are in flight.
template <Config C, class A, class B, class BeforeSteps>
KACHEL_DEVICE void warp_loop(A& a, B& b, Accumulator<C>& sum, int steps, const BeforeSteps& before_steps) {
  constexpr Multistage kLoop{C.async, C.unstable.may_spill, C.stages, register_stages(C), kThreads<C>.consumers};
  multistage_loop<kLoop>(
      a, b, steps,
      [&](Slot slot) KACHEL_INLINE_LAMBDA { multiply_step<C>(a, b, sum, slot, []() KACHEL_INLINE_LAMBDA {}); },
      []() KACHEL_INLINE_LAMBDA { interleave_step<C, A, B>(); }, before_steps);
}

template <Config C>
using Ring = StageRing<C.stages, C.unstable.multicast>;

/// This is the consumers' half of the specialised loop. While one slice is in the tensor cores, the next one's weights
/// are converted.
template <Config C, class A, class B>
KACHEL_DEVICE void consumer_loop(Ring<C>& ring, const A& a, const B& b, Accumulator<C>& sum, int steps) {
  constexpr bool kFinishesEachStep = finishes_each_step(C);
  follow_previous_kernel();
  for_each_step<register_stages(C)>(steps, [&](int in_registers, int step) KACHEL_INLINE_LAMBDA {
    ring.wait_until_full();
    if constexpr (C.async && !all_by_tma(C)) publish_to_async_units();  // wgmma reads what cp.async wrote.
    multiply_step<C>(a, b, sum, {in_registers, ring.slot()}, [&]() KACHEL_INLINE_LAMBDA {
      if (!kFinishesEachStep && step > 0) ring.release_previous();
    });
    ring.advance();
    if constexpr (kFinishesEachStep) {
      wait_mma<kMma<C>, 0>();
      ring.release_previous();
    }
  });
  sum.finish();
  constexpr bool kAwaitsLastStage = C.persistent || C.unstable.serial_segments || C.unstable.multicast > 1;
  if (kAwaitsLastStage && !kFinishesEachStep && steps > 0) ring.release_previous();
}

/// Returns what a cluster would, whose blocks each summed one segment of K.
template <Config C, class A, class B>
KACHEL_DEVICE auto sum_of_segments(Ring<C>& ring, const A& a, const B& b, const Role<C>& role, int steps,
                                   int segment_steps) {
  typename Accumulator<C>::Sums total;
  int left = steps;
  KACHEL_NO_UNROLL
  do {
    Accumulator<C> sum(role);
    consumer_loop<C>(ring, a, b, sum, lesser(left, segment_steps));
    KACHEL_UNROLL
    for (int e = 0; e < decltype(total)::kElements; ++e) total.words[e] += sum.sums().words[e];
    left -= segment_steps;
  } while (left > 0);
  return total;
}

}  // namespace kachel::detail
