// The producer warps of the specialised loop fill the ring of stages, by TMA, by cp.async or through registers.
#pragma once

#include "kachel/gemm/block.hpp"
#include "kachel/gemm/main_loop.hpp"

namespace kachel::detail {

/// One lane of a warp loads all of an operand by TMA. A packed weight's lane can fill the ring before the previous
/// kernel ends.
template <Side S, Config C, class Block>
KACHEL_DEVICE void produce_by_tma(const Block& block, Ring<C>& ring) {
  using OwnFeed = decltype(block.template feed<S>(Work{}));
  constexpr bool kHoldsBack = OwnFeed::kMayStartEarly && is_converted(C, Side::b);
  const auto prepare = [&]() KACHEL_INLINE_LAMBDA {
    if constexpr (!OwnFeed::kMayStartEarly) {
      prefetch_tensor_map(OwnFeed::map(block.arguments));
      wait_for_previous_kernel();
    }
  };
  block.scheduler.for_each_work_in_one_lane(prepare, [&](const Work& work) KACHEL_INLINE_LAMBDA {
    const OwnFeed feed = block.template feed<S>(work);
    producer_loop<kHoldsBack>(
        ring, work.steps, [&](int step) KACHEL_INLINE_LAMBDA { feed.produce(ring, step, block.scheduler.sharers()); });
  });
  if constexpr (S == Side::a && C.unstable.multicast > 1) {
    if (elect_lane()) ring.wait_until_drained();
  }
}

/// The whole warpgroup copies what TMA cannot, and its last thread also starts TMA's loads.
template <Config C, class Block>
KACHEL_DEVICE void produce_together(const Block& block, Ring<C>& ring) {
  const bool is_last = thread_index() == kThreads<C>.all - 1;
  wait_for_previous_kernel();
  block.scheduler.for_each_work([&](const Work& work) KACHEL_INLINE_LAMBDA {
    auto a = block.template feed<Side::a>(work);
    auto b = block.template feed<Side::b>(work);
    producer_loop<false>(ring, work.steps, [&](int step) KACHEL_INLINE_LAMBDA {
      if (!by_tma(C, Side::b) || is_last) b.produce(ring, step, block.scheduler.sharers());
      if (!by_tma(C, Side::a) || is_last) a.produce(ring, step, block.scheduler.sharers());
    });
  });
  if constexpr (C.async) {
    // A thread must outlive its copies.
    commit_async_loads();
    wait_async_loads<0>();
  }
}

/// `warp` counts among the producers. With TMA, each operand has a warp of its own, and the activations' scales two.
template <Config C, class Block>
KACHEL_DEVICE void produce(const Block& block, Ring<C>& ring, [[maybe_unused]] int warp) {
  if constexpr (!all_by_tma(C)) {
    produce_together<C>(block, ring);
  } else if (warp == 0) {
    produce_by_tma<Side::a, C>(block, ring);
  } else if (warp == 1) {
    produce_by_tma<Side::b, C>(block, ring);
  } else if constexpr (scales_have_own_warps(C)) {
    wait_for_previous_kernel();
    block.scheduler.for_each_work([&](const Work& work) KACHEL_INLINE_LAMBDA {
      TokenScaleFeed<C>(block.arguments, work, thread_index() % (2 * kLanes)).produce(ring, work.steps);
    });
  }
}

/// All the block's threads call this once, before they take their roles.
template <Config C, class Block>
KACHEL_DEVICE void set_up_ring(const Block& block, const Ring<C>& ring) {
  constexpr Threads kAll = kThreads<C>;
  constexpr int kArrivals = (by_tma(C, Side::a) ? 1 : kAll.producers) + (by_tma(C, Side::b) ? 1 : kAll.producers) +
                            (scales_have_own_warps(C) ? 2 * kLanes : 0);
  constexpr int kWarpsOnATile = (C.unstable.ping_pong ? kAll.wave_group : kAll.consumers) / kLanes;
  if constexpr (has_edge_map(C, Side::a)) TmaFeed<C, Side::a>::prepare_stages(block.arguments);
  if constexpr (has_edge_map(C, Side::b)) TmaFeed<C, Side::b>::prepare_stages(block.arguments);
  ring.initialise(kAll.all, kArrivals, kWarpsOnATile);
}

}  // namespace kachel::detail
