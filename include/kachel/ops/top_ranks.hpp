// Selects the largest elements of a row, in falling order.
#pragma once

#include "kachel/ops/quantize.hpp"
#include "kachel/tile/arithmetic.hpp"
#include "kachel/tile/lanes.hpp"

namespace kachel::detail {

/// Returns a key that orders a row's elements by value, with NaN on top, and among equals the first column on top.
KACHEL_DEVICE u64 rank_of(Element e) {
  const u32 magnitude = magnitude_bits(e.x);
  const u32 value = magnitude > kFloatInfinity ? ~0U : e.x < 0 ? kFloatSign - magnitude : kFloatSign + magnitude;
  return static_cast<u64>(value) << 32 | (kFloatSign - 1 - static_cast<u32>(e.col));
}

KACHEL_DEVICE Element element_of(u64 rank) {
  const auto value = static_cast<u32>(rank >> 32);
  return {.x = bit_cast<float>(value < kFloatSign ? (kFloatSign - value) | kFloatSign : value - kFloatSign),
          .col = static_cast<int>(kFloatSign - 1 - static_cast<u32>(rank))};
}

KACHEL_DEVICE void store_column(const StridedArray& indices, Coord where, Element element) {
  Tile<Type::int32, Distribution{}> index;
  index.set_code(0, element.col);
  store_element(GlobalView<Type::int32>(indices), where, index);
}

/// A rank keeps neither the sign of a zero nor the bits of a NaN, so the value is read again.
template <Type T>
KACHEL_DEVICE void store_winner(const StridedArray& x, const StridedArray& values, const StridedArray& indices,
                                Coord where, Element winner) {
  store_column(indices, where, winner);
  store_element(GlobalView<T>(values), where, load_element(GlobalView<T>(x), {where.row, winner.col}));
}

/// No element ranks lower than this, so smaller keys stand for none.
inline constexpr u64 kLowestRank = static_cast<u64>(kFloatSign - kFloatInfinity) << 32;

/// Finds up to kTopBatch ranks at once, by a threshold. The k-th highest of any k or more elements is a lower bound for
/// the k-th highest of all, and among the threads' maxima it is a close one. Each block sorts the few elements that
/// reach its own bound, and the blocks of a cluster then merge their lists. The team must be whole blocks.
template <RowConfig C>
class TopBatch {
 public:
  /// Finds the `count` highest ranks below `limit`, which must exist. A block has at least `count` threads.
  KACHEL_DEVICE TopBatch(const RowArguments& arguments, Row<C>& row, u64 limit, int count)
      : x_(arguments.x), row_(row), threads_(arguments.threads), limit_(limit), count_(count) {
    sort_best(list_maxima());
    // The maxima have no columns, so all elements of the threshold's value are candidates.
    u64 threshold = best(count - 1) >> 32 << 32;
    while (!sort_those_from(threshold)) threshold = best(count - 1);
    if constexpr (kMaxBlocks > 1) {
      if (arguments.blocks > 1) merge(arguments.blocks);
    }
  }

  KACHEL_DEVICE u64 best(int place) const { return read(best_at(place)); }

 private:
  static constexpr int kMaxBlocks = traits_of(kArch).max_cluster;
  static constexpr int kQuad = 4;
  static constexpr int kBestOffset = kRowSharedBytes + 32 * 4;  ///< The ranks follow a count for each warp.
  static_assert(kBestOffset + (1 + greater(kMaxBlocks, 4)) * kTopBatch * 8 <= kTopSharedBytes);
  using Shared = InSharedMemory<SharedAddress>;

  static KACHEL_DEVICE SharedAddress count_at(int warp) { return shared_memory() + (kRowSharedBytes + 4 * warp); }
  static KACHEL_DEVICE SharedAddress best_at(int place) { return shared_memory() + (kBestOffset + 8 * place); }
  static KACHEL_DEVICE SharedAddress list_at(int index) { return best_at(kTopBatch + index); }

  template <class Address>
  static KACHEL_DEVICE u64 read(Address address, bool valid = true) {
    return bit_cast<u64>(InSharedMemory<Address>::template read<8>(address, valid));
  }

  static KACHEL_DEVICE void write(SharedAddress address, u64 rank, bool valid = true) {
    Shared::write(address, bit_cast<Packet<8>>(rank), valid);
  }

  /// Lists the maxima of groups of lanes as distinct keys, and returns how many: about twice the count, where there are
  /// enough threads. Leaving elements out can only lower the bound, so floats will do, without NaN and the limit's
  /// ties.
  KACHEL_DEVICE int list_maxima() {
    const float most = limit_ >> 32 == ~0U ? kInfinity : element_of(limit_).x;
    const auto term = [&](Element e) KACHEL_INLINE_LAMBDA { return e.x < most ? e.x : -kInfinity; };
    row_.keep_narrow();
    float own = row_.own_fold(-kInfinity, term, Maximum{});
    int shift = 0;
    for (; 2 << shift <= kLanes && threads_ >> (shift + 1) >= 2 * count_; ++shift) {
      own = Maximum{}(own, bit_cast<float>(from_lane(bit_cast<int>(own), lane_index() ^ (1 << shift))));
    }
    const int thread = thread_index();
    write(list_at(thread >> shift), rank_of({.x = own, .col = thread}), (thread & ((1 << shift) - 1)) == 0);
    return threads_ >> shift;
  }

