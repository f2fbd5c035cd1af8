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
  static constexpr int kFarEach = 12;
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

/// A thread moves the same run of a few neighbouring heads, of k and of v.
template <AppendKvConfig C>
struct AppendKvKernel {
  using Arguments = AppendKvArguments;
  static constexpr int kThreads = AppendKvConfig::kThreads;
  static constexpr int kBlocksPerSm = C.heads <= 2 && C.vector == kHeadRun && C.dense_slots ? 4 : 2;

  static KACHEL_DEVICE void run(const Arguments& arguments) {
    const Coord block = split_by(arguments.pieces, block_index());
    const int first = block.row * AppendKvConfig::kRows;
    const int own = thread_index() / kAcross;
    const int row = first + own;
    const int heads = row < arguments.slots.cols ? arguments.heads : 0;
    const Coord share = split_by(arguments.runs, block.col * kAcross + thread_index() % kAcross);
    const Coord where{share.row * C.heads, share.col * kHeadRun};
    GlobalView<Type::int32> slots(arguments.slots);
    if constexpr (C.dense_slots) slots.array.col_stride = 1;  // The compiler now knows it.
    wait_for_previous_kernel();
    let_next_kernel_start();

    const Loaded k(arguments.k, row, heads, where);
    const Loaded v(arguments.v, row, heads, where);
    const auto slot = static_cast<int>(load_element(slots, {0, row}).code(0));
    const bool is_overwritten = LaterSlots(slots, first, own).include(slot);
    const Coord place = split_by(arguments.page_size, greater(slot, 0));
    if (is_overwritten || slot < 0 || place.row >= arguments.pages) return;
    k.store(arguments.k, place, heads, where);
    v.store(arguments.v, place, heads, where);
  }

 private:
  static constexpr int kAcross = AppendKvConfig::kThreadsInRow;
  static constexpr Distribution kShare = kOneRun.repeat(Axis::row, C.heads);
  static constexpr Distribution kOfHeads = kShare.one_per_row();

  struct Loaded {
    KACHEL_DEVICE Loaded(const AppendedRows& side, int row, int heads, Coord where) {
      // The rows pass the L1 by, which keeps the slots there.
      values = load_run<kShare>(heads_of<C.type, C.vector, /*ReadOnce=*/true>(side.rows, {0, row}, {heads, side.cols}),
                                where);
      if constexpr (C.cache == Type::fp8)
        scales = load_run<kOfHeads>(GlobalView<Type::fp32>(side.scales), {where.row, 0});
    }

    KACHEL_DEVICE void store(const AppendedRows& side, Coord place, int heads, Coord where) const {
      Tile<Type::fp32, kOfHeads> or_one;
      map_tile(or_one, [&](float scale) KACHEL_INLINE_LAMBDA { return side.scales.rows > 0 ? scale : 1; }, scales);
      store_run(heads_of<C.cache, C.vector>(side.cache, place, {heads, side.cols}), where,
                as_cached<C.cache>(values, or_one));
    }

    Tile<C.type, kShare> values;
    Tile<Type::fp32, kOfHeads> scales;
  };
};

}  // namespace kachel::detail
