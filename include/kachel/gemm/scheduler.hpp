// The tile scheduler says which tiles of C, and which steps along K, are this block's.
#pragma once

#include "kachel/gemm/experts.hpp"
#include "kachel/gemm/layer_arguments.hpp"
#include "kachel/gemm/resources.hpp"
#include "kachel/pipeline/ping_pong.hpp"

namespace kachel::detail {

/// A Work is a tile of C, given by its first row and column, and a range along K.
struct Work {
  int m = 0;
  int n = 0;
  int k = 0;
  int steps = 0;
  int batch = 0;      ///< With experts, this is the expert.
  int first_row = 0;  ///< An expert's tile writes only `rows` rows, from this one on.
  int rows = 0;
  int first_partial = -1;  ///< Under stream-K the sums go into this partial tile, or it is the first to add up.
  int partials = 0;        ///< This many partial tiles are to be added up.

  KACHEL_DEVICE bool is_partial() const { return first_partial >= 0 && partials == 0; }
  KACHEL_DEVICE int first(Side side) const { return side == Side::a ? m : n; }

  /// Whether the expert owns any of `count` rows, from the tile's row `from` on.
  KACHEL_DEVICE bool writes_any(int from, int count) const {
    return m + from < first_row + rows && m + from + count > first_row;
  }

  template <Type T>
  KACHEL_DEVICE StridedArray array_of(const StridedBatch& matrices) const {
    return in_batch<T>(matrices.array, matrices.batch_stride, batch);
  }

  /// Returns the index for a tensor map, which has only one matrix if the whole batch shares it.
  KACHEL_DEVICE int index_in(const StridedBatch& matrices) const { return matrices.batch_stride == 0 ? 0 : batch; }
};

/// A cluster has split x multicast blocks, and the blocks of one multicast have neighbouring ranks.
template <Config C>
class Scheduler {
 public:
  static constexpr int kMulticast = C.unstable.multicast;

  /// Whole warps must construct it.
  KACHEL_DEVICE explicit Scheduler(const GemmArguments& arguments)
      : schedule_(arguments.schedule), stream_(arguments.stream) {
    if constexpr (kExperts) {
      wait_for_previous_kernel();
      if constexpr (C.traits.routing == Routing::by_id) {
        found_ = look_up_id(of_layer(arguments).routes);
      } else {
        found_ = find_experts(arguments);
      }
      if constexpr (!C.persistent) found_ = in_lane(found_, 0);
    }
  }

  /// The grid has blocks for the most tiles that the experts could need, so some have none. All blocks of a cluster get
  /// the same answer.
  KACHEL_DEVICE bool idle() const { return kExperts && first_work().rows == 0; }

  /// Returns the row of A at which the last expert's rows end.
  KACHEL_DEVICE int end_of_rows() const { return end_of_rows_; }

  KACHEL_DEVICE int splits() const { return kCanSplit ? schedule_.split : 1; }
  /// Returns which split of K this block sums.
  KACHEL_DEVICE int split_index() const { return static_cast<int>(block() / kMulticast % splits()); }
  /// Returns the cluster rank of the block that has the given split of the same tile.
  KACHEL_DEVICE int rank_of(int split) const { return split * kMulticast + static_cast<int>(block() % kMulticast); }

  KACHEL_DEVICE Multicast<kMulticast> sharers() const {
    return {split_index() * kMulticast, static_cast<int>(block() % kMulticast)};
  }

  /// Stream-K kernels must not call this.
  KACHEL_DEVICE Work first_work() const {
    if constexpr (kExperts) return with_steps(C.persistent ? in_lane(found_, 0) : found_);
    return work_of(cluster());
  }

