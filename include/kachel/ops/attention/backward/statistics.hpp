// The two small kernels of attention's backward pass: each row's statistics before it, and the sinks' gradient after.
#pragma once

#include "kachel/ops/attention/backward/arguments.hpp"
#include "kachel/ops/kv_cache/heads.hpp"
#include "kachel/pipeline/feed.hpp"
#include "kachel/tile/arithmetic.hpp"
#include "kachel/tile/reduce.hpp"

namespace kachel::detail {

template <StatisticsConfig C>
struct RowStatisticsKernel {
  using Arguments = StatisticsArguments;
  static constexpr int kThreads = C.threads;
  static constexpr int kBlocksPerSm = 4;

  static KACHEL_DEVICE void run(const Arguments& a) {
    const TokenWork work = work_of_thread(a.grid, kThreads);
    const int heads = work.exists ? a.heads : 0;
    follow_previous_kernel();
    const float lse = number(a.lse, work, heads);
    const float dlse = number(a.dlse, work, a.dlse.data == nullptr ? 0 : heads);
    const float product = reduce_lanes<StatisticsConfig::kLanesInRow>(own_product(a, work, heads), Plus{});
    // The result of a row without keys is a constant, so its gradient may hold anything.
    const bool is_empty = lse == -kInfinity;
    const auto which = static_cast<Statistic>(work.run);
    Tile<Type::fp32, Distribution{}> value;
    value.set(0, which == Statistic::shift   ? (is_empty ? kInfinity : lse * a.unit)
                 : which == Statistic::delta ? (is_empty ? 0 : product - dlse)
                                             : 1);
    constexpr int kCount = static_cast<int>(Statistic::factor) + 1;
    store_element(heads_of<Type::fp32, 1>(a.statistics, work.token, {heads, kCount}), {work.group, work.run}, value);
  }

 private:
  static KACHEL_DEVICE float number(const HeadArray& array, const TokenWork& work, int heads) {
    return load_element(heads_of<Type::fp32, 1>(array, work.token, {heads, 1}), {work.group, 0}).get(0);
  }

  /// A thread loads two runs of each array at a time, so that enough bytes are in flight.
  static KACHEL_DEVICE float own_product(const Arguments& a, const TokenWork& work, int heads) {
    constexpr int kStride = StatisticsConfig::kLanesInRow * kHeadRun;
    constexpr Distribution kTwoRuns{kOneRun.element.then(2, {0, kStride}), {}};
    const auto y = heads_of<C.type, C.vector>(a.y, work.token, {heads, a.cols});
    const auto dy = heads_of<C.type, C.vector>(a.dy, work.token, {heads, a.cols});
    Tile<Type::fp32, kTwoRuns.one_per_row()> sum;
    KACHEL_NO_UNROLL
    for (int col = work.run * kHeadRun; col < a.cols; col += 2 * kStride) {
      Tile<Type::fp32, kTwoRuns> products;
      map_tile(products, Times{}, load_run<kTwoRuns>(y, {work.group, col}), load_run<kTwoRuns>(dy, {work.group, col}));
      fold_rows(sum, products, Plus{});
    }
    return sum.get(0);
  }
};

/// A block sums over all the rows of one head.
template <SinkGradientConfig C>
struct SinkGradientKernel {
  using Arguments = SinkGradientArguments;
  static constexpr int kThreads = C.threads;
  static constexpr int kBlocksPerSm = 1;
  static_assert(BlockReducer::kBytes <= SinkGradientConfig::kSharedBytes);

  static KACHEL_DEVICE void run(const Arguments& a) {
    follow_previous_kernel();
    const int head = block_index();
    const float sink = load_element(GlobalView<Type::fp32>(a.sinks), {0, head}).get(0);
    float sum = 0;
    for (i64 index = thread_index(); index < a.tokens && sink != -kInfinity; index += kThreads) {
      const Coord token = split_by(a.sequence, static_cast<int>(index));
      const auto read = [&](const HeadArray& array, Statistic which) KACHEL_INLINE_LAMBDA {
        const int col = static_cast<int>(which);
        return load_element(heads_of<Type::fp32, 1>(array, token, {head + 1, col + 1}), {head, col}).get(0);
      };
      const float weight = fast_exp2((sink - read(a.lse, {})) * kLog2OfE) * read(a.statistics, Statistic::factor);
      sum -= weight * read(a.statistics, Statistic::delta);
    }
    Tile<Type::fp32, Distribution{}> total;
    total.set(0, BlockReducer(shared_memory(), kThreads / kLanes).reduce(sum, 0.0F, Plus{}));
    if (thread_index() == 0) store_element(GlobalView<Type::fp32>(a.dsinks), {0, head}, total);
  }
};

}  // namespace kachel::detail
