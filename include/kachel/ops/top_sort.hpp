// Finds a row's k largest for a large k, by a merge sort that drops whatever falls behind the first k.
#pragma once

#include "kachel/ops/top_ranks.hpp"
#include "kachel/ops/top_sort_arguments.hpp"

namespace kachel::detail {

template <TopSortConfig C>
struct TopSortKernel {
  using Arguments = TopSortArguments;
  static constexpr int kThreads = Arguments::kThreads;
  static constexpr int kBlocksPerSm = 4;

  static KACHEL_DEVICE void run(const Arguments& arguments) {
    wait_for_previous_kernel();
    let_next_kernel_start();
    arguments.from.data == nullptr ? sort(arguments) : merge(arguments);
  }

 private:
  static constexpr int kRanks = Arguments::kSortedAtOnce;
  using Global = InGlobalMemory<false, false>;
  using Shared = InSharedMemory<SharedAddress>;

  /// A place in one of a row's lists.
  struct Item {
    KACHEL_DEVICE Item(int index, int lists, int length)
        : row(index / length / lists), list(index / length % lists), place(index % length) {}

    int row;
    int list;
    int place;
  };

  static KACHEL_DEVICE SharedAddress staged(int index) { return shared_memory() + 8 * index; }

  static KACHEL_DEVICE char* address_in(const RankLists& lists, int row, int list, int place) {
    return lists.data + 8 * ((static_cast<i64>(row) * lists.count + list) * lists.length + place);
  }

  static KACHEL_DEVICE void put(const Arguments& arguments, int row, int list, int place, u64 rank) {
    if (row >= arguments.x.rows || place >= arguments.to.length) return;
    if (arguments.to.data == nullptr) {
      store_winner<C.type>(arguments.x, arguments.values, arguments.indices, {row, place}, element_of(rank));
    } else {
      Global::write(address_in(arguments.to, row, list, place), bit_cast<Packet<8>>(rank), true);
    }
  }

  /// A bitonic sort of each of the lists that the block has.
  static KACHEL_DEVICE void sort(const Arguments& arguments) {
    const RankLists& lists = arguments.from;
    const int first = block_index() * kRanks;
    KACHEL_UNROLL
    for (int i = 0; i < kRanks; i += kThreads) {
      const Item item(first + i + thread_index(), lists.count, lists.length);
      const int col = item.list * lists.length + item.place;
      const u64 rank =
          rank_of({.x = load_element(GlobalView<C.type>(arguments.x), {item.row, col}).get(0), .col = col});
      Shared::write(staged(i + thread_index()), bit_cast<Packet<8>>(col < arguments.x.cols ? rank : 0), true);
    }
    KACHEL_NO_UNROLL
    for (int half = 1; half < lists.length; half *= 2) {
      order_pairs(half, 2 * half - 1);
      KACHEL_NO_UNROLL
      for (int distance = half / 2; distance > 0; distance /= 2) order_pairs(distance, distance);
    }
    sync_shared(kThreads);
    KACHEL_NO_UNROLL
    for (int i = thread_index(); i < kRanks; i += kThreads) {
      const Item item(first + i, lists.count, lists.length);
      put(arguments, item.row, item.list, item.place, bit_cast<u64>(Shared::read<8>(staged(i), true)));
    }
  }

  /// Each index that lacks the bit `half` gets the higher of its own rank and that of the index XOR `flipped`.
  static KACHEL_DEVICE void order_pairs(int half, int flipped) {
    sync_shared(kThreads);
    KACHEL_UNROLL
    for (int i = 0; i < kRanks / 2; i += kThreads) {
      const int pair = i + thread_index();
      const int low = pair + (pair & -half);
      const Packet<8> first = Shared::read<8>(staged(low), true);
      const Packet<8> second = Shared::read<8>(staged(low ^ flipped), true);
      const bool swaps = bit_cast<u64>(first) < bit_cast<u64>(second);
      Shared::write(staged(low), second, swaps);
      Shared::write(staged(low ^ flipped), first, swaps);
    }
  }

  /// A rank's new place is its own plus the number of those ahead of it in the other list, which a bisection counts.
  static KACHEL_DEVICE void merge(const Arguments& arguments) {
    const RankLists& lists = arguments.from;
    const Item item(block_index() * kThreads + thread_index(), 2 * arguments.to.count, lists.length);
    if (item.row >= arguments.x.rows) return;
    const auto rank_at = [&](int list, int place) KACHEL_INLINE_LAMBDA {
      return bit_cast<u64>(Global::read<8>(address_in(lists, item.row, list, place), list < lists.count));
    };
    const u64 rank = rank_at(item.list, item.place);
    int ahead = 0;
    KACHEL_NO_UNROLL
    for (int end = lists.length; ahead < end;) {
      const int middle = (ahead + end) / 2;
      // Only zeros can be equal, and those of the first list go first.
      const bool is_ahead = rank_at(item.list ^ 1, middle) + item.list % 2 > rank;
      ahead = is_ahead ? middle + 1 : ahead;
      end = is_ahead ? end : middle;
    }
    put(arguments, item.row, item.list / 2, item.place + ahead, rank);
  }
};

}  // namespace kachel::detail