  /// Calls body(work) for each of this block's tiles. Whole warps call it.
  template <class Body>
  KACHEL_DEVICE void for_each_work(const Body& body) const {
    if constexpr (C.unstable.stream_k) {
      const int whole = stream_.finishing ? 0 : static_cast<int>(stream_.whole_jobs / clusters());
      KACHEL_NO_UNROLL
      for (int i = -whole; i < share().pieces(); ++i)
        body(i < 0 ? work_of(cluster() + (i + whole) * clusters()) : work_of(share().piece(i)));
    } else if constexpr (kExperts && C.persistent) {
      KACHEL_NO_UNROLL
      for (int lane = 0; lane < kMostExpertJobs; ++lane) {
        const Work tile = in_lane(found_, lane);
        if (tile.rows == 0) return;
        body(with_steps(tile));
      }
    } else if constexpr (C.persistent) {
      KACHEL_NO_UNROLL
      for (u32 job = cluster(); job < jobs(); job += clusters()) body(work_of(job));
    } else {
      body(first_work());
    }
  }

  /// This is for_each_work, but only one lane calls first() and then the body.
  template <class First, class Body>
  KACHEL_DEVICE void for_each_work_in_one_lane(const First& first, const Body& body) const {
    if constexpr (kExperts && C.persistent) {
      if (elect_lane()) first();
      for_each_work([&](const Work& work) KACHEL_INLINE_LAMBDA {
        if (elect_lane()) body(work);
      });
    } else if (elect_lane()) {
      first();
      for_each_work(body);
    }
  }

 private:
  static constexpr bool kExperts = C.traits.experts;
  static constexpr bool kCanSplit = can_sum_in_cluster(C);

  KACHEL_DEVICE u32 block() const { return block_index() - (C.traits.grouped ? schedule_.first_block : 0); }
  KACHEL_DEVICE u32 cluster() const { return block() / kMulticast / splits(); }
  static KACHEL_DEVICE u32 clusters() { return static_cast<u32>(block_count()) / kMulticast; }
  KACHEL_DEVICE u32 jobs() const { return schedule_.jobs_along * schedule_.jobs_across * schedule_.batches; }

  /// Returns a job's tile, with no steps yet.
  KACHEL_DEVICE Work tile_of(u32 job) const { return tile_of(job, schedule_.jobs_along); }

  KACHEL_DEVICE Work tile_of(u32 job, u32 jobs_along) const {
    const u32 jobs_in_product = jobs_along * schedule_.jobs_across;
    const u32 batch = C.preshuffle ? 0 : job / jobs_in_product;
    job -= batch * jobs_in_product;
    const Coord place = rasterise(job, jobs_along, schedule_.jobs_across, schedule_.band);
    const bool along_n = is_specialised(C) && schedule_.along_n;
    const u32 tile_m = along_n ? place.col : place.row;
    const u32 tile_n = static_cast<u32>(along_n ? place.row : place.col) * kMulticast + block() % kMulticast;
    return {.m = static_cast<int>(tile_m * C.tile.m),
            .n = static_cast<int>(tile_n * C.tile.n),
            .batch = static_cast<int>(batch)};
  }

  KACHEL_DEVICE Work work_of(u32 job) const { return with_steps(tile_of(job)); }

  KACHEL_DEVICE Work with_steps(Work work) const {
    const int own_split = split_index();
    const u32 first_step = own_split * schedule_.steps_each + lesser(own_split, schedule_.longer_parts);
    work.k = static_cast<int>(first_step * C.tile.k);
    work.steps = schedule_.steps_each + (own_split < schedule_.longer_parts ? 1 : 0);
    if (kCanSplit && own_split + 1 == splits()) work.steps -= schedule_.missing_steps;
    return work;
  }

