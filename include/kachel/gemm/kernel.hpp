// The GEMM kernel: a scheduler, a main loop and an epilogue.
#pragma once

#include "kachel/gemm/buffered_epilogue.hpp"
#include "kachel/gemm/config_error.hpp"
#include "kachel/gemm/main_loop.hpp"
#include "kachel/gemm/matrix_feed.hpp"
#include "kachel/gemm/packed_feed.hpp"
#include "kachel/gemm/reducing_epilogue.hpp"
#include "kachel/gemm/stream_parts.hpp"
#include "kachel/gemm/transposing_feed.hpp"

namespace kachel::detail {

/// F is a Fusion.
template <Config C, class F>
struct OrientedKernel {
  using Arguments = typename F::Arguments;
  static constexpr int kThreads = detail::kThreads<C>.all;
  static constexpr int kBlocksPerSm = C.unstable.blocks_per_sm;

  static KACHEL_DEVICE void run(const GemmArguments& arguments) {
    const Block block{arguments, Scheduler<C>(arguments)};
    if (block.scheduler.idle()) return;
    if constexpr (is_specialised(C)) {
      run_specialised(block);
    } else {
      run_warp_loop(block);
    }
  }

 private:
  template <Side S, class Prologue>
  using FeedOf = Conditional<
      is_packed(C, S), PackedFeed<C>,
      Conditional<operand_of(C, S).path == LoadPath::direct, TransposingFeed<C, S>, MatrixFeed<C, S, Prologue>>>;
  using FeedA = FeedOf<Side::a, typename F::A>;
  using FeedB = FeedOf<Side::b, typename F::B>;
  /// Both turn the tile in shared memory, so that the stores to global memory are wide.
  using Writer = Conditional<C.unstable.store_buffers == 0, ReducingEpilogue<C, typename F::C>,
                             BufferedEpilogue<C, typename F::C>>;

  struct Block {
    const GemmArguments& arguments;
    Scheduler<C> scheduler;
    Role<C> role = {};
  };

  template <class MainLoop>
  static KACHEL_DEVICE void compute(const Block& block, const Work& work, Writer& epilogue, const MainLoop& main_loop) {
    FeedA a(block.arguments, work, block.role);
    FeedB b(block.arguments, work, block.role);
    Accumulator<C> sum(block.role);
    main_loop(a, b, sum);
    if constexpr (C.unstable.stream_k) {
      if (work.part >= 0 && work.parts == 0) return StreamParts<C>::store(block.arguments, work.part, sum.sums());
      StreamParts<C>::add_up(block.arguments, work, sum.sums());
    }
    epilogue.write(sum.sums(), work);
  }

  static KACHEL_DEVICE void run_warp_loop(const Block& block) {
    Writer epilogue(block.arguments, block.scheduler, block.role);
    block.scheduler.for_each_work([&](const Work& work) KACHEL_INLINE_LAMBDA {
      compute(block, work, epilogue,
              [&](auto& a, auto& b, auto& sum) KACHEL_INLINE_LAMBDA { warp_loop<C>(a, b, sum, work.steps); });
      if constexpr (C.persistent) sync_shared(kThreads);  // the next tile's stages replace these, and the sums
    });
    epilogue.finish();
  }

  static KACHEL_DEVICE void prefetch_weights(const Block& block) {
    const int steps = block.arguments.schedule.prefetched_steps;
    if (steps == 0 || block.role.warp != 1) return;
    PackedFeed<C>(block.arguments, block.scheduler.first_work(), block.role).prefetch(steps);
  }

  static KACHEL_DEVICE void run_specialised(const Block& block) {
    constexpr Threads kAll = detail::kThreads<C>;
    constexpr bool kHandsOver = kAll.consumer_registers > kAll.registers;
    constexpr int kWarpsOnATile = (C.unstable.ping_pong ? kAll.wave_group : kAll.consumers) / kLanes;
    if constexpr (C.preshuffle && !C.unstable.stream_k) prefetch_weights(block);
    Ring<C> ring(shared_memory() + kShared<C>.ring, block.scheduler.sharers());
    FeedA::prepare_stages(block.arguments);
    FeedB::prepare_stages(block.arguments);
    ring.initialise(kAll.all, FeedA::kArrivals + FeedB::kArrivals, kWarpsOnATile);
    if (block.role.producer_warp() >= 0) {
      if constexpr (kHandsOver) keep_registers<kAll.producer_registers>();
      produce(block, ring);
    } else {
      if constexpr (kHandsOver) claim_registers<kAll.consumer_registers>();
      consume(block, ring);
    }
  }

