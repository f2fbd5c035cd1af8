// Transposes a batch of matrices. Each thread transposes run x run elements in its registers, and shared memory then
// brings together the runs that are neighbours in the result, so that both sides move whole lines in whole vectors.
#pragma once

#include "kachel/ops/transpose_arguments.hpp"
#include "kachel/tile/straddling.hpp"
#include "kachel/tile/sync.hpp"

namespace kachel::detail {

/// Threads lie along the rows, and each has a square of run x run, in which `first` is the faster axis.
KACHEL_CONSTEXPR Distribution transpose_squares(const TransposeConfig& c, Axis first) {
  const int squares = c.side() / c.run();
  const Distribution square = Distribution{}.repeat(first, c.run()).repeat(other(first), c.run());
  return square.spread(Axis::col, squares).spread(Axis::row, squares);
}

KACHEL_CONSTEXPR int bits_below(int power_of_two) { return power_of_two > 1 ? 1 + bits_below(power_of_two / 2) : 0; }

/// Neighbouring lanes write rows that are `run` apart. The swizzle sends those to different banks.
KACHEL_CONSTEXPR Layout transpose_stage(const TransposeConfig& c) {
  const int runs_in_all_banks = lesser(1024 / bits_of(c.type), c.side()) / c.run();
  const Layout line = Layout::linear(c.side() * c.side());
  return line.swizzle(0, bits_below(runs_in_all_banks), bits_below(c.run()), bits_below(c.side())).unmerge(0, c.side());
}

template <TransposeConfig C>
struct TransposeKernel {
  using Arguments = TransposeArguments;
  static constexpr int kThreads = TransposeConfig::kThreads;
  static constexpr int kBlocksPerSm = (C.ragged_x ? 768 : 1024) / TransposeConfig::kThreads;

  static KACHEL_DEVICE void run(const Arguments& arguments) {
    constexpr Distribution kTransposed = transpose_squares(C, Axis::row);
    const Stage stage(shared_memory());
    const int across = ceil_div(arguments.x.cols, C.side());
    const int down = ceil_div(arguments.x.rows, kOwnRows);
    const int matrix = block_index() / down / across;
    // Blocks that run together write long stretches, which matters more to the memory than long reads.
    const Coord corner{block_index() % down * kOwnRows, block_index() / down % across * C.side()};

    wait_for_previous_kernel();
    let_next_kernel_start();
    const Squares squares = load(in_batch<C.type>(arguments.x, arguments.x_stride, matrix), corner);
    store_tile(make_window<kTransposed.transposed()>(stage), transposed(rearranged<kTransposed>(squares)));
    sync_shared(kThreads);
    const StridedArray out = in_batch<C.type>(arguments.out, arguments.out_stride, matrix);
    if constexpr (C.ragged_out) {
      store_ragged(out, {corner.col, corner.row}, stage);
    } else {
      store_tile(make_window<kCopy>(Vectors(out), {corner.col, corner.row}), loaded<kCopy>(make_window<kCopy>(stage)));
    }
  }

 private:
  static constexpr int kVectorBytes = C.run() * bits_of(C.type) / 8;
  static constexpr int kOwnRows = C.own_rows();
  static constexpr Distribution kCopy = transpose_squares(C, Axis::col);
  static constexpr Distribution kRun = Distribution{}.repeat(Axis::col, C.run());

  using Run = Tile<C.type, kRun>;
  using Squares = Tile<C.type, kCopy>;
  using Stage = SharedView<C.type, transpose_stage(C)>;
  using Vectors = GlobalView<C.type, Access{.vector_bytes = kVectorBytes}>;
  using Singles = GlobalView<C.type>;

  static KACHEL_DEVICE Squares load(StridedArray x, Coord corner) {
    if constexpr (C.ragged_x) {
      const int col = corner.col + place<kCopy.thread>(thread_index()).col;
      x.col_stride = 1;  // now the compiler knows it
      if (col == 0 || col > x.cols - 2 * C.run()) return loaded<kCopy>(make_window<kCopy>(Singles(x), corner));
      x.cols -= x.cols % C.run();
      return loaded<kCopy>(make_window<kCopy>(StraddlingView<C.type, kVectorBytes>(x), corner));
    } else {
      return loaded<kCopy>(make_window<kCopy>(Vectors(x), corner));
    }
  }

  /// Each row of `out` is written from its next whole sector on. The threads that are left over write what lies before
  /// the first.
  static KACHEL_DEVICE void store_ragged(const StridedArray& out, Coord corner, const Stage& stage) {
    const Coord own = place<kCopy.thread>(thread_index());
    const int length = lesser(out.cols - corner.col, C.side());
    const bool is_left_over = own.col >= kOwnRows;
    if (is_left_over && corner.col > 0) return;
    KACHEL_UNROLL
    for (int i = 0; i < C.run(); ++i) {
      if (corner.row + own.row >= out.rows - i) return;
      char* const line = Singles(out).locate(corner + Coord{own.row + i, 0});
      const int head = static_cast<int>((0 - bit_cast<u64>(line)) % kSectorBytes * 8 / bits_of(C.type));
      const int col = is_left_over ? own.col - kOwnRows : own.col + head;
      store_run({line + bytes_for<C.type>(col), 1, (is_left_over ? lesser(head, length) : length) - col},
                run_at(stage, {own.row + i, col}), !is_left_over);
    }
  }

  static KACHEL_DEVICE Run run_at(const Stage& stage, Coord where) {
    const auto read = [&](int offset) KACHEL_INLINE_LAMBDA {
      const Coord whole{where.row, (where.col & -C.run()) + offset * 8 / bits_of(C.type)};
      return loaded<kRun>(make_window<kRun>(stage, whole, 0)).template packet<kVectorBytes>(0);
    };
    Run run;
    run.set_packet(0, straddled<kVectorBytes, kVectorBytes>(bytes_for<C.type>(where.col & (C.run() - 1)), read));
    return run;
  }

  /// As much of it as `line` has room for.
  static KACHEL_DEVICE void store_run(const StridedArray& line, const Run& run, bool is_aligned) {
    if (is_aligned && line.cols >= C.run()) {
      store_tile(make_window<kRun>(Vectors({line.data, 1, C.run()}), {}, 0), run);
    } else if (line.cols > 0) {
      store_tile(make_window<kRun>(Singles(line), {}, 0), run);
    }
  }
};

}  // namespace kachel::detail
