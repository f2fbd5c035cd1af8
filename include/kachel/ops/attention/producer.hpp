// The producers of the specialised attention kernel find the block's jobs, and load their queries, keys and values.
#pragma once

#include "kachel/ops/attention/job_order.hpp"
#include "kachel/ops/attention/rings.hpp"
#include "kachel/ops/attention/row_copy.hpp"
#include "kachel/pipeline/feed.hpp"

namespace kachel::detail {

/// Returns the first key of a step's stage. TMA is slow to fill rows with zeros, so its last step moves up over keys
/// that the step before has had, and the mask hides those.
template <AttentionConfig C>
KACHEL_DEVICE int lowest_key(const AttentionJob& job, int top) {
  return C.tma ? greater(top - C.keys, lesser(job.first, job.used_end - C.keys)) : top - C.keys;
}

/// One warp loads by TMA.
template <AttentionConfig C>
class TmaLoads {
 public:
  /// Keys before the first that the sequence uses are cut off, and read as zeros.
  struct Place {
    int sequence = 0;
    int head = 0;
    int start = 0;
    int cut = 0;
  };

  KACHEL_DEVICE explicit TmaLoads(const MappedAttentionArguments& maps) : maps_(maps) {
    if (!elect_lane()) return;
    prefetch_tensor_map(maps.q);
    prefetch_tensor_map(maps.k);
    prefetch_tensor_map(maps.v);
  }

  template <class Ring>
  KACHEL_DEVICE void queries(Ring& ring, const AttentionJob& job) const {
    rows(ring, job, maps_.q, maps_.call.q);
  }

  /// Loads the job's rows of any array that has q's shape.
  template <class Ring>
  static KACHEL_DEVICE void rows(Ring& ring, const AttentionJob& job, const TensorMap& map, const HeadArray& array) {
    load(ring, matrix_of(map, outer(array, job.sequence), job.head), job.query_row + job.query);
  }

  /// Returns where the step's values lie.
  template <class Ring>
  KACHEL_DEVICE Place keys(Ring& ring, const AttentionJob& job, int top) const {
    const int low = lowest_key<C>(job, top);
    const int cut = greater(job.used_first - low, 0);
    const Place place{job.sequence, job.kv_head, job.key_row + low + cut, cut};
    load(ring, matrix_of(maps_.k, outer(maps_.call.k, place.sequence), place.head, place.start), -place.cut);
    return place;
  }

  template <class Ring>
  KACHEL_DEVICE void values(Ring& ring, const Place& place) const {
    load(ring, matrix_of(maps_.v, outer(maps_.call.v, place.sequence), place.head, place.start), -place.cut);
  }

 private:
  static KACHEL_DEVICE int outer(const HeadArray& array, int sequence) {
    return array.outer_stride == 0 ? 0 : sequence;
  }

  template <class Ring, class Map>
  static KACHEL_DEVICE void load(Ring& ring, const Map& map, int row) {
    ring.wait_until_empty();
    if (elect_lane()) async_load_tile(ring.stage(), map, {row, 0}, ring.expect(decltype(ring.stage())::kBytes));
    ring.advance();
  }

  const MappedAttentionArguments& maps_;
};

/// A warpgroup gathers the rows.
template <AttentionConfig C>
class GatheredLoads {
  using Stages = AttentionStages<C>;
  static constexpr AttentionResources kResources = Stages::kResources;
  static constexpr int kWarps = AttentionRings<C>::kLoadingWarps;

 public:
  using Place = char*;

  KACHEL_DEVICE GatheredLoads(const AttentionArguments& arguments, int warp) : a_(arguments), warp_(warp) {}

  template <class Ring>
  KACHEL_DEVICE void queries(Ring& ring, const AttentionJob& job) const {
    using Copy =
        RowCopy<C.type, typename Stages::Queries, C.rows / kWarps, kResources.key_width, CopyPath::async, true>;
    const int first = warp_ * (C.rows / kWarps);
    char* const row = TileRow(a_, job, first + Copy::own_row()).template in<C.type>(a_.q, job);
    load<Copy, CopyPath::async>(ring, first, {row, a_.head_size});
  }

  KACHEL_DEVICE void begin(const AttentionJob& job) { look_up(job, job.top); }

  template <class Ring>
  KACHEL_DEVICE Place keys(Ring& ring, const AttentionJob& job, int top) {
    char* const key = next_.in<C.cache_type>(a_.k, a_, job);
    char* const value = next_.in<C.cache_type>(a_.v, a_, job);
    look_up(job, top - C.keys);
    load<KeyCopy<typename Stages::Keys, kResources.key_width>, kResources.path>(ring, warp_ * kKeys,
                                                                                {key, a_.head_size});
    return value;
  }

  template <class Ring>
  KACHEL_DEVICE void values(Ring& ring, Place row) const {
    load<KeyCopy<typename Stages::Values, kResources.value_width>, kResources.path>(ring, warp_ * kKeys,
                                                                                    {row, a_.value_size});
  }

