// Merges the results of the warps, and then of the blocks of a cluster, that have shared a tile's keys.
#pragma once

#include "kachel/ops/attention/output.hpp"
#include "kachel/ops/attention/stages.hpp"

namespace kachel::detail {

/// The parts meet in shared memory, in the place of the stages. A warp merges one row at a time, in a fixed order.
template <AttentionConfig C>
class TileMerger {
 public:
  KACHEL_DEVICE TileMerger(const AttentionArguments& arguments, const AttentionJob& job, int warp)
      : a_(arguments), job_(job), warp_(warp), rows_(job.queries * arguments.tile_heads.value) {}

  /// All the threads of the cluster call it.
  template <Distribution D, Distribution PerRow>
  KACHEL_DEVICE void merge(const Tile<Type::fp32, D>& sums, const RowEnding<PerRow>& ending) const {
    sync_shared(kResources.threads);
    store_tile(make_window<D>(sums_of(warp_), {}, lane_index()), sums);
    store_tile(make_window<PerRow>(endings_of(warp_), {0, kScale}, lane_index()), ending.scale);
    store_tile(make_window<PerRow>(endings_of(warp_), {0, kTop}, lane_index()), ending.top);
    store_tile(make_window<PerRow>(endings_of(warp_), {0, kTotal}, lane_index()), ending.total);
    store_tile(make_window<PerRow>(endings_of(warp_), {0, kSpare}, lane_index()), ending.total);
    sync_shared(kResources.threads);
    const bool is_alone = !kHasClusters || a_.cluster.value == 1;
    KACHEL_NO_UNROLL
    for (int row = warp_; row < rows_; row += kWarps) {
      const Part merged = over_warps(row);
      is_alone ? write(row, merged) : keep(row, merged);
    }
    if constexpr (kHasClusters) {
      if (!is_alone) merge_blocks();
    }
  }

 private:
  static constexpr AttentionResources kResources{C, kArch};
  static constexpr bool kHasClusters = traits_of(kArch).max_cluster > 1;
  static constexpr int kWarps = kResources.results.count;
  static constexpr int kRun = common_divisor(C.value_size / 32, 4);
  static constexpr Distribution kRow =
      Distribution{}.repeat(Axis::col, kRun).spread(Axis::col, 32).repeat(Axis::col, C.value_size / 32 / kRun);
  /// These are the columns of a row's ending. The spare one fills a vector.
  static constexpr int kScale = 0;
  static constexpr int kTop = 1;
  static constexpr int kTotal = 2;
  static constexpr int kSpare = 3;
  static constexpr Distribution kEnding = Distribution{}.repeat(Axis::col, 4);
  using Sums = SharedView<Type::fp32, Layout::strided(kWarpRows, C.value_size, kResources.result_pitch)>;
  using Endings = SharedView<Type::fp32, Layout::strided(kWarpRows, 4, 4)>;

  /// One row's result over some of the keys.
  struct Part {
    Tile<Type::fp32, kRow> sums;
    Tile<Type::fp32, kEnding> ending;

    template <class SumView, class EndingView>
    KACHEL_DEVICE void load(const SumView& from_sums, const EndingView& from_endings, int row) {
      load_tile(ending, make_window<kEnding>(from_endings, {row % kWarpRows, 0}, 0));
      load_tile(sums, make_window<kRow>(from_sums, {row % kWarpRows, 0}, lane_index()));
    }
  };

  static KACHEL_DEVICE Sums sums_of(int warp) { return stage_at<Sums, kResources.results>(warp); }
  static KACHEL_DEVICE Endings endings_of(int warp) { return stage_at<Endings, kResources.endings>(warp); }

  /// The warps that share a row are neighbours.
  static KACHEL_DEVICE int first_warp_of(int row) { return C.rows == kWarpRows ? 0 : row / kWarpRows * C.key_warps; }

  /// With all parts at hand the largest is known first, so this is far shorter than the online merge.
  template <int Count>
  static KACHEL_DEVICE Part merged(const Part (&parts)[Count]) {
    float top = -kInfinity;
    KACHEL_UNROLL
    for (const Part& part : parts) top = Maximum{}(top, part.ending.get(kTop));
    Part all;
    float total = 0;
    KACHEL_UNROLL
    for (const Part& part : parts) {
      const float share = weight_below(part.ending.get(kTop), top);
      const float weight = share * part.ending.get(kScale);
      map_tile(
          all.sums, [=](float sum, float more) KACHEL_INLINE_LAMBDA { return sum + more * weight; }, all.sums,
          part.sums);
      total += share * part.ending.get(kTotal);
    }
    all.ending.set(kScale, 1);
    all.ending.set(kTop, top);
    all.ending.set(kTotal, total);
    return all;
  }

  static KACHEL_DEVICE Part over_warps(int row) {
    Part parts[C.key_warps];
    KACHEL_UNROLL
    for (int i = 0; i < C.key_warps; ++i)
      parts[i].load(sums_of(first_warp_of(row) + i), endings_of(first_warp_of(row) + i), row);
    return merged(parts);
  }

  static KACHEL_DEVICE void keep(int row, const Part& part) {
    sync_warp();
    store_tile(make_window<kRow>(sums_of(first_warp_of(row)), {row % kWarpRows, 0}, lane_index()), part.sums);
    store_tile(make_window<kEnding>(endings_of(first_warp_of(row)), {row % kWarpRows, 0}, 0), part.ending);
  }

  /// The rows go to different blocks first, which spreads the remote loads.
  KACHEL_DEVICE void merge_blocks() const {
    const int blocks = a_.cluster.value;
    const int own_rank = job_.split - a_.cluster.quotient(job_.split) * blocks;
    sync_cluster();
    KACHEL_NO_UNROLL
    for (int row = own_rank + warp_ * blocks; row < rows_; row += kWarps * blocks) {
      write(row, blocks == 2 ? over_blocks<2>(row) : over_blocks<kMostMergingBlocks>(row));
    }
    done_with_other_blocks();
    wait_until_others_are_done();
  }

  /// A rank that the cluster lacks repeats the last one, with no weight.
  template <int Most>
  KACHEL_DEVICE Part over_blocks(int row) const {
    Part parts[Most];
    KACHEL_UNROLL
    for (int i = 0; i < Most; ++i) {
      const int rank = lesser(i, a_.cluster.value - 1);
      parts[i].load(sums_of(first_warp_of(row)).in_block(rank), endings_of(first_warp_of(row)).in_block(rank), row);
      if (rank != i) parts[i].ending.set(kTop, -kInfinity);
    }
    return merged(parts);
  }

  KACHEL_DEVICE void write(int row, Part part) const {
    const ResultRows<C> results(a_, job_, TileRow(a_, job_, row));
    RowEnding<Distribution{}> ending;
    ending.scale.set(0, part.ending.get(kScale));
    ending.top.set(0, part.ending.get(kTop));
    ending.total.set(0, part.ending.get(kTotal));
    const float factor = ending.factors().get(0);
    map_tile(part.sums, [=](float sum) KACHEL_INLINE_LAMBDA { return sum * factor; }, part.sums);
    results.store(part.sums);
    results.store_lses(ending.lses());
  }

  const AttentionArguments& a_;
  const AttentionJob& job_;
  int warp_;
  int rows_;
};

}  // namespace kachel::detail
