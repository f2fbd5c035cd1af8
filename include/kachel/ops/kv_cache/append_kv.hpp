// Writes rows of keys and values into their slots of a paged cache. Of rows with one slot only the last is written: a
// block compares its rows' slots with all later ones while the rows are on their way.
#pragma once

#include "kachel/ops/kv_cache/arithmetic.hpp"
#include "kachel/ops/kv_cache/heads.hpp"
#include "kachel/tile/reduce.hpp"

namespace kachel::detail {

/// Returns whether a later row has the same slot as row `first` + `own`. The whole block calls it with the same
/// `first`, and lends it BlockReducer::kBytes of shared memory.
template <int Rows, int Threads>
KACHEL_DEVICE bool is_overwritten(const GlobalView<Type::int32>& slots, int first, int own, int slot) {
  const auto ours = load_run<Distribution{}.repeat(Axis::col, Rows)>(slots, {0, first});
  const int count = slots.shape().col;
  bool is_lost = false;
  KACHEL_UNROLL
  for (int row = 1; row < Rows; ++row) is_lost |= row > own && first + row < count && ours.code(row) == u32(slot);
  if (first + Rows >= count) return is_lost;

  constexpr int kEach = 4;
  constexpr Distribution kLater = Distribution{}.spread(Axis::col, Threads).repeat(Axis::col, kEach);
  u32 lost_rows = 0;
  KACHEL_NO_UNROLL
  for (int next = first + Rows; next < count; next += Threads * kEach) {
    const auto window = make_window<kLater>(slots, {0, next});
    const auto later = loaded<kLater>(window);
    bool has_any = false;
    KACHEL_UNROLL
    for (int i = 0; i < kEach * Rows; ++i) has_any |= later.code(i / Rows) == ours.code(i % Rows);
    if (!has_any) continue;
    KACHEL_UNROLL
    for (int i = 0; i < kEach * Rows; ++i) {
      if (window.contains(i / Rows) && later.code(i / Rows) == ours.code(i % Rows)) lost_rows |= 1U << (i % Rows);
    }
  }
  BlockReducer reducer(shared_memory(), Threads / kLanes);
  lost_rows = reducer.reduce(lost_rows, 0U, [](u32 a, u32 b) KACHEL_INLINE_LAMBDA { return a | b; });
  return is_lost || (lost_rows >> own & 1) != 0;
}

template <AppendKvConfig C>
struct AppendKvKernel {
  using Arguments = AppendKvArguments;
  static constexpr int kThreads = AppendKvConfig::kThreads;
  static constexpr int kBlocksPerSm = 2;
  static_assert(BlockReducer::kBytes <= AppendKvConfig::kSharedBytes);

  static KACHEL_DEVICE void run(const Arguments& arguments) {
    constexpr int kRows = AppendKvConfig::kRows;
    const auto [group, piece] = split_by(arguments.pieces, block_index());
    const int own = thread_index() / kAcross;
    const int row = group * kRows + own;
    const int heads = row < arguments.slots.cols ? arguments.heads : 0;
    wait_for_previous_kernel();
    let_next_kernel_start();

    const GlobalView<Type::int32> slots(arguments.slots);
    const auto slot = static_cast<int>(load_element(slots, {0, row}).code(0));
    Tile<C.type, kOneRun> runs[2][C.runs];
    float scales[2][C.runs];
    for_each_run(arguments, piece, [&](const AppendedRows& side, Coord where, int s, int i) KACHEL_INLINE_LAMBDA {
      runs[s][i] = load_run(heads_of<C.type, C.vector>(side.rows, {0, row}, {heads, side.cols}), where);
      scales[s][i] = scale_of(side.scales, where.row);
    });

    const Coord place = split_by(arguments.page_size, greater(slot, 0));
    const bool is_lost = is_overwritten<kRows, kThreads>(slots, group * kRows, own, slot);
    if (is_lost || slot < 0 || place.row >= arguments.pages) return;
    for_each_run(arguments, piece, [&](const AppendedRows& side, Coord where, int s, int i) KACHEL_INLINE_LAMBDA {
      store_run(heads_of<C.cache, C.vector>(side.cache, place, {heads, side.cols}), where,
                as_cached<C.cache>(runs[s][i], scales[s][i]));
    });
  }

 private:
  static constexpr int kAcross = AppendKvConfig::kThreadsInRow;

  template <class Body>
  static KACHEL_DEVICE void for_each_run(const Arguments& arguments, int piece, const Body& body) {
    KACHEL_UNROLL
    for (int s = 0; s < 2; ++s) {
      KACHEL_UNROLL
      for (int i = 0; i < C.runs; ++i) {
        const int number = (piece * C.runs + i) * kAcross + thread_index() % kAcross;
        const auto [head, run] = split_by(arguments.sides[s].runs_in_head, number);
        body(arguments.sides[s], Coord{head, run * kHeadRun}, s, i);
      }
    }
  }

  static KACHEL_DEVICE float scale_of(const StridedArray& scales, int head) {
    if (C.cache != Type::fp8 || scales.data == nullptr) return 1;
    return load_element(GlobalView<Type::fp32>(scales), {head, 0}).get(0);
  }
};

}  // namespace kachel::detail