  /// Returns the tile of this cluster's job, which has no rows if the experts need fewer jobs. In a persistent kernel,
  /// each lane finds one of the cluster's jobs.
  KACHEL_DEVICE Work find_experts(const GemmArguments& arguments) {
    const ExpertTiles<C.tile.m> tiles(arguments.offsets, arguments.c.array.cols);
    end_of_rows_ = tiles.end_of_rows();
    const u32 job = cluster() + (C.persistent ? lane_index() % kMostExpertJobs * clusters() : 0);
    const bool needed = job < static_cast<u32>(tiles.count() * schedule_.jobs_across);
    const Work tile = tile_of(needed ? job : 0, greater(tiles.count(), 1));
    // The division is unsigned, as partly filled tiles can take tile.m past 2^31.
    const ExpertRows rows = tiles.find(static_cast<int>(static_cast<u32>(tile.m) / C.tile.m));
    // A tile that does not gather is moved back, so that it loads no row past the last offset.
    return {.m = gathers_rows(C) ? rows.first : lesser(rows.first, tiles.end_of_rows() - C.tile.m),
            .n = tile.n,
            .batch = rows.expert,
            .first_row = rows.first,
            .rows = needed ? rows.count : 0};
  }

  /// Here a tile along M stands for a single row.
  KACHEL_DEVICE Work look_up_id(const Routes& routes) const {
    const Work tile = tile_of(cluster());
    const int row = tile.m / C.tile.m;
    const int expert = expert_at(routes.table, routes.slots, routes.experts, row);
    return {.m = row, .n = tile.n, .batch = greater(expert, 0), .first_row = row, .rows = expert < 0 ? 0 : 1};
  }

  static KACHEL_DEVICE Work in_lane(const Work& found, int lane) {
    return {.m = from_one_lane(found.m, lane),
            .n = from_one_lane(found.n, lane),
            .batch = from_one_lane(found.batch, lane),
            .first_row = from_one_lane(found.first_row, lane),
            .rows = from_one_lane(found.rows, lane)};
  }

  KACHEL_DEVICE StreamShare share() const {
    u32 place = cluster();
    // Where every tile is split, neighbouring blocks take the same range of K, so that they want the same bytes.
    if (!C.persistent && !stream_.finishing) place = place % jobs() * (clusters() / jobs()) + place / jobs();
    return {stream_, place, jobs(), schedule_.steps_each};
  }

  KACHEL_DEVICE Work work_of(const StreamPiece& piece) const {
    Work work = tile_of(piece.job);
    work.k = static_cast<int>(static_cast<u32>(piece.first_step) * C.tile.k);
    work.steps = piece.steps;
    work.first_partial = piece.first_partial;
    work.partials = piece.partials;
    if constexpr (kCanSplit) {
      // In the finishing launch, a cluster's blocks share the partial tiles as they would share K.
      const int before = piece.partials * split_index() / splits();
      work.first_partial += before;
      work.partials = piece.partials * (split_index() + 1) / splits() - before;
    }
    return work;
  }

  const Schedule& schedule_;
  const StreamSchedule& stream_;
  Work found_;  ///< find_experts sets this and the next.
  int end_of_rows_ = 0;
};

/// Says where a thread's warp stands in its block.
template <Config C>
struct Role {
  int warp = warp_index();

  KACHEL_DEVICE int k_group() const { return C.unstable.k_groups == 1 ? 0 : warp / (kThreads<C>.k_group / kLanes); }
  /// Returns where the k group's share of a stage starts along K.
  KACHEL_DEVICE int first_k() const { return k_group() * (C.tile.k / C.unstable.k_groups); }
  KACHEL_DEVICE int wave_group() const {
    const int group = warp / (kThreads<C>.wave_group / kLanes);
    return C.unstable.k_groups == 1 ? group : group % C.wave_groups;
  }
  /// Returns where the wave group's rows of B start in a tile.
  KACHEL_DEVICE int first_row() const { return C.unstable.ping_pong ? 0 : wave_group() * (C.tile.n / C.wave_groups); }
  /// The wave groups ping-pong either on whole tiles or on partial sums. Otherwise this does nothing.
  KACHEL_DEVICE auto ping_pong() const {
    // A wave group that also expands codes takes so long over a step that it gains nothing by waiting for its turn.
    constexpr bool kOnSums = defers_partial_sum(C) && b_stays_in_stage(C);
    constexpr int kGroups = C.unstable.ping_pong || kOnSums ? C.wave_groups : 1;
    return PingPong<kGroups, kThreads<C>.wave_group>(wave_group());
  }
};

}  // namespace kachel::detail
