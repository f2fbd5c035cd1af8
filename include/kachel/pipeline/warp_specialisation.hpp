// Warp specialisation: producer warps fill a ring of stages, and consumer warpgroups drain it. It needs sm90.
#pragma once

#include "kachel/pipeline/feed.hpp"
#include "kachel/pipeline/stages.hpp"
#include "kachel/pipeline/warp_split.hpp"

namespace kachel {

/// Moves registers as the split says, and then calls produce(the warp's index among the producers) or consume(). All
/// the block's threads call it, as the kernel's last statement: ptxas needs each role to be one branch.
template <WarpSplit Split, class Produce, class Consume>
KACHEL_DEVICE void specialise_warps(const Produce& produce, const Consume& consume, int warp = warp_index()) {
  constexpr bool kReallocates = Split.consumer_registers > Split.registers;
  const int producer_warp = warp - Split.consumers / kLanes;
  if (producer_warp >= 0) {
    if constexpr (kReallocates) detail::keep_registers<Split.producer_registers>();
    produce(producer_warp);
  } else {
    if constexpr (kReallocates) detail::claim_registers<Split.consumer_registers>();
    consume();
  }
}

namespace detail {

/// Calls fill(step) for each step, once the ring's current stage is empty. A producer that starts before the previous
/// kernel has ended would queue a whole ring of loads ahead of the other producer's first. With HoldsBack it pauses
/// after three steps until the first stage is full, which pays where the consumers take longer than the loads.
template <bool HoldsBack, int Stages, int Blocks, class Fill>
KACHEL_DEVICE void producer_loop(StageRing<Stages, Blocks>& ring, int steps, const Fill& fill) {
  constexpr int kHeadStart = 3;
  const StageRing<Stages, Blocks> at_first_step = ring;
  KACHEL_NO_UNROLL
  for (int step = 0; step < steps; ++step) {
    if (HoldsBack && kHeadStart < Stages && step == kHeadStart) at_first_step.wait_until_full();
    ring.wait_until_empty();
    fill(step);
    ring.advance();
  }
}

}  // namespace detail
}  // namespace kachel