 private:
  static constexpr int kKeys = C.keys / kWarps;

  template <class Stage, int Width>
  using KeyCopy = RowCopy<C.cache_type, Stage, kKeys, Width, kResources.path, true>;

  /// Pages are looked up a step ahead.
  KACHEL_DEVICE void look_up(const AttentionJob& job, int top) {
    next_ =
        KeyRow(a_, job, top - C.keys + warp_ * kKeys + KeyCopy<typename Stages::Keys, kResources.key_width>::own_row());
  }

  template <class Copy, CopyPath Path, class Ring>
  static KACHEL_DEVICE void load(Ring& ring, int first_row, const typename Copy::Source& source) {
    ring.wait_until_empty();
    Copy().fetch(ring.stage(), first_row, source);
    Path == CopyPath::async ? ring.filled_by_async_loads() : ring.filled();
    ring.advance();
  }

  const AttentionArguments& a_;
  int warp_;
  KeyRow next_;
};

/// One warp finds the block's jobs, and passes them to all the others.
template <AttentionConfig C>
class JobScheduler {
 public:
  KACHEL_DEVICE JobScheduler(const AttentionArguments& arguments, const JobRing<C>& ring)
      : order_(arguments), ring_(ring) {}

  /// Passes on the jobs of the next few turns, which its lanes work out side by side. Returns how many those are. The
  /// last of all has no steps.
  KACHEL_DEVICE int publish() {
    const AttentionJob job = order_.at(turn_ + lane_index() % kTurns);
    turn_ += kTurns;
    int count = 0;
    KACHEL_NO_UNROLL
    for (int lane = 0; lane < kTurns && !has_ended_; ++lane) {
      if (from_lane(job.queries, lane) == 0) continue;
      ring_.wait_until_empty();
      if (lane_index() == lane) ring_.write(job);
      ring_.advance();
      has_ended_ = from_lane(job.steps, lane) == 0;
      ++count;
    }
    return count;
  }

  KACHEL_DEVICE bool is_running() const { return !has_ended_; }

 private:
  /// The rest of the ring is for the jobs that have begun.
  static constexpr int kTurns = AttentionResources::kJobStages / 2;

  JobOrder<C> order_;
  JobRing<C> ring_;
  int turn_ = 0;
  bool has_ended_ = false;
};

template <AttentionConfig C>
KACHEL_DEVICE void schedule_all_jobs(const AttentionArguments& arguments, const JobRing<C>& ring) {
  if (arguments.has_lengths()) wait_for_previous_kernel();
  JobScheduler<C> scheduler(arguments, ring);
  while (scheduler.is_running()) scheduler.publish();
}

/// Values follow their keys by one step, as the consumers use them, also from one job to the next.
template <AttentionConfig C, class Loads, class BeforeJob>
KACHEL_DEVICE void load_jobs(Loads& loads, AttentionRings<C>& rings, const BeforeJob& before_job) {
  // A single stage of queries is in use until the last job's last scores, so the loads that need not wait go first.
  constexpr bool kQueriesFirst = C.query_stages > 1 || C.query_in_registers;
  typename Loads::Place pending{};
  bool is_pending = false;
  for (;;) {
    before_job();
    const AttentionJob job = rings.jobs.take();
    if (job.steps == 0) break;
    if constexpr (!C.tma) loads.begin(job);
    if (kQueriesFirst) loads.queries(rings.queries, job);
    KACHEL_NO_UNROLL
    for (int step = 0; step < job.steps; ++step) {
      const auto place = loads.keys(rings.keys, job, job.top - step * C.keys);
      if (is_pending) loads.values(rings.values, pending);
      if (!kQueriesFirst && step == 0) loads.queries(rings.queries, job);
      pending = place;
      is_pending = true;
    }
  }
  if (is_pending) loads.values(rings.values, pending);
}

/// TMA needs only one warp, so there the scheduler has one to itself and runs ahead.
template <AttentionConfig C>
KACHEL_DEVICE void produce_attention(const MappedAttentionArguments& arguments, AttentionRings<C>& rings, int warp) {
  constexpr int kScheduler = 3;
  if constexpr (C.tma) {
    if (warp == 0) {
      const TmaLoads<C> loads(arguments);
      follow_previous_kernel();
      load_jobs(loads, rings, []() KACHEL_INLINE_LAMBDA {});
    } else if (warp == kScheduler) {
      schedule_all_jobs(arguments.call, rings.jobs);
    }
  } else {
    follow_previous_kernel();
    JobScheduler<C> scheduler(arguments.call, rings.jobs);
    GatheredLoads<C> loads(arguments.call, warp);
    int ahead = 0;
    load_jobs(loads, rings, [&]() KACHEL_INLINE_LAMBDA {
      while (warp == kScheduler && ahead == 0) ahead = scheduler.publish();
      --ahead;
    });
    commit_async_loads();
    wait_async_loads<0>();
  }
}

}  // namespace kachel::detail
