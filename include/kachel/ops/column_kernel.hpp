// Reduces the columns of a matrix, whose rows and columns are any dimensions of a tensor. Lanes lie along its
// contiguous axis, so that their loads coalesce, and the threads that share a column take turns at its rows.
#pragma once

#include "kachel/ops/column_arguments.hpp"
#include "kachel/ops/reduction.hpp"
#include "kachel/tile/descriptor_view.hpp"
#include "kachel/tile/load_store.hpp"
#include "kachel/tile/sync.hpp"

namespace kachel::detail {

template <ColumnConfig C>
struct ColumnKernel {
  using Arguments = ColumnArguments;
  static constexpr int kThreads = ColumnConfig::kThreads;
  static constexpr int kBlocksPerSm = C.x_form.row_digits > 1 ? 2 : 4;

  static KACHEL_DEVICE void run(const Arguments& arguments) {
    const int across = arguments.across;
    const int down = kThreads / across;
    const int thread = C.along == Axis::col ? thread_index() : thread_index() % down * across + thread_index() / down;
    const int segment = block_index() / arguments.tiles;
    const int tile = block_index() % arguments.tiles;
    const int first_row = segment * arguments.segment_rows;
    const Coord own = Coord{0, tile * across * kCols} + Coord{thread / across * kRows, thread % across * kCols};
    const Coord shape{lesser(arguments.segment_rows, arguments.x.rows - first_row), arguments.x.cols};
    wait_for_previous_kernel();
    let_next_kernel_start();
    Totals totals = fold(Source(arguments.x).slice({first_row, 0}, shape), own, down * kRows);
    // The upper half of the threads that are left hand their totals to the lower half.
    const Stage stage(shared_memory());
    KACHEL_NO_UNROLL
    for (int half = kThreads / 2; half >= across; half /= 2) {
      if (thread >= half && thread < 2 * half) store_tile(make_window<kOwn>(stage, {thread, 0}, 0), totals);
      sync_shared(kThreads);
      if (thread < half) map_tile(totals, Op{}, totals, loaded<kOwn>(make_window<kOwn>(stage, {thread + half, 0}, 0)));
    }
    if (thread >= across) return;
    map_tile(totals, [&](float total) KACHEL_INLINE_LAMBDA { return Op::result(total, arguments.count); }, totals);
    convert_and_store_tile(make_window<kOwn>(Sink(arguments.out), {segment, own.col}, 0), totals);
  }

 private:
  static constexpr int kCols = C.cols();
  static constexpr int kRows = C.run / kCols;
  static constexpr Distribution kRun = Distribution{}.repeat(C.along, C.run);
  static constexpr Distribution kOwn = Distribution{}.repeat(Axis::col, kCols);
  static constexpr int kLoads = C.loads();
  using Op = Reducing<C.op>;
  using Totals = Tile<Type::fp32, kOwn>;
  using Source = DescriptorView<C.x, C.x_form, Access{C.run * bits_of(C.x) / 8, C.along}>;
  using Sink = DescriptorView<C.out, C.out_form>;
  using Stage = SharedView<Type::fp32, Layout::strided(kThreads, kCols, kCols)>;

  /// Folds a run from every `step`-th row from `own` on. A long chain of sums would lose digits, so each pass has its
  /// own.
  static KACHEL_DEVICE Totals fold(const Source& x, Coord own, int step) {
    Totals totals;
    fill_tile(totals, Op::kNeutral);
    auto window = make_window<kRun>(x, own, 0);
    KACHEL_NO_UNROLL
    for (int left = x.shape().row - own.row; left > 0; left -= kLoads * step) {
      Tile<C.x, kRun> runs[kLoads];
      KACHEL_UNROLL
      for (int i = 0; i < kLoads; ++i) {
        load_tile(runs[i], window);
        window.move({step, 0});
      }
      Totals pass;
      KACHEL_UNROLL
      for (int e = 0; e < C.run; ++e) {
        float partial = Op::term(runs[0].get(e));
        KACHEL_UNROLL
        for (int i = 1; i < kLoads; ++i) {
          // Rows past the end are zeros, which a sum can take.
          if (Op::kAdds || i * step < left) partial = Op{}(partial, Op::term(runs[i].get(e)));
        }
        pass.set(e % kCols, e < kCols ? partial : Op{}(pass.get(0), partial));
      }
      map_tile(totals, Op{}, totals, pass);
    }
    return totals;
  }
};

}  // namespace kachel::detail
