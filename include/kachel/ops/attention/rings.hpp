// What passes from the producers of the specialised attention kernel to its consumers.
#pragma once

#include "kachel/ops/attention/job.hpp"
#include "kachel/ops/attention/stages.hpp"

namespace kachel::detail {

/// A job in shared memory is one row of integers.
struct JobWords {
  static constexpr int kCount = sizeof(AttentionJob) / 4;
  static constexpr Distribution kAll = Distribution{}.repeat(Axis::col, kCount);

  static KACHEL_DEVICE auto window(SharedAddress address) {
    return make_window<kAll>(SharedView<Type::int32, Layout::strided(1, kCount, kCount)>(address), {}, 0);
  }

  u32 at[kCount];
};

/// The compiler drops the loads of the members that are not used.
KACHEL_DEVICE AttentionJob read_job(SharedAddress address) {
  const auto tile = loaded<JobWords::kAll>(JobWords::window(address));
  JobWords words;
  KACHEL_UNROLL
  for (int i = 0; i < JobWords::kCount; ++i) words.at[i] = tile.code(i);
  return bit_cast<AttentionJob>(words);
}

template <AttentionConfig C>
struct JobRing : StageRing<AttentionResources::kJobStages> {
  using StageRing::StageRing;

  KACHEL_DEVICE SharedAddress address() const {
    constexpr SharedBuffers kJobs = AttentionStages<C>::kResources.jobs;
    return shared_memory() + kJobs.at(slot());
  }

  /// A producer warp takes the next job, and hands its stage back at once.
  KACHEL_DEVICE AttentionJob take() {
    wait_until_full();
    const AttentionJob job = read_job(address());
    sync_warp();
    advance();
    release_previous();
    return job;
  }

  /// One thread calls it, which fills the stage.
  KACHEL_DEVICE void write(const AttentionJob& job) const {
    const auto words = bit_cast<JobWords>(job);
    Tile<Type::int32, JobWords::kAll> tile;
    KACHEL_UNROLL
    for (int i = 0; i < JobWords::kCount; ++i) tile.set_code(i, words.at[i]);
    store_tile(JobWords::window(address()), tile);
    filled_for_threads();
  }
};

template <AttentionConfig C>
struct AttentionRings {
  using Stages = AttentionStages<C>;
  static constexpr AttentionResources kResources = Stages::kResources;
  static constexpr int kLoadingWarps = !C.tma ? 4 : C.is_transposed() ? 2 : 1;
  static constexpr int kConsumerWarps = C.rows / kWarpRows;
  static constexpr int kQueryBarriers = AttentionResources::kJobStages;
  static constexpr int kKeyBarriers = kQueryBarriers + C.query_stages;

  JobRing<C> jobs{barriers<0>()};
  TileRing<typename Stages::Queries, kResources.queries> queries{barriers<kQueryBarriers>()};
  TileRing<typename Stages::Keys, kResources.keys> keys{barriers<kKeyBarriers>()};
  TileRing<typename Stages::Values, kResources.values> values{barriers<kKeyBarriers + C.stages>()};

  /// Each ring has a warp of its own for that, as a call can be as short as a few of these set-ups.
  KACHEL_DEVICE void initialise() const {
    constexpr int kArrivals = C.tma ? 1 : kLoadingWarps * kLanes;
    jobs.set_up(1, kConsumerWarps + kLoadingWarps, thread_index());
    queries.set_up(kArrivals, kConsumerWarps, thread_index() - kLanes);
    keys.set_up(kArrivals, kConsumerWarps, thread_index() - 2 * kLanes);
    values.set_up(kArrivals, kConsumerWarps, thread_index() - 3 * kLanes);
    sync_threads(kResources.threads);
  }

 protected:
  template <int Stage>
  static KACHEL_DEVICE SharedAddress barriers() {
    constexpr int kOffset = kResources.barriers.at(Stage);
    return shared_memory() + kOffset;
  }
};

}  // namespace kachel::detail
