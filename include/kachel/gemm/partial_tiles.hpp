// Stream-K keeps accumulators in the workspace as the threads hold them, and adds them up in the order of K.
#pragma once

#include "kachel/gemm/accumulator.hpp"
#include "kachel/gemm/scheduler.hpp"

namespace kachel::detail {

template <Config C>
class PartialTiles {
  using Sums = typename Accumulator<C>::Sums;

 public:
  static KACHEL_DEVICE void store(const GemmArguments& arguments, const Work& work, const Sums& sums) {
    KACHEL_UNROLL
    for (int row = 0; row < kRows; ++row) {
      Row values;
      values.set_packet(0, sums.template packet<16>(4 * row));
      store_tile(window(arguments, work.first_partial, row), values);
    }
  }

  static KACHEL_DEVICE void add_up(const GemmArguments& arguments, const Work& work, Sums& sums) {
    const int end = work.first_partial + work.partials;
    int partial = work.first_partial;
    if constexpr (kAtOnce > 1) {
      KACHEL_NO_UNROLL
      for (; partial + kAtOnce <= end; partial += kAtOnce) add<kAtOnce>(arguments, partial, sums);
    }
    KACHEL_NO_UNROLL
    for (; partial < end; ++partial) add<1>(arguments, partial, sums);
  }

 private:
  /// The loads of this many small tiles are in flight together, since each trip to the L2 takes most of a microsecond.
  static constexpr int kAtOnce =
      is_specialised(C) && !C.persistent ? lesser((kThreads<C>.registers - 48) / Sums::kElements - 1, 4) : 1;
  static constexpr int kRows = Sums::kElements / 4;
  static constexpr int kCols = 4 * kThreads<C>.consumers;
  static constexpr Distribution kRow = Distribution{}.repeat(Axis::col, 4).spread(Axis::col, kCols / 4);

  using Row = Tile<Sums::kType, kRow>;
  using View = GlobalView<Sums::kType, Access{.vector_bytes = 16, .guard_rows = false, .guard_cols = false}>;

  template <int Count>
  static KACHEL_DEVICE void add(const GemmArguments& arguments, int first, Sums& sums) {
    KACHEL_UNROLL
    for (int i = 0; i < Count * kRows; ++i) {
      Row values;
      load_tile(values, window(arguments, first + i / kRows, i % kRows));
      KACHEL_UNROLL
      for (int e = 0; e < 4; ++e) sums.words[4 * (i % kRows) + e] += values.words[e];
    }
  }

  static KACHEL_DEVICE Window<View, kRow> window(const GemmArguments& arguments, int partial, int row) {
    constexpr int kBlocks = C.unstable.multicast;
    const int first_row = (partial * kBlocks + block_index() % kBlocks) * kRows;
    return make_window<kRow>(View({arguments.stream.parts, 0, kCols, kCols}), {first_row, 0}).moved({row, 0});
  }
};

}  // namespace kachel::detail
