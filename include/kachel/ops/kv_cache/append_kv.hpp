// Writes rows of keys and values into their slots of a paged cache. Of rows with one slot only the last is written: a
// block compares its rows' slots with all later ones while the rows are on their way.
#pragma once

#include "kachel/ops/kv_cache/arithmetic.hpp"
#include "kachel/ops/kv_cache/heads.hpp"
#include "kachel/tile/reduce.hpp"

namespace kachel::detail {

/// Finds out whether a later row has a row's slot. The whole block makes each call, and lends its shared memory.
class LaterSlots {
 public:
  /// The block's rows start at `first`, and this thread's is `own` rows on.
  KACHEL_DEVICE LaterSlots(const GlobalView<Type::int32>& slots, int first, int own)
      : slots_(slots), first_(first), own_(own), near_(make_window<kNear>(slots, {0, first + own + 1})) {
    load_tile(near_slots_, near_);
  }

  KACHEL_DEVICE bool include(int slot) const {
    u32 found = 0;
    KACHEL_UNROLL
    for (int e = 0; e < kNearEach; ++e) found |= near_.contains(e) && near_slots_.code(e) == u32(slot) ? 1 : 0;
    found = reduce_lanes<kAcross>(found, Or{});
    const int first_far = first_ + 1 + kNearEach * kAcross;
    if (first_far < slots_.shape().col) found |= rows_with_far_twins(first_far) >> own_ & 1;
    return found != 0;
  }

 private:
  static constexpr int kRows = AppendKvConfig::kRows;
  static constexpr int kAcross = AppendKvConfig::kThreadsInRow;
  static constexpr int kThreads = AppendKvConfig::kThreads;
  static_assert(BlockReducer::kBytes <= AppendKvConfig::kSharedBytes);

  /// A row's own threads look at the nearest slots. In a step of decoding that is all of them, and takes no barrier.
  static constexpr int kNearEach = 8;
  static constexpr Distribution kNear = Distribution{}.spread(Axis::col, kAcross).repeat(Axis::col, kNearEach);
  static constexpr int kFarEach = 16;
  static constexpr Distribution kFar = Distribution{}.spread(Axis::col, kThreads).repeat(Axis::col, kFarEach);

  struct Or {
    KACHEL_DEVICE u32 operator()(u32 a, u32 b) const { return a | b; }
  };

  /// Returns a bit for each of the block's rows.
  KACHEL_DEVICE u32 rows_with_far_twins(int next) const {
    const auto ours = load_run<Distribution{}.repeat(Axis::col, kRows)>(slots_, {0, first_});
    u32 least = ours.code(0);
    u32 most = least;
    KACHEL_UNROLL
    for (int row = 1; row < kRows; ++row) {
      least = lesser(least, ours.code(row));
      most = greater(most, ours.code(row));
    }
    u32 rows = 0;
    KACHEL_NO_UNROLL
    for (; next < slots_.shape().col; next += kThreads * kFarEach) {
      const auto window = make_window<kFar>(slots_, {0, next});
      const auto later = loaded<kFar>(window);
      // A prompt's neighbouring rows mostly share a page, so this rules out nearly all slots.
      bool is_close = false;
      KACHEL_UNROLL
      for (int e = 0; e < kFarEach; ++e) is_close |= later.code(e) - least <= most - least;
      if (!is_close) continue;
      KACHEL_UNROLL
      for (int row = 0; row < kRows; ++row) {
        bool is_found = false;
        KACHEL_UNROLL
        for (int e = 0; e < kFarEach; ++e) is_found |= (window.contains(e) ? later.code(e) : ~0U) == ours.code(row);
        rows |= is_found ? 1U << row : 0;
      }
    }
    return BlockReducer(shared_memory(), kThreads / kLanes).reduce(rows, 0U, Or{});
  }

  GlobalView<Type::int32> slots_;
  int first_;
  int own_;
  Window<GlobalView<Type::int32>, kNear> near_;
  Tile<Type::int32, kNear> near_slots_;
};

template <AppendKvConfig C>
struct AppendKvKernel {
  using Arguments = AppendKvArguments;
  static constexpr int kThreads = AppendKvConfig::kThreads;
  static constexpr int kBlocksPerSm = 2;

  static KACHEL_DEVICE void run(const Arguments& arguments) {
    const Coord block = split_by(arguments.pieces, block_index());
    const int first = block.row * AppendKvConfig::kRows;
    const int own = thread_index() / kAcross;
    const int row = first + own;
    const int heads = row < arguments.slots.cols ? arguments.heads : 0;
    GlobalView<Type::int32> slots(arguments.slots);
    if constexpr (C.dense_slots) slots.array.col_stride = 1;  // The compiler now knows it.
    wait_for_previous_kernel();
    let_next_kernel_start();

    Tile<C.type, kOneRun> runs[2][C.runs];
    float scales[2][C.runs];
    for_each_run(arguments, block.col, [&](const AppendedRows& side, Coord where, int s, int i) KACHEL_INLINE_LAMBDA {
      // The rows pass the L1 by, which keeps the slots there.
      runs[s][i] =
          load_run(heads_of<C.type, C.vector, /*ReadOnce=*/true>(side.rows, {0, row}, {heads, side.cols}), where);
      scales[s][i] = scale_of(side.scales, where.row);
    });
    const auto slot = static_cast<int>(load_element(slots, {0, row}).code(0));
    const bool is_overwritten = LaterSlots(slots, first, own).include(slot);
    const Coord place = split_by(arguments.page_size, greater(slot, 0));
    if (is_overwritten || slot < 0 || place.row >= arguments.pages) return;
    for_each_run(arguments, block.col, [&](const AppendedRows& side, Coord where, int s, int i) KACHEL_INLINE_LAMBDA {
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
