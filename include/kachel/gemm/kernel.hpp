// The GEMM kernel joins a tile scheduler, a main loop and an epilogue.
#pragma once

#include "kachel/gemm/buffered_epilogue.hpp"
#include "kachel/gemm/config_error.hpp"
#include "kachel/gemm/partial_tiles.hpp"
#include "kachel/gemm/producers.hpp"
#include "kachel/gemm/reducing_epilogue.hpp"

namespace kachel::detail {

/// F is a Fusion.
template <Config C, class F, Forms Of>
struct OrientedKernel {
  using Arguments = Conditional<has_descriptors(C) || has_patches(C), DescribedArguments,
                                Conditional<has_layer_arguments(C), LayerArguments, typename F::Arguments>>;
  static constexpr int kThreads = detail::kThreads<C>.all;
  static constexpr int kBlocksPerSm = C.unstable.blocks_per_sm;

  static KACHEL_DEVICE void run(const GemmArguments& arguments) {
    const OwnBlock block{arguments, Scheduler<C>(arguments)};
    if constexpr (C.traits.experts) {
      if (arguments.clears_rest) clear_rest(block);
    }
    if (block.scheduler.idle()) return;
    if constexpr (is_specialised(C)) {
      run_specialised(block);
    } else {
      run_warp_loop(block);
    }
  }

 private:
  using OwnBlock = Block<C, F, Of>;
  using Sums = typename Accumulator<C>::Sums;
  /// Both epilogues transpose the tile in shared memory, so that the stores to global memory are wide.
  using Epilogue = Conditional<C.unstable.store_buffers == 0, ReducingEpilogue<C, typename F::C>,
                               BufferedEpilogue<C, typename F::C>>;

  static KACHEL_DEVICE void clear_rest(const OwnBlock& block) {
    constexpr u8 kVectorBytes = C.traits.c_in_fours && C.traits.c_row_major ? bits_of(C.c) / 2 : 0;
    clear_columns<kThreads>(block.template sink<Access{kVectorBytes, Axis::row}>({}), block.scheduler.end_of_rows());
  }

  static KACHEL_DEVICE void start_small_steps([[maybe_unused]] const OwnBlock& block,
                                              [[maybe_unused]] const Work& work) {
    if constexpr (C.traits.tail != Tail::none) TailOf<C>::prefetch(of_layer(block.arguments));
    if constexpr (has_small_steps(C.traits)) {
      if constexpr (is_specialised(C)) follow_previous_kernel();
      TokenTable<C>::fill(of_layer(block.arguments), work);
    }
  }

  /// The next product cannot load before it knows its expert, and the memory would idle until then. So this expert's
  /// tiles along N share out a prefetch.
  static KACHEL_DEVICE void prefetch_next_product(const OwnBlock& block, const Work& work) {
    if (thread_index() >= kPartCount || block.scheduler.split_index() != 0) return;
    const NextPart& next = of_layer(block.arguments).next[thread_index()];
    const int each = round_up(ceil_div(next.bytes, block.arguments.schedule.jobs_across), 128);
    const int first = work.n / C.tile.n * each;
    prefetch_bytes<true>(next.data + work.batch * next.expert_stride + first, lesser(each, next.bytes - first));
  }

  static KACHEL_DEVICE void write(const OwnBlock& block, const Work& work, Epilogue& epilogue, Sums& sums) {
    if constexpr (gathers_rows(C)) prefetch_next_product(block, work);
    if constexpr (C.unstable.stream_k) {
      if (work.is_partial()) return PartialTiles<C>::store(block.arguments, work, sums);
      PartialTiles<C>::add_up(block.arguments, work, sums);
    }
    epilogue.write(sums, work, block.template sink<Epilogue::kAccess>(work));
  }