  /// Sorts the highest of the list's keys. A key's place is the number of higher ones, which a quad counts.
  KACHEL_DEVICE void sort_best(int size) const {
    const int thread = thread_index();
    sync_shared(threads_);
    KACHEL_NO_UNROLL
    for (int first = thread / kLanes * (kLanes / kQuad); first < size; first += threads_ / kQuad) {
      const int index = first + thread % kLanes / kQuad;
      const u64 key = read(list_at(lesser(index, size - 1)));
      int higher = 0;
      KACHEL_NO_UNROLL
      for (int others = thread % kQuad; others < size; others += 4 * kQuad) {
        KACHEL_UNROLL
        for (int i = 0; i < 4 * kQuad; i += kQuad) higher += read(list_at(others + i), others + i < size) > key ? 1 : 0;
      }
      higher = reduce_lanes<kQuad>(higher, sum);
      write(best_at(higher), key, index < size && higher < count_ && thread % kQuad == 0);
    }
    write(best_at(thread), 0, thread >= size && thread < count_);
    sync_shared(threads_);
  }

  static KACHEL_DEVICE int sum(int a, int b) { return a + b; }

  template <class Visit>
  KACHEL_DEVICE void for_each_from(u64 threshold, const Visit& visit) {
    const float least = element_of(threshold).x;
    const float most = element_of(limit_).x;
    const auto may_reach = [&](float x) KACHEL_INLINE_LAMBDA { return !(x < least) && !(x > most); };
    row_.sweep([&](const auto& piece) KACHEL_INLINE_LAMBDA {
      piece.for_the_few(x_, may_reach, [&](Element e) KACHEL_INLINE_LAMBDA {
        if (rank_of(e) >= threshold && rank_of(e) < limit_) visit(rank_of(e));
      });
    });
  }

  /// Sorts the ranks from `threshold` on. If there are too many, it takes an even sample, which gives a higher
  /// threshold, and returns false.
  KACHEL_DEVICE bool sort_those_from(u64 threshold) {
    int own = 0;
    for_each_from(threshold, [&](u64 /*rank*/) KACHEL_INLINE_LAMBDA { ++own; });
    const int lane = lane_index();
    const int warp = thread_index() / kLanes;
    const int in_warp = scan_lanes(own, sum);
    Shared::write(count_at(warp), Packet<4>{{static_cast<u32>(in_warp)}}, lane == kLanes - 1);
    sync_shared(threads_);
    const int of_warps =
        scan_lanes(static_cast<int>(Shared::read<4>(count_at(lane), lane < threads_ / kLanes).words[0]), sum);
    const int total = from_lane(of_warps, kLanes - 1);
    int index = from_lane(of_warps, warp) - from_lane(in_warp, kLanes - 1) + in_warp - own;
    int shift = 0;
    while ((total - 1) >> shift >= 4 * greater(count_, 32)) ++shift;
    for_each_from(threshold, [&](u64 rank) KACHEL_INLINE_LAMBDA {
      write(list_at(index >> shift), rank, (index & ((1 << shift) - 1)) == 0);
      ++index;
    });
    sort_best(((total - 1) >> shift) + 1);
    return shift == 0;
  }

  /// Every block gets the best of all. The lists are sorted, so bisections count the higher keys. `blocks` is even.
  KACHEL_DEVICE void merge(int blocks) const {
    sync_cluster();
    KACHEL_NO_UNROLL
    for (int index = thread_index(); index < blocks * count_; index += threads_) {
      write(list_at(index), read(arch::in_block(best_at(index % count_), index / count_)));
    }
    sync_cluster();
    KACHEL_NO_UNROLL
    for (int index = thread_index(); index < blocks * count_; index += threads_) {
      const u64 key = read(list_at(index));
      int higher = 0;
      KACHEL_NO_UNROLL
      for (int block = 0; block < blocks; block += 2) higher += higher_in(block, key) + higher_in(block + 1, key);
      write(best_at(higher), key, key >= kLowestRank && higher < count_);
    }
    sync_shared(threads_);
  }

  KACHEL_DEVICE int higher_in(int block, u64 key) const {
    const SharedAddress sorted = list_at(block * count_);
    int higher = 0;
    KACHEL_UNROLL
    for (int step = kTopBatch; step > 0; step /= 2) {
      higher += read(sorted + 8 * (higher + step - 1), higher + step <= count_) > key ? step : 0;
    }
    return higher;
  }

  const StridedArray& x_;
  Row<C>& row_;
  int threads_;
  u64 limit_;
  int count_;
};

/// Returns how many of a team's members share out the places of the top.
template <RowConfig C>
KACHEL_DEVICE int members_with_places(const Row<C>& row) {
  return C.top_in_batches ? kTopBatch : row.team().size();
}

/// Calls visit(place, element) for each of the row's k largest, in the member whose number is the place modulo
/// members_with_places. Each round takes the highest ranks below the last one, so nothing has to be marked as taken.
template <RowConfig C, class Visit>
KACHEL_DEVICE void for_each_of_the_top(const RowArguments& arguments, Row<C>& row, int k, const Visit& visit) {
  auto& team = row.team();
  u64 last = ~0ULL;
  [[maybe_unused]] int own = team.member();
  KACHEL_NO_UNROLL
  for (int first = 0; first < k;) {
    const int count = C.top_in_batches ? lesser(k - first, int{kTopBatch}) : 1;
    if constexpr (C.top_in_batches) {
      const TopBatch<C> batch(arguments, row, last, count);
      if (team.member() < count) visit(first + team.member(), element_of(batch.best(team.member())));
      last = batch.best(count - 1);
    } else {
      const auto candidate = [&](Element e) KACHEL_INLINE_LAMBDA { return rank_of(e) < last ? rank_of(e) : 0; };
      last = row.fold(0ULL, candidate, Greater{});
      if (first == own) visit(first, element_of(last));
      if (first == own && k - own > team.size()) own += team.size();
    }
    first += count;
  }
}

}  // namespace kachel::detail