  static KACHEL_DEVICE void consume(const Block& block, Ring<C>& ring) {
    constexpr bool kTakesTurns = C.unstable.ping_pong;
    Writer epilogue(block.arguments, block.scheduler, block.role);
    const auto turns = block.role.turns();
    turns.start();
    u32 tiles = 0;
    block.scheduler.for_each_work([&](const Work& work) KACHEL_INLINE_LAMBDA {
      if (kTakesTurns && static_cast<int>(tiles++ % C.wave_groups) != block.role.wave_group()) {
        return ring.skip(work.steps);
      }
      compute(block, work, epilogue, [&](auto& a, auto& b, auto& sum) KACHEL_INLINE_LAMBDA {
        if constexpr (kTakesTurns) turns.wait();
        consumer_loop<C>(ring, a, b, sum, work.steps);
        if constexpr (kTakesTurns) turns.pass_on();
      });
    });
    epilogue.finish();
  }

  /// With TMA each operand has a warp of its own, so a packed weight's can fill the ring before the previous kernel
  /// ends.
  static KACHEL_DEVICE void produce(const Block& block, Ring<C>& ring) {
    const auto fill_a = [&](FeedA& a, FeedB& /*b*/, int step)
                            KACHEL_INLINE_LAMBDA { a.produce(ring, step, block.scheduler.sharers()); };
    const auto fill_b = [&](FeedA& /*a*/, auto& b, [[maybe_unused]] int step) KACHEL_INLINE_LAMBDA {
      if constexpr (FeedB::kArrivals > 0) b.produce(ring, step, block.scheduler.sharers());
    };
    const int warp = block.role.producer_warp();
    if constexpr (!C.async) {
      wait_for_previous_kernel();
      block.scheduler.for_each_work([&](const Work& work) KACHEL_INLINE_LAMBDA {
        fill_ring<false>(block, ring, work, [&](FeedA& a, FeedB& b, int step) KACHEL_INLINE_LAMBDA {
          fill_b(a, b, step);
          fill_a(a, b, step);
        });
      });
    } else if (warp == 0) {
      fill_ring_by_tma<FeedA>(block, ring, fill_a);
    } else if (warp == 1) {
      if constexpr (FeedB::kArrivals > 0) fill_ring_by_tma<FeedB>(block, ring, fill_b);
    } else if constexpr (scales_have_own_warps(C)) {
      wait_for_previous_kernel();
      block.scheduler.for_each_work([&](const Work& work) KACHEL_INLINE_LAMBDA {
        TokenScaleFeed<C>(block.arguments, work, thread_index() % (2 * kLanes)).produce(ring, work.steps);
      });
    }
  }

  template <class OwnFeed, class Fill>
  static KACHEL_DEVICE void fill_ring_by_tma(const Block& block, Ring<C>& ring, const Fill& fill) {
    constexpr bool kEarly = OwnFeed::kMayStartEarly;
    const auto prepare = [&]() KACHEL_INLINE_LAMBDA {
      if constexpr (!kEarly) {
        prefetch_tensor_map(OwnFeed::map(block.arguments));
        wait_for_previous_kernel();
      }
    };
    block.scheduler.for_each_work_in_one_lane(
        prepare, [&](const Work& work) KACHEL_INLINE_LAMBDA { fill_ring<kEarly>(block, ring, work, fill); });
  }

  template <bool Early, class Fill>
  static KACHEL_DEVICE void fill_ring(const Block& block, Ring<C>& ring, const Work& work, const Fill& fill) {
    FeedA a(block.arguments, work, block.role);
    FeedB b(block.arguments, work, block.role);
    producer_loop<C, Early && is_converted(C, Side::b)>(ring, work.steps,
                                                        [&](int step) KACHEL_INLINE_LAMBDA { fill(a, b, step); });
  }
};

/// Each block finds the product that it belongs to, and then is like any other.
template <Config C>
struct GroupedKernel : OrientedKernel<C, Fusion<>> {
  using Arguments = GroupedArguments;

  static KACHEL_DEVICE void run(const Arguments& arguments) {
    int group = 0;
    KACHEL_NO_UNROLL
    while (group + 1 < arguments.count && block_index() >= arguments.groups[group + 1].schedule.first_block) ++group;
    OrientedKernel<C, Fusion<>>::run(arguments.groups[group]);
  }
};

template <Config C>
KACHEL_CONSTEXPR Config checked_and_oriented() {
  static_assert(check_config<C>());
  static_assert(C.arch == kArch, "the Config's arch is not the one that is being compiled for");
  constexpr Config kOriented = oriented(C);
  return kOriented;
}

template <Config C, class F = Fusion<>>
using GemmKernel = Conditional<C.traits.grouped, GroupedKernel<checked_and_oriented<C>()>,
                               OrientedKernel<checked_and_oriented<C>(), F>>;

}  // namespace kachel::detail