  static KACHEL_DEVICE void run_warp_loop(const OwnBlock& block) {
    if constexpr (OwnBlock::kGathers) wait_for_previous_kernel();
    Epilogue epilogue(block.arguments, block.scheduler, block.role);
    block.scheduler.for_each_work([&](const Work& work) KACHEL_INLINE_LAMBDA {
      auto a = block.template feed<Side::a>(work);
      auto b = block.template feed<Side::b>(work);
      Accumulator<C> sum(block.role);
      warp_loop<C>(a, b, sum, work.steps, [&]() KACHEL_INLINE_LAMBDA { start_small_steps(block, work); });
      write(block, work, epilogue, sum.sums());
      if constexpr (C.persistent) sync_shared(kThreads);  // The next tile's stages overwrite the epilogue's sums.
    });
    epilogue.finish();
  }

  static KACHEL_DEVICE void prefetch_weights(const OwnBlock& block) {
    const int steps = block.arguments.schedule.prefetched_steps;
    if (steps == 0 || block.role.warp != 1) return;
    PackedFeed<C>(block.arguments, block.scheduler.first_work(), block.role).prefetch(steps);
  }

  static KACHEL_DEVICE void run_specialised(const OwnBlock& block) {
    constexpr WarpSplit kSplit = detail::kThreads<C>;
    if constexpr (C.preshuffle && !C.unstable.stream_k) prefetch_weights(block);
    Ring<C> ring(shared_memory() + kShared<C>.ring, block.scheduler.sharers());
    set_up_ring<C>(block, ring);
    specialise_warps<kSplit>([&](int warp) KACHEL_INLINE_LAMBDA { produce<C>(block, ring, warp); },
                             [&]() KACHEL_INLINE_LAMBDA { consume(block, ring); }, block.role.warp);
  }

  static KACHEL_DEVICE void consume(const OwnBlock& block, Ring<C>& ring) {
    constexpr bool kPingPong = C.unstable.ping_pong;
    Epilogue epilogue(block.arguments, block.scheduler, block.role);
    const auto ping_pong = block.role.ping_pong();
    ping_pong.start();
    u32 tiles = 0;
    block.scheduler.for_each_work([&](const Work& work) KACHEL_INLINE_LAMBDA {
      if (kPingPong && static_cast<int>(tiles++ % C.wave_groups) != block.role.wave_group())
        return ring.skip(work.steps);
      start_small_steps(block, work);
      const auto a = block.template stages<Side::a>(work);
      const auto b = block.template stages<Side::b>(work);
      if constexpr (C.unstable.serial_segments) {
        Sums sums = sum_of_segments<C>(ring, a, b, block.role, work.steps, block.arguments.schedule.segment_steps);
        write(block, work, epilogue, sums);
      } else {
        Accumulator<C> sum(block.role);
        if constexpr (kPingPong) ping_pong.wait();
        consumer_loop<C>(ring, a, b, sum, work.steps);
        if constexpr (kPingPong) ping_pong.pass_on();
        write(block, work, epilogue, sum.sums());
      }
    });
    epilogue.finish();
  }
};

/// Each block finds the product that it belongs to, and then runs the ordinary kernel on it.
template <Config C>
struct GroupedKernel : OrientedKernel<C, Fusion<>, Forms{}> {
  using Arguments = GroupedArguments;

  static KACHEL_DEVICE void run(const Arguments& arguments) {
    int group = 0;
    KACHEL_NO_UNROLL
    while (group + 1 < arguments.count && block_index() >= arguments.groups[group + 1].schedule.first_block) ++group;
    OrientedKernel<C, Fusion<>, Forms{}>::run(arguments.groups[group]);
  }
};

template <Config C>
KACHEL_CONSTEXPR Config checked_and_oriented() {
  static_assert(check_config<C>());
  static_assert(C.arch == kArch, "the Config's arch is not the one that is being compiled for");
  constexpr Config kOriented = oriented(C);
  return kOriented;
}

/// nvcc spells a kernel's type in host code, and cannot spell a parameter of class type that is passed on as it is.
template <Forms Of>
KACHEL_CONSTEXPR Forms copy_of() {
  return {Of.a, Of.b, Of.c};
}

template <Config C, class F = Fusion<>, Forms Of = Forms{}>
using GemmKernel = Conditional<C.traits.grouped, GroupedKernel<checked_and_oriented<C>()>,
                               OrientedKernel<checked_and_oriented<C>(), F, copy_of<Of>()>>;

}  // namespace kachel::detail
