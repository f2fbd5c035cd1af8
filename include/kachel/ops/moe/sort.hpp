// Sorts the places of a router's ids by expert, stably and with no atomics. A few ids take one launch, in which each
// expert picks out its own. Many take a radix sort, which has a single pass for up to 512 experts.
#pragma once

#include "kachel/ops/moe/sort_arguments.hpp"
#include "kachel/tile/lanes.hpp"
#include "kachel/tile/load_store.hpp"
#include "kachel/tile/reduce.hpp"

namespace kachel::detail {

struct MoeSortKernel {
  using Arguments = MoeSortArguments;
  static constexpr int kThreads = Arguments::kThreads;
  static constexpr int kBlocksPerSm = 2;

  static KACHEL_DEVICE void run(const Arguments& arguments) {
    wait_for_previous_kernel();
    let_next_kernel_start();
    switch (arguments.phase) {
      case Arguments::Phase::direct: return sort_directly(arguments);
      case Arguments::Phase::rank: return rank(arguments);
      case Arguments::Phase::scan: return scan(arguments);
      case Arguments::Phase::scatter: return scatter(arguments);
      case Arguments::Phase::search: return search(arguments);
    }
  }

 private:
  static constexpr int kWarps = kThreads / kLanes;
  static constexpr int kRun = Arguments::kRun;
  static constexpr int kBins = Arguments::kBins;
  static constexpr int kRounds = Arguments::kRounds;
  static_assert(kBins == kThreads, "a thread looks after one digit");

  using Integers = GlobalView<Type::int32>;
  /// It has a row for each warp.
  using Table = SharedView<Type::int32, Layout::strided(kWarps, kBins, kBins, 1)>;

  struct Add {
    KACHEL_DEVICE int operator()(int a, int b) const { return a + b; }
  };

  /// Unlike warp_index(), this needs no other lane.
  static KACHEL_DEVICE int own_warp() { return static_cast<int>(static_cast<u32>(thread_index()) / kLanes); }

  template <class View>
  static KACHEL_DEVICE int read(const View& view, Coord where) {
    return static_cast<int>(load_element(view, where).code(0));
  }

  template <class View>
  static KACHEL_DEVICE void write(const View& view, Coord where, int value) {
    Tile<Type::int32, Distribution{}> element;
    element.set_code(0, static_cast<u32>(value));
    store_element(view, where, element);
  }

  static KACHEL_DEVICE void put(const Arguments& arguments, int index, int place) {
    write(Integers(arguments.order), {0, index}, place);
    write(Integers(arguments.inverse), {0, place}, index);
  }

  /// Returns `experts` for an id out of range, and one more for a place that the ids lack.
  static KACHEL_DEVICE int key_at(const Arguments& arguments, int place) {
    const int token = arguments.slots.quotient(place);
    const int id = read(Integers(arguments.ids), {token, place - token * arguments.slots.value});
    return !below(place, arguments.count) ? arguments.experts + 1
           : below(id, arguments.experts) ? id
                                          : arguments.experts;
  }

  // ---- In one launch

  /// A lane's runs in its warp's share of the ids. If there is only one, it is read once.
  class Runs {
   public:
    KACHEL_DEVICE Runs(const Arguments& arguments, int member)
        : arguments_(arguments), first_((member * arguments.steps * kLanes + lane_index()) * kRun) {}

    /// Calls body(keys, the place of the first) for each.
    template <class Body>
    KACHEL_DEVICE void for_each(const Body& body) {
      KACHEL_NO_UNROLL
      for (int step = 0; step < arguments_.steps; ++step) {
        const int first = first_ + step * kLanes * kRun;
        if (step != held_step_) {
          KACHEL_UNROLL
          for (int i = 0; i < kRun; ++i) keys_[i] = key_at(arguments_, first + i);
        }
        held_step_ = step;
        body(keys_, first);
      }
    }

   private:
    const Arguments& arguments_;
    int first_;
    int held_step_ = -1;
    int keys_[kRun] = {};
  };

