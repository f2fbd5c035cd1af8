// Gathers a matrix's columns in another order. Rows pass through shared memory, so that global memory sees only whole
// vectors.
#pragma once

#include "kachel/gemm/experts.hpp"
#include "kachel/ops/align.hpp"
#include "kachel/tile/sync.hpp"

namespace kachel::detail {

/// The source's rows are aligned to 16 bytes. Only the size of T matters.
template <Type T>
struct GatherColumnsKernel {
  using Arguments = AlignArguments;
  static constexpr int kThreads = AlignArguments::kThreads;
  static constexpr int kBlocksPerSm = 4;

  static KACHEL_DEVICE void run(const Arguments& arguments) {
    wait_for_previous_kernel();
    let_next_kernel_start();
    const int first = block_index() * arguments.staged_rows;
    const int rows = lesser(arguments.staged_rows, arguments.to.rows - first);
    StridedArray source = arguments.from;
    if (arguments.offsets.cols > 0) source.rows = ExpertTiles<16>(arguments.offsets, source.rows).end_of_rows();
    stage_rows(Vectors(source), first, rows);
    sync_shared(kThreads);
    // Rows of one expert share their reads of the indices.
    const int together = arguments.columns.rows > 1 ? 1 : rows;
    KACHEL_NO_UNROLL
    for (int row = 0; row < rows; row += together) {
      write_rows(arguments, first, row, row + together, expert_to_gather_for(arguments, first + row));
    }
  }

 private:
  static constexpr int kVector = 128 / bits_of(T);
  static constexpr int kInFlight = 8;
  static constexpr Distribution kRun = Distribution{}.repeat(Axis::col, kVector);

  using Run = Tile<T, kRun>;
  using Columns = Tile<Type::int32, kRun>;
  using Vectors = GlobalView<T, Access{.vector_bytes = 16}>;
  using Indices = GlobalView<Type::int32, Access{.vector_bytes = 16}>;
  /// The rows lie end to end in it. A launch has only as much of it as they need.
  using Stage = SharedView<T, Layout::strided(1, AlignArguments::kMostStagedBytes / 16 * kVector, 0, 1)>;

  static KACHEL_DEVICE void stage_rows(const Vectors& source, int first, int rows) {
    const int length = source.shape().col;
    KACHEL_NO_UNROLL
    for (int start = thread_index() * kVector; start < rows * length; start += kInFlight * kThreads * kVector) {
      Run runs[kInFlight];
      KACHEL_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const int index = start + i * kThreads * kVector;
        if (index >= rows * length) break;
        load_tile(runs[i], make_window<kRun>(source, {first + index / length, index % length}, 0));
      }
      KACHEL_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const int index = start + i * kThreads * kVector;
        if (index >= rows * length) break;
        store_tile(make_window<kRun>(Stage(shared_memory()), {0, index}, 0), runs[i]);
      }
    }
  }

  /// Writes the staged rows from `begin` up to `end`. The first staged one is row `first` of the source.
  static KACHEL_DEVICE void write_rows(const Arguments& arguments, int first, int begin, int end, int expert) {
    KACHEL_NO_UNROLL
    for (int col = thread_index() * kVector; col < arguments.to.cols; col += kThreads * kVector) {
      const Columns columns = loaded<kRun>(make_window<kRun>(Indices(arguments.columns), {expert, col}, 0));
      KACHEL_NO_UNROLL
      for (int row = begin; row < end; ++row) {
        store_tile(make_window<kRun>(Vectors(arguments.to), {first + row, col}, 0),
                   gathered(row * arguments.from.cols, columns));
      }
    }
  }

  static KACHEL_DEVICE Run gathered(int row_start, const Columns& columns) {
    Run run;
    KACHEL_UNROLL
    for (int e = 0; e < kVector; ++e) {
      const int col = static_cast<int>(columns.code(e));
      const u32 code = load_element(Stage(shared_memory()), {0, row_start + greater(col, 0)}).code(0);
      run.set_code(e, col < 0 ? 0 : code);
    }
    return run;
  }
};

}  // namespace kachel::detail
