// Each token gathers its experts' results, and sums them by their weights, in fp32 and in the order of its slots.
#pragma once

#include "kachel/ops/moe/combine_arguments.hpp"
#include "kachel/tile/arithmetic.hpp"
#include "kachel/tile/sync.hpp"

namespace kachel::detail {

template <CombineConfig C>
struct CombineKernel {
  using Arguments = CombineArguments;
  static constexpr int kThreads = Arguments::kThreads;
  static constexpr int kBlocksPerSm = 4;

  static KACHEL_DEVICE void run(const Arguments& arguments) {
    const int token = arguments.pieces.quotient(block_index());
    const int col = ((block_index() - token * arguments.pieces.value) * kThreads + thread_index()) * kLength;
    wait_for_previous_kernel();
    let_next_kernel_start();
    Tile<Type::fp32, kRun> sums;
    KACHEL_NO_UNROLL
    for (int first = 0; first < arguments.ids.cols; first += kInFlight) add_slots(arguments, {token, first}, col, sums);
    const GlobalView<C.type, Access{.vector_bytes = C.vectors ? Arguments::kRunBytes : 0}> out(arguments.out);
    convert_and_store_tile(make_window<kRun>(out, {token, col}, 0), sums);
  }

 private:
  static constexpr int kLength = Arguments::kRunBytes * 8 / bits_of(C.type);
  static constexpr int kInFlight = 8;
  static constexpr Distribution kRun = Distribution{}.repeat(Axis::col, kLength);
  static constexpr Distribution kSlots = Distribution{}.repeat(Axis::col, kInFlight);

  template <Type T>
  static KACHEL_DEVICE auto slots_of(const StridedArray& array, Coord first) {
    return loaded<kSlots>(make_window<kSlots>(GlobalView<T>(array), first, 0));
  }

  static KACHEL_DEVICE void add_slots(const Arguments& arguments, Coord first, int col, Tile<Type::fp32, kRun>& sums) {
    const auto ids = slots_of<Type::int32>(arguments.ids, first);
    const auto sorted_rows = slots_of<Type::int32>(arguments.row_of, first);
    const auto weights = slots_of<C.weight>(arguments.weights, first);
    const GlobalView<C.type, Access{.vector_bytes = Arguments::kRunBytes}> rows(arguments.rows);
    Tile<C.type, kRun> runs[kInFlight];
    bool counts[kInFlight];
    KACHEL_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      counts[i] = first.col + i < arguments.ids.cols && below(static_cast<int>(ids.code(i)), arguments.experts);
      const int row = arguments.row_of.rows > 0 ? static_cast<int>(sorted_rows.code(i))
                                                : first.row * arguments.ids.cols + first.col + i;
      load_tile(runs[i], make_window<kRun>(rows, {counts[i] ? row : -1, col}, 0));
    }
    KACHEL_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      // A slot of no expert adds 0 even if its weight is NaN.
      const float weight = counts[i] ? weights.get(i) : 0;
      map_tile(
          sums, [weight](float sum, float value) KACHEL_INLINE_LAMBDA { return sum + weight * value; }, sums, runs[i]);
    }
  }
};

}  // namespace kachel::detail
