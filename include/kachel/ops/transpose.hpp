// Transposes a batch of matrices. Each thread turns run x run elements in its registers, and shared memory then brings
// together the runs that are neighbours in the result, so that both sides move whole lines in whole vectors.
#pragma once

#include "kachel/ops/transpose_arguments.hpp"
#include "kachel/tile/load_store.hpp"
#include "kachel/tile/sync.hpp"

namespace kachel::detail {

/// Threads lie along the rows, and each has squares of run x run, in which `first` is the faster axis.
KACHEL_CONSTEXPR Distribution transpose_squares(const TransposeConfig& c, Axis first) {
  const int squares = c.side / c.run;
  const int across = lesser(squares, int{kLanes});
  const int down = c.threads / across;
  const Distribution square = Distribution{}.repeat(first, c.run).repeat(other(first), c.run);
  const Distribution all = square.spread(Axis::col, across).spread(Axis::row, down);
  return all.repeat(Axis::col, squares / across).repeat(Axis::row, squares / down);
}

KACHEL_CONSTEXPR int bits_below(int power_of_two) { return power_of_two > 1 ? 1 + bits_below(power_of_two / 2) : 0; }

/// Neighbouring lanes write rows that are `run` apart. The swizzle sends those to different banks.
KACHEL_CONSTEXPR Layout transpose_stage(const TransposeConfig& c) {
  if (c.run == 1) return Layout::strided(c.side, c.side, c.pitch());
  const int runs_in_all_banks = lesser(1024 / bits_of(c.type), c.side) / c.run;
  const Layout line = Layout::linear(c.side * c.side);
  return line.swizzle(0, bits_below(runs_in_all_banks), bits_below(c.run), bits_below(c.side)).unmerge(0, c.side);
}

template <TransposeConfig C>
struct TransposeKernel {
  using Arguments = TransposeArguments;
  static constexpr int kThreads = C.threads;
  static constexpr int kBlocksPerSm = 1024 / C.threads;

  static KACHEL_DEVICE void run(const Arguments& arguments) {
    constexpr Distribution kCopy = transpose_squares(C, Axis::col);
    constexpr Distribution kTurned = transpose_squares(C, Axis::row);
    using Global = GlobalView<C.type, Access{.vector_bytes = C.run * bits_of(C.type) / 8}>;
    const SharedView<C.type, transpose_stage(C)> stage(shared_memory());

    const int across = ceil_div(arguments.x.cols, C.side);
    const int down = ceil_div(arguments.x.rows, C.side);
    const int matrix = block_index() / across / down;
    const Coord corner{block_index() / across % down * C.side, block_index() % across * C.side};
    const Global x(in_batch<C.type>(arguments.x, arguments.x_stride, matrix));
    const Global out(in_batch<C.type>(arguments.out, arguments.out_stride, matrix));

    wait_for_previous_kernel();
    let_next_kernel_start();
    Tile<C.type, kCopy> tile;
    load_tile(tile, make_window<kCopy>(x, corner));
    store_tile(make_window<kTurned.transposed()>(stage), transposed(rearranged<kTurned>(tile)));
    sync_shared(kThreads);
    load_tile(tile, make_window<kCopy>(stage));
    store_tile(make_window<kCopy>(out, {corner.col, corner.row}), tile);
  }
};

}  // namespace kachel::detail
