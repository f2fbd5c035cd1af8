// Threads, blocks and kernels wait for each other through these barriers.
#pragma once

#include "kachel/tile/async.hpp"

namespace kachel {

/// Waits for `threads` threads, in whole warps. Groups that wait at the same time need different ids, from 0 to 15.
KACHEL_DEVICE void sync_threads(int threads, int id = 0) { detail::arch::sync_threads(id, threads); }

/// This barrier is like sync_threads, but orders only shared memory. On AMD, loads and stores stay in flight across it.
KACHEL_DEVICE void sync_shared(int threads, int id = 0) { detail::arch::sync_shared(id, threads); }

KACHEL_DEVICE void sync_warp() { detail::arch::sync_warp(); }

namespace detail {

/// Waits for the cluster's threads that have not ended. It orders accesses to shared memory, but not to global.
KACHEL_DEVICE void sync_cluster() {
  arch::cluster_arrive();
  arch::cluster_wait();
}

/// These two halves of a cluster barrier keep a block alive while others still read its shared memory. They wait for
/// no write, and for no arrival at another block's mbarrier.
KACHEL_DEVICE void done_with_other_blocks() { arch::cluster_arrive_relaxed(); }
KACHEL_DEVICE void wait_until_others_are_done() { arch::cluster_wait(); }

}  // namespace detail

/// Under programmatic dependent launch, a thread calls wait_for_previous_kernel before it writes global memory, or
/// reads what an earlier kernel may be writing. On targets without such launches both functions are empty.
KACHEL_DEVICE void let_next_kernel_start() {
  if constexpr (kArch == Arch::sm90) detail::arch::let_next_kernel_start();
}

KACHEL_DEVICE void wait_for_previous_kernel() {
  if constexpr (kArch == Arch::sm90) detail::arch::wait_for_previous_kernel();
}

/// Returns true in one lane of the warp, all of which must call it.
KACHEL_DEVICE bool elect_lane() { return detail::arch::elect_lane(); }

/// Tracks one thread's position in a ring of shared-memory stages that producers fill and consumer warps drain. Each
/// stage has a `full` and an `empty` mbarrier. With a multicast, a stage is empty once all the blocks that share it
/// have drained it.
template <int Stages, int Blocks = 1>
class StageRing {
 public:
  static constexpr int kBytes = 2 * Stages * 8;

  KACHEL_DEVICE explicit StageRing(SharedAddress barriers, Multicast<Blocks> sharers = {})
      : barriers_(barriers), first_rank_(sharers.first_rank) {}

  /// All `threads` threads of the block call this once. `arrivals` calls of expect() or filled() make a stage full.
  KACHEL_DEVICE void initialise(int threads, int arrivals, int consumer_warps) const {
    set_up(arrivals, consumer_warps, detail::arch::thread_index());
    if constexpr (Blocks > 1) {
      detail::sync_cluster();
    } else {
      sync_threads(threads);
    }
  }

  /// This is initialise() without its barrier, which several rings can share. The threads from 0 to Stages - 1 act.
  KACHEL_DEVICE void set_up(int arrivals, int consumer_warps, int thread) const {
    if (!detail::below(thread, Stages)) return;
    detail::arch::barrier_init(full(thread), arrivals);
    detail::arch::barrier_init(empty(thread), consumer_warps * Blocks);
    detail::arch::fence_barrier_init();
  }

  KACHEL_DEVICE int slot() const { return slot_; }

  KACHEL_DEVICE void advance() {
    if (++slot_ == Stages) {
      slot_ = 0;
      phase_ ^= 1;
    }
  }

  /// Skips stages that others drain. The caller must not then wait for one that is more than a phase ahead of them.
  KACHEL_DEVICE void skip(int stages) {
    const u32 ahead = slot_ + stages;
    slot_ = static_cast<int>(ahead % Stages);
    phase_ ^= static_cast<int>(ahead / Stages % 2);
  }

  KACHEL_DEVICE void wait_until_empty() const { detail::arch::barrier_wait(empty(slot_), phase_ ^ 1); }

  /// With a multicast, one producer calls this after its last load, and the consumers release every stage. An arrival
  /// from another block can wait behind that block's stores, and ends the launch if it then finds this block gone.
  KACHEL_DEVICE void wait_until_drained() {
    KACHEL_NO_UNROLL
    for (int stage = 0; stage < Stages; ++stage) {
      wait_until_empty();
      advance();
    }
  }

  /// Arrives, and announces asynchronous loads of this many bytes. Returns the barrier to give them.
  KACHEL_DEVICE SharedAddress expect(int bytes) const {
    detail::arch::barrier_arrive_and_expect(full(slot_), bytes);
    return full(slot_);
  }

  /// Arrives after this thread's ordinary stores to the stage.
  KACHEL_DEVICE void filled() const {
    publish_to_async_units();
    detail::arch::barrier_arrive(full(slot_));
  }

  /// This is filled() without the proxy fence, for stores that neither TMA nor wgmma will read.
  KACHEL_DEVICE void filled_for_threads() const { detail::arch::barrier_arrive(full(slot_)); }

  /// Arrives when this thread's earlier copies by cp.async have landed. A consumer calls publish_to_async_units()
  /// between its wait and a wgmma that reads them.
  KACHEL_DEVICE void filled_by_async_loads() const { detail::arch::arrive_after_async_loads(full(slot_)); }

  KACHEL_DEVICE void wait_until_full() const { detail::arch::barrier_wait(full(slot_), phase_); }

  /// Hands back the stage before the current one. The whole warp calls it, when all its lanes have read that stage.
  /// It does not wait for loads in flight, which TMA can overtake, so use their values first, or fence them.
  KACHEL_DEVICE void release_previous() const {
    const SharedAddress barrier = empty(slot_ == 0 ? Stages - 1 : slot_ - 1);
    const int lane = lane_index();
    if (lane >= Blocks) return;
    if constexpr (Blocks > 1) {
      detail::arch::barrier_arrive(detail::arch::in_block(barrier, first_rank_ + lane));
    } else {
      detail::arch::barrier_arrive(barrier);
    }
  }

 private:
  KACHEL_DEVICE SharedAddress full(int slot) const { return barriers_ + 8 * slot; }
  KACHEL_DEVICE SharedAddress empty(int slot) const { return barriers_ + 8 * (Stages + slot); }

  SharedAddress barriers_;
  int first_rank_;
  int slot_ = 0;
  int phase_ = 0;
};

namespace detail {

/// A warpgroup gives up all but Registers registers a thread (setmaxnreg), so that others of its block can claim more.
template <int Registers>
KACHEL_DEVICE void keep_registers() {
  arch::shrink_registers<Registers>();
}

template <int Registers>
KACHEL_DEVICE void claim_registers() {
  arch::grow_registers<Registers>();
}

}  // namespace detail
}  // namespace kachel
