// Stages are buffers in shared memory that hold the tiles of successive steps, in rotation.
#pragma once

#include "kachel/pipeline/shared_plan.hpp"
#include "kachel/tile/sync.hpp"

namespace kachel {

/// Returns one of the buffers as a SharedView or a SharedPackedView.
template <class View, SharedBuffers Buffers>
KACHEL_DEVICE View stage_at(int slot) {
  static_assert(View::kBytes <= Buffers.bytes, "a stage's view must fit its buffer");
  constexpr SharedBuffers kBuffers = Buffers;
  return View(shared_memory() + kBuffers.at(slot));
}

/// This StageRing owns its stages, and carries a stream of tiles of one kind. It needs sm90.
template <class View, SharedBuffers Stages, int Blocks = 1>
class TileRing : public StageRing<Stages.count, Blocks> {
 public:
  KACHEL_DEVICE explicit TileRing(SharedAddress barriers, Multicast<Blocks> sharers = {})
      : StageRing<Stages.count, Blocks>(barriers, sharers), sharers_(sharers) {}

  /// Fills the next stage by TMA, once it is empty. One thread calls it, which is one arrival.
  template <class Map>
  KACHEL_DEVICE void load(const Map& map, Coord origin) {
    this->wait_until_empty();
    async_load_tile(stage(), map, origin, this->expect(View::kBytes), sharers_);
    this->advance();
  }

  /// Fills the next stage by cp.async, once it is empty. Each thread of the distribution calls it, and is one arrival.
  template <class Source, Distribution D>
  KACHEL_DEVICE void load(const Window<Source, D>& from, int thread) {
    static_assert(Blocks == 1, "only TMA can multicast");
    this->wait_until_empty();
    async_load_tile(make_window<D>(stage(), {}, thread), from);
    this->filled_by_async_loads();
    this->advance();
  }

  /// Returns the next stage to a consumer, once it is full. release_previous() hands it back.
  KACHEL_DEVICE View acquire() {
    this->wait_until_full();
    const View full = stage();
    this->advance();
    return full;
  }

  /// Returns the stage at which the ring stands, for a caller that waits and advances by itself.
  KACHEL_DEVICE View stage() const { return stage_at<View, Stages>(this->slot()); }

 private:
  Multicast<Blocks> sharers_;
};

}  // namespace kachel
