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
    KACHEL_NO_UNROLL
    for (int partial = work.first_partial; partial < work.first_partial + work.partials; ++partial) {
      KACHEL_UNROLL
      for (int row = 0; row < kRows; ++row) {
        Row values;
        load_tile(values, window(arguments, partial, row));
        KACHEL_UNROLL
        for (int e = 0; e < 4; ++e) sums.words[4 * row + e] += values.words[e];
      }
    }
  }

 private:
  static constexpr int kRows = Sums::kElements / 4;
  static constexpr int kCols = 4 * kThreads<C>.consumers;
  static constexpr Distribution kRow = Distribution{}.repeat(Axis::col, 4).spread(Axis::col, kCols / 4);

  using Row = Tile<Sums::kType, kRow>;
  using View = GlobalView<Sums::kType, Access{.vector_bytes = 16, .guard_rows = false, .guard_cols = false}>;

  static KACHEL_DEVICE Window<View, kRow> window(const GemmArguments& arguments, int partial, int row) {
    constexpr int kBlocks = C.unstable.multicast;
    const int first_row = (partial * kBlocks + block_index() % kBlocks) * kRows;
    return make_window<kRow>(View({arguments.stream.parts, 0, kCols, kCols}), {first_row, 0}).moved({row, 0});
  }
};

}  // namespace kachel::detail
