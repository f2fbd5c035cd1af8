// What the main loops call on an operand's feed. A feed has a ring in shared memory or one in registers, and leaves the
// other ring's calls as they are here.
#pragma once

#include "kachel/gemm/scheduler.hpp"
#include "kachel/tile/dequantize.hpp"
#include "kachel/tile/mma.hpp"

namespace kachel::detail {

/// Where a step's data lies: a ring of registers needs a constant index, one in shared memory does not.
struct Slot {
  int registers = 0;
  int shared = 0;
};

/// What a feed's scales(slot) gives, if it has none to apply to the sums. In those that do, along<Line>(first, k) takes
/// the ones at `k` of the step for the operand's rows from `first` on, which the threads hold as in Line. at() counts
/// from this thread's first of them.
struct Unscaled {
  template <Distribution Line>
  static KACHEL_DEVICE Unscaled along(int /*first*/, int /*k*/) {
    return {};
  }
  static KACHEL_DEVICE float at(int /*row*/) { return 1; }
};

/// Calls body(step % Turns, step). Once unrolled, the first argument is a constant: a register ring with a run-time
/// index would live in local memory.
template <int Turns, class Body>
KACHEL_DEVICE void for_each_step(int steps, const Body& body) {
  KACHEL_NO_UNROLL
  for (int first = 0; first < steps; first += Turns) {
    KACHEL_UNROLL
    for (int turn = 0; turn < Turns; ++turn) {
      if (first + turn >= steps) return;
      body(turn, first + turn);
    }
  }
}

/// The same with a loop that has no way out in its middle, where AMD's compiler would lose count of the loads in flight
/// and wait for all. The steps that make no whole round follow it, and get `true` as a third argument.
template <int Turns, class Body>
KACHEL_DEVICE void for_each_step_in_rounds(int steps, const Body& body) {
  int first = 0;
  KACHEL_NO_UNROLL
  for (; first + Turns <= steps; first += Turns) {
    KACHEL_UNROLL
    for (int turn = 0; turn < Turns; ++turn) body(turn, first + turn);
  }
  KACHEL_UNROLL
  for (int turn = 0; turn < Turns - 1; ++turn) {
    if (first + turn >= steps) return;
    body(turn, first + turn, true);
  }
}

/// How many load instructions a wave is sure to issue in a feed's fetch() and refill(), for waits that count them.
struct LoadCounts {
  int fetch = 0;
  int refill = 0;
};

struct Feed {
  static KACHEL_DEVICE void prepare_stages(const GemmArguments& /*arguments*/) {}

  // The ring in shared memory, in the warp loop.
  static KACHEL_DEVICE void fetch(int /*slot*/) {}
  static KACHEL_DEVICE void deliver(int /*slot*/) {}

  // The ring in registers, in both loops.
  static KACHEL_DEVICE void fill_registers() {}
  static KACHEL_DEVICE void refill(int /*slot*/, int /*step*/) {}
};

/// One thread's share of a copy from global memory to a stage, among Threads threads. Load and Store differ where the
/// data turns in registers.
template <bool Async, int Threads, Type T, Distribution Load, Distribution Store>
class StageCopy {
 public:
  KACHEL_DEVICE explicit StageCopy(int thread) : thread_(thread) {}

  template <class View>
  KACHEL_DEVICE auto window(const View& source, Coord origin) const {
    return make_window<Load>(source, origin, thread_);
  }

  /// Starts the loads. Without Async they end in registers, by load(tile, from), until deliver().
  template <class Stage, class From, class Loader>
  KACHEL_DEVICE void fetch(const Stage& stage, Coord origin, const From& from, const Loader& load) {
    if (!copies()) return;
    if constexpr (Async) {
      async_load_tile(make_window<Store>(stage, origin, thread_), from);
    } else {
      load(passing_, from);
    }
  }

  template <class Stage, class From>
  KACHEL_DEVICE void fetch(const Stage& stage, Coord origin, const From& from) {
    fetch(stage, origin, from, [](auto& tile, const From& window) KACHEL_INLINE_LAMBDA { load_tile(tile, window); });
  }

  /// Call it as late as possible after fetch(), and before the barrier that hands the stage over.
  template <class Stage>
  KACHEL_DEVICE void deliver(const Stage& stage, Coord origin) const {
    if constexpr (!Async) {
      if (copies()) store_tile(make_window<Store>(stage, origin, thread_), rearranged<Store>(passing_));
    }
  }

 private:
  static constexpr int kBusy = Load.threads();

  KACHEL_DEVICE bool copies() const { return kBusy == Threads || thread_ < kBusy; }

  int thread_;
  Tile<T, Async ? Distribution{} : Load> passing_;
};

}  // namespace kachel::detail
