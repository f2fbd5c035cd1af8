// Reduces values across the lanes of a warp, the warps of a block and the blocks of a cluster.
#pragma once

#include "kachel/tile/sync.hpp"
#include "kachel/tile/tile.hpp"

namespace kachel {

/// Folds this thread's share of each row of `tile` into `rows`, which has the distribution one_per_row().
template <Distribution PerRow, Distribution D, class Combine>
KACHEL_DEVICE void fold_rows(Tile<Type::fp32, PerRow>& rows, const Tile<Type::fp32, D>& tile, const Combine& combine) {
  static_assert(PerRow == D.one_per_row(), "reduce_rows needs a result in the distribution one_per_row()");
  KACHEL_UNROLL
  for (int e = 0; e < Tile<Type::fp32, D>::kElements; ++e) {
    const int row = detail::index_at<PerRow.element>(detail::place<D.element>(e));
    rows.set(row, combine(rows.get(row), tile.get(e)));
  }
}

/// Combines what fold_rows has left in the lanes that share a row of a tile in D. All of them get the result.
template <Distribution D, Distribution PerRow, class Combine>
KACHEL_DEVICE void join_rows(Tile<Type::fp32, PerRow>& rows, const Combine& combine) {
  static_assert(PerRow == D.one_per_row(), "reduce_rows needs a result in the distribution one_per_row()");
  static_assert(D.thread.splits_at(kLanes) && D.thread.place(D.threads() - kLanes).col == 0,
                "reduce_rows needs each row to lie in one warp");
  KACHEL_UNROLL
  for (int distance = 1; distance < kLanes; distance *= 2) {
    if (detail::place<D.thread>(distance).col == 0) continue;
    KACHEL_UNROLL
    for (int row = 0; row < Tile<Type::fp32, PerRow>::kElements; ++row) {
      rows.set(row,
               combine(rows.get(row), detail::bit_cast<float>(detail::arch::shuffle_xor(rows.code(row), distance))));
    }
  }
}

/// Folds each row of `tile` into `rows`, which holds the start values. All lanes that share a row get its result. The
/// start value is folded in once for each of them, so for a sum it must be 0.
template <Distribution PerRow, Distribution D, class Combine>
KACHEL_DEVICE void reduce_rows(Tile<Type::fp32, PerRow>& rows, const Tile<Type::fp32, D>& tile,
                               const Combine& combine) {
  fold_rows(rows, tile, combine);
  join_rows<D>(rows, combine);
}

/// This is reduce_rows for the columns, into a tile in one_per(Axis::col).
template <Distribution PerCol, Distribution D, class Combine>
KACHEL_DEVICE void reduce_cols(Tile<Type::fp32, PerCol>& cols, const Tile<Type::fp32, D>& tile,
                               const Combine& combine) {
  auto rows = transposed(cols);
  reduce_rows(rows, transposed(tile), combine);
  cols = transposed(rows);
}

/// Combines the values of each `Lanes` neighbouring lanes, which all get the result. The whole warp calls it.
/// `combine` must be commutative.
template <int Lanes = kLanes, class Value, class Combine>
KACHEL_DEVICE Value reduce_lanes(Value value, const Combine& combine) {
  static_assert(detail::is_power_of_two(Lanes) && Lanes <= kLanes,
                "reduce_lanes needs a power of two of a warp's lanes");
  static_assert(sizeof(Value) == 4 || sizeof(Value) == 8, "reduce_lanes needs a value of 4 or 8 bytes");
  KACHEL_UNROLL
  for (int distance = 1; distance < Lanes; distance *= 2) {
    auto theirs = detail::bit_cast<detail::Packet<sizeof(Value)>>(value);
    KACHEL_UNROLL
    for (u32& word : theirs.words) word = detail::arch::shuffle_xor(word, distance);
    value = combine(value, detail::bit_cast<Value>(theirs));
  }
  return value;
}

/// Whether any lane of the warp, all of which must call it, votes yes.
KACHEL_DEVICE bool any_lane(bool vote) {
  if constexpr (detail::is_amd(kArch)) {
    return reduce_lanes(vote ? 1 : 0, [](int a, int b) KACHEL_INLINE_LAMBDA { return a | b; }) != 0;
  } else {
    const u32 votes = detail::arch::ballot(vote);
    return votes != 0;
  }
}

/// Combines a value from each thread of a block, or of a cluster, in a fixed order. All of them get the result.
class BlockReducer {
  static constexpr int kMaxBlocks = detail::traits_of(kArch).max_cluster;
  static constexpr int kValueBytes = 8;
  static constexpr int kTotalOffset = 32 * kValueBytes;  ///< The block's total follows those of its warps.
  static constexpr int kSlotBytes = kTotalOffset + kValueBytes;

 public:
  /// Two slots alternate, so that the barrier which publishes one reduction's values also frees those of the last.
  static constexpr int kBytes = 2 * kSlotBytes;

  /// `scratch` is kBytes at a multiple of 8, the block has `warps` warps, and the cluster has `blocks` blocks.
  KACHEL_DEVICE BlockReducer(SharedAddress scratch, int warps, int blocks = 1)
      : scratch_(scratch), warps_(warps), blocks_(blocks) {}

  /// Every warp repeats the later stages, which is quicker than to wait for one warp's result.
  template <class Value, class Combine>
  KACHEL_DEVICE Value reduce(Value value, Value neutral, const Combine& combine) {
    const SharedAddress slot = scratch_ + slot_;
    slot_ ^= kSlotBytes;
    const int lane = lane_index();
    value = reduce_lanes(value, combine);
    if (warps_ > 1) {
      if (lane == 0) write(slot + static_cast<int>(static_cast<u32>(thread_index()) / kLanes) * kValueBytes, value);
      sync_shared(warps_ * kLanes);
      value = reduce_lanes(lane < warps_ ? read<Value>(slot + lane * kValueBytes) : neutral, combine);
    }
    if constexpr (kMaxBlocks > 1) {
      if (blocks_ > 1) {
        if (thread_index() == 0) write(slot + kTotalOffset, value);
        detail::sync_cluster();
        const int rank = lane % kMaxBlocks;
        value = rank < blocks_ ? read<Value>(detail::arch::in_block(slot + kTotalOffset, rank)) : neutral;
        value = reduce_lanes<kMaxBlocks>(value, combine);
      }
    }
    return value;
  }

  /// A barrier for the threads that reduce together.
  KACHEL_DEVICE void sync() const {
    if constexpr (kMaxBlocks > 1) {
      if (blocks_ > 1) return detail::sync_cluster();
    }
    warps_ > 1 ? sync_shared(warps_ * kLanes) : sync_warp();
  }

  /// Every thread calls this before it ends, since other blocks may still be reading this one's scratch.
  KACHEL_DEVICE void finish() const {
    if constexpr (kMaxBlocks > 1) {
      if (blocks_ == 1) return;
      detail::done_with_other_blocks();
      detail::wait_until_others_are_done();
    }
  }

 private:
  template <class Value>
  static KACHEL_DEVICE void write(SharedAddress address, Value value) {
    detail::arch::store<sizeof(Value)>(address, detail::bit_cast<detail::Packet<sizeof(Value)>>(value));
  }

  template <class Value, class Address>
  static KACHEL_DEVICE Value read(Address address) {
    return detail::bit_cast<Value>(detail::arch::load<sizeof(Value)>(address));
  }

  SharedAddress scratch_;
  int warps_;
  int blocks_;
  int slot_ = 0;
};

}  // namespace kachel