  static KACHEL_DEVICE int count_below(const int (&keys)[kRun], int limit) {
    int count = 0;
    KACHEL_UNROLL
    for (int i = 0; i < kRun; ++i) count += keys[i] < limit ? 1 : 0;
    return count;
  }

  /// The ids out of range act as one more expert, who puts -1 into the end of the order.
  static KACHEL_DEVICE void sort_directly(const Arguments& arguments) {
    const int warp = own_warp();
    const int member = warp & ((1 << arguments.team_bits) - 1);
    const int expert = (block_index() * kWarps + warp) >> arguments.team_bits;
    int before = 0;
    int through = 0;
    Runs runs(arguments, member);
    runs.for_each([&](const int (&keys)[kRun], int /*first*/) KACHEL_INLINE_LAMBDA {
      before += count_below(keys, expert);
      through += count_below(keys, expert + 1);
    });
    int next = reduce_lanes(before, Add{});
    int end = reduce_lanes(through, Add{});
    if (arguments.team_bits > 0) {
      const Table table(shared_memory());
      const int lane = lane_index();
      if (lane < 2) write(table, {warp, lane}, lane == 0 ? next : end);
      sync_shared(kThreads);
      const auto of_member = [&](int col) KACHEL_INLINE_LAMBDA {
        return lane < 1 << arguments.team_bits ? read(table, {warp - member + lane, col}) : 0;
      };
      next = reduce_lanes(of_member(lane < member ? 1 : 0), Add{});
      end = reduce_lanes(of_member(1), Add{});
    }
    if (expert > arguments.experts) return;
    if (member == 0 && lane_index() == 0) write(Integers(arguments.offsets), {0, expert}, end);
    if (next < end) pick_out(arguments, runs, expert, next);
  }

  static KACHEL_DEVICE void pick_out(const Arguments& arguments, Runs& runs, int expert, int next) {
    runs.for_each([&](const int (&keys)[kRun], int first) KACHEL_INLINE_LAMBDA {
      const int own = count_below(keys, expert + 1) - count_below(keys, expert);
      const int through = scan_lanes(own, Add{});
      int at = next + through - own;
      KACHEL_UNROLL
      for (int i = 0; i < kRun; ++i) {
        if (keys[i] == expert) put(arguments, at++, expert < arguments.experts ? first + i : -1);
      }
      next += from_one_lane(through, kLanes - 1);
    });
  }

  // ---- The radix sort

  /// A warp has a stretch of its block's tile, and takes that in rounds.
  static KACHEL_DEVICE int index_in(int round) {
    return block_index() * Arguments::kTile + (own_warp() * kRounds + round) * kLanes + lane_index();
  }

  static KACHEL_DEVICE int place_at(const Arguments& arguments, int index) {
    if (arguments.from.data == nullptr || index >= arguments.count) return index;
    return read(Integers(arguments.from), {0, index});
  }

  /// Returns how many equal digits this warp has met before, and counts this round's in its row of the table.
  static KACHEL_DEVICE int rank_in_warp(const Table& table, int digit) {
    const Coord bin{own_warp(), greater(digit, 0)};
    const int earlier = read(table, bin);
    const EqualLanes equal = equal_lanes<Arguments::kDigitBits + 1>(digit);
    sync_warp();
    if (digit >= 0 && equal.before == 0) write(table, bin, earlier + equal.count);
    sync_warp();
    return earlier + equal.before;
  }

  static KACHEL_DEVICE void rank(const Arguments& arguments) {
    const Table table(shared_memory());
    int digits[kRounds];
    int ranks[kRounds];
    KACHEL_UNROLL
    for (int round = 0; round < kRounds; ++round) {
      const int key = key_at(arguments, place_at(arguments, index_in(round)));
      digits[round] = key < arguments.experts ? key >> arguments.shift & (kBins - 1) : -1;
    }
    for (int bin = lane_index(); bin < arguments.bins; bin += kLanes) write(table, {own_warp(), bin}, 0);
    sync_warp();
    KACHEL_UNROLL
    for (int round = 0; round < kRounds; ++round) ranks[round] = rank_in_warp(table, digits[round]);
    sync_shared(kThreads);
    if (thread_index() < arguments.bins) {
      write(Integers(arguments.counts), {thread_index(), block_index()}, scan_over_warps(table, thread_index()));
    }
    sync_shared(kThreads);
    KACHEL_UNROLL
    for (int round = 0; round < kRounds; ++round) {
      const int digit = digits[round];
      const int entry = digit < 0 ? -1 : (ranks[round] + read(table, {own_warp(), digit})) * kBins + digit;
      write(Integers(arguments.ranks), {0, index_in(round)}, entry);
    }
  }

