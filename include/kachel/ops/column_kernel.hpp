// Reduces the columns of a matrix whose rows are contiguous. Lanes lie along a row, so that their loads coalesce, and
// the rest of the block's threads take turns at the rows.
#pragma once

#include "kachel/ops/column_arguments.hpp"
#include "kachel/ops/reduction.hpp"
#include "kachel/tile/sync.hpp"

namespace kachel::detail {

template <ColumnConfig C>
struct ColumnKernel {
  using Arguments = ColumnArguments;
  static constexpr int kThreads = ColumnConfig::kThreads;
  static constexpr int kBlocksPerSm = 4;

  static KACHEL_DEVICE void run(const Arguments& arguments) {
    const int thread = thread_index();
    const int segment = block_index() / arguments.tiles;
    const int tile = block_index() % arguments.tiles;
    const int first_row = segment * arguments.segment_rows;
    const Coord own{thread / arguments.across, (tile * arguments.across + thread % arguments.across) * C.run};
    const Coord shape{lesser(arguments.segment_rows, arguments.x.rows - first_row), arguments.x.cols};
    wait_for_previous_kernel();
    let_next_kernel_start();
    Totals totals = fold(Source(arguments.x).slice({first_row, 0}, shape), own, kThreads / arguments.across);
    // The upper half of the threads that are left hand their totals to the lower half.
    const Stage stage(shared_memory());
    KACHEL_NO_UNROLL
    for (int half = kThreads / 2; half >= arguments.across; half /= 2) {
      if (thread >= half && thread < 2 * half) store_tile(make_window<kRun>(stage, {thread, 0}, 0), totals);
      sync_shared(kThreads);
      if (thread < half) map_tile(totals, Op{}, totals, loaded<kRun>(make_window<kRun>(stage, {thread + half, 0}, 0)));
    }
    if (thread >= arguments.across) return;
    map_tile(totals, [&](float total) KACHEL_INLINE_LAMBDA { return Op::result(total, arguments.count); }, totals);
    convert_and_store_tile(make_window<kRun>(GlobalView<C.out>(arguments.out), {segment, own.col}, 0), totals);
  }

 private:
  static constexpr Distribution kRun = Distribution{}.repeat(Axis::col, C.run);
  static constexpr int kLoads = C.loads();
  using Op = Reducing<C.op>;
  using Totals = Tile<Type::fp32, kRun>;
  using Source = GlobalView<C.x, Access{.vector_bytes = C.run * bits_of(C.x) / 8}>;
  using Stage = SharedView<Type::fp32, Layout::strided(kThreads, C.run, C.run)>;

  /// Folds every `down`-th row from `own` on. A long chain of sums would lose digits, so each pass has its own.
  static KACHEL_DEVICE Totals fold(const Source& x, Coord own, int down) {
    Totals totals;
    fill_tile(totals, Op::kNeutral);
    auto window = make_window<kRun>(x, own, 0);
    KACHEL_NO_UNROLL
    for (int left = x.shape().row - own.row; left > 0; left -= kLoads * down) {
      Tile<C.x, kRun> rows[kLoads];
      KACHEL_UNROLL
      for (int i = 0; i < kLoads; ++i) {
        load_tile(rows[i], window);
        window.move({down, 0});
      }
      KACHEL_UNROLL
      for (int e = 0; e < C.run; ++e) {
        float partial = Op::term(rows[0].get(e));
        KACHEL_UNROLL
        for (int i = 1; i < kLoads; ++i) {
          // Rows past the end are zeros, which a sum can take.
          if (Op::kAdds || i * down < left) partial = Op{}(partial, Op::term(rows[i].get(e)));
        }
        totals.set(e, Op{}(totals.get(e), partial));
      }
    }
    return totals;
  }
};

}  // namespace kachel::detail
