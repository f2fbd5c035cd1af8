// A feed brings one operand to a main loop, step by step. It has a ring of stages in shared memory, or one in
// registers.
#pragma once

#include "kachel/tile/sync.hpp"

namespace kachel::detail {

/// Says where a step's data lies. A ring of registers needs a constant index, and one in shared memory does not.
struct Slot {
  int registers = 0;
  int shared = 0;
};

/// A wave always issues this many load instructions in a feed's fetch() and refill(). AMD's waits count them.
struct LoadCounts {
  int fetch = 0;
  int refill = 0;
};

/// A feed overrides the calls for its kind of ring, and inherits the others as no-ops.
struct Feed {
  /// The feed reads only what no running kernel writes, so its loads may precede the wait for the previous kernel.
  static constexpr bool kMayStartEarly = false;

  /// Starts the loads of the next step into a stage.
  static KACHEL_DEVICE void fetch(int /*slot*/) {}
  /// Stores what fetch() has left in registers. It comes as late as possible, but before the stage's barrier.
  static KACHEL_DEVICE void deliver(int /*slot*/) {}

  /// Starts the loads of the first steps into the ring of registers.
  static KACHEL_DEVICE void fill_registers() {}
  /// Starts the loads of a step into registers whose last contents have been used. Steps come in order.
  static KACHEL_DEVICE void refill(int /*slot*/, int /*step*/) {}
};

/// Ends the prologue of a programmatic dependent launch, in which a kernel may only read packed weights. The next
/// kernel starts no sooner: with three in flight, the blocks of the third crowd onto the few SMs that have room, and
/// then run at half speed.
KACHEL_DEVICE void follow_previous_kernel() {
  wait_for_previous_kernel();
  let_next_kernel_start();
}

/// Calls body(step % RegisterStages, step). Once the loop is unrolled the first argument is a constant, without which
/// a ring of registers would live in local memory.
template <int RegisterStages, class Body>
KACHEL_DEVICE void for_each_step(int steps, const Body& body) {
  KACHEL_NO_UNROLL
  for (int first = 0; first < steps; first += RegisterStages) {
    KACHEL_UNROLL
    for (int slot = 0; slot < RegisterStages; ++slot) {
      if (first + slot >= steps) return;
      body(slot, first + slot);
    }
  }
}

/// This is one thread's share of a copy that Threads threads make from global memory to a stage. Load and Store differ
/// where the data is transposed in registers.
template <bool Async, int Threads, Type T, Distribution Load, Distribution Store>
class StageCopy {
 public:
  KACHEL_DEVICE explicit StageCopy(int thread) : thread_(thread) {}

  template <class View>
  KACHEL_DEVICE auto window(const View& source, Coord origin) const {
    return make_window<Load>(source, origin, thread_);
  }

  /// Starts the loads. Without Async, load(tile, from) brings them into registers, where they stay until deliver().
  template <class Stage, class From, class Loader>
  KACHEL_DEVICE void fetch(const Stage& stage, const From& from, const Loader& load) {
    if (!copies()) return;
    if constexpr (Async) {
      async_load_tile(make_window<Store>(stage, {}, thread_), from);
    } else {
      load(staging_, from);
    }
  }

  template <class Stage, class From>
  KACHEL_DEVICE void fetch(const Stage& stage, const From& from) {
    fetch(stage, from, [](auto& tile, const From& window) KACHEL_INLINE_LAMBDA { load_tile(tile, window); });
  }

  template <class Stage>
  KACHEL_DEVICE void deliver(const Stage& stage) const {
    if constexpr (!Async) {
      if (copies()) store_tile(make_window<Store>(stage, {}, thread_), rearranged<Store>(staging_));
    }
  }

 private:
  static constexpr int kActiveThreads = Load.threads();

  KACHEL_DEVICE bool copies() const { return kActiveThreads == Threads || thread_ < kActiveThreads; }

  int thread_;
  Tile<T, Async ? Distribution{} : Load> staging_;
};

}  // namespace kachel::detail