  /// Makes each warp's count of a digit the sum of those before it, and returns the sum of all.
  static KACHEL_DEVICE int scan_over_warps(const Table& table, int bin) {
    int counts[kWarps];
    KACHEL_UNROLL
    for (int warp = 0; warp < kWarps; ++warp) counts[warp] = read(table, {warp, bin});
    int sum = 0;
    KACHEL_UNROLL
    for (int warp = 0; warp < kWarps; ++warp) {
      write(table, {warp, bin}, sum);
      sum += counts[warp];
    }
    return sum;
  }

  /// A warp takes one digit through all tiles.
  static KACHEL_DEVICE void scan(const Arguments& arguments) {
    const Integers counts(arguments.counts);
    const int bin = block_index() * kWarps + own_warp();
    int total = 0;
    KACHEL_NO_UNROLL
    for (int first = lane_index(); first - lane_index() < counts.shape().col; first += kLanes * kRun) {
      int own[kRun];
      KACHEL_UNROLL
      for (int i = 0; i < kRun; ++i) own[i] = read(counts, {bin, first + i * kLanes});
      KACHEL_UNROLL
      for (int i = 0; i < kRun; ++i) {
        const int through = scan_lanes(own[i], Add{});
        write(counts, {bin, first + i * kLanes}, total + through - own[i]);
        total += from_one_lane(through, kLanes - 1);
      }
    }
    if (lane_index() == 0) write(Integers(arguments.totals), {0, bin}, total);
  }

  static KACHEL_DEVICE void scatter(const Arguments& arguments) {
    const Table table(shared_memory());
    const int bin = thread_index();
    const int own = read(Integers(arguments.totals), {0, bin});
    const int in_earlier_tiles = read(Integers(arguments.counts), {bin, block_index()});
    int entries[kRounds];
    int places[kRounds];
    KACHEL_UNROLL
    for (int round = 0; round < kRounds; ++round) {
      entries[round] = read(Integers(arguments.ranks), {0, index_in(round)});
      places[round] = place_at(arguments, index_in(round));
    }

    // Row 1 of the table gets each warp's sum of the totals, and row 0 where each digit starts for this tile.
    const int lane = lane_index();
    const int within_warp = scan_lanes(own, Add{});
    if (lane == kLanes - 1) write(table, {1, own_warp()}, within_warp);
    sync_shared(kThreads);
    const int of_warp = lane < kWarps ? read(table, {1, lane}) : 0;
    const int end = within_warp + reduce_lanes(lane < own_warp() ? of_warp : 0, Add{});
    const int kept = reduce_lanes(of_warp, Add{});
    write(table, {0, bin}, end - own + in_earlier_tiles);
    if (block_index() == 0) write(Integers(arguments.offsets), {0, bin}, end);
    sync_shared(kThreads);

    KACHEL_UNROLL
    for (int round = 0; round < kRounds; ++round) {
      const int entry = entries[round];
      if (index_in(round) >= arguments.count) continue;
      if (entry >= 0) put(arguments, read(table, {0, entry % kBins}) + entry / kBins, places[round]);
      if (index_in(round) >= kept) write(Integers(arguments.order), {0, index_in(round)}, -1);
    }
  }

  static KACHEL_DEVICE void search(const Arguments& arguments) {
    const int expert = block_index() * kThreads + thread_index();
    int low = 0;
    for (int high = expert < arguments.experts ? arguments.count : 0; low < high;) {
      const int middle = low + (high - low) / 2;
      if (key_at(arguments, read(Integers(arguments.order), {0, middle})) <= expert) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    write(Integers(arguments.offsets), {0, expert}, low);
  }
};

}  // namespace kachel::detail
