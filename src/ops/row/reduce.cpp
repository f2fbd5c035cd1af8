#include "ops/row/reduce.hpp"

#include <bit>

#include "kachel/ops/column_arguments.hpp"
#include "ops/row/tuning.hpp"

namespace kachel::detail::op {

KACHEL_FIELDS(ColumnConfig, KACHEL_FACT(op), KACHEL_FACT(x), KACHEL_FACT(out), KACHEL_FACT(run))

namespace {

struct ColumnKernels {
  using Config = ColumnConfig;

  static KernelSource source(const Config& config) {
    return kernel_source({"reduce_columns", "ops/column_kernel.hpp", "ColumnKernel<chosen()>"}, config);
  }
};

/// Only the last pass of a mean divides.
RowOp first_pass_of(RowOp op) { return op == RowOp::mean ? RowOp::sum : op; }

/// Gives an fp32 matrix in the call's scratch, if it can have that.
std::optional<Matrix> partial_results(const Matrix& x, std::int64_t rows, std::int64_t cols, Launcher& launcher) {
  void* const memory = launcher.scratch(sizeof(float) * rows * cols);
  return memory == nullptr ? std::nullopt : std::optional(Matrix{memory, Type::fp32, x.device, rows, cols});
}

/// Shares the columns of a matrix out among blocks.
class ColumnPass {
 public:
  /// A block reads up to `width_bytes` of a row.
  ColumnPass(RowOp op, const Matrix& x, int width_bytes) : x_(x) {
    const int bytes = bytes_of(x.type);
    config_ = {.op = op, .x = x.type, .run = static_cast<u8>(std::min(widest_access(x), kRowVectorBytes) / bytes)};
    const auto runs = static_cast<std::uint64_t>(x.cols / config_.run);
    across_ = static_cast<int>(std::min<std::uint64_t>(std::bit_ceil(runs), width_bytes / (config_.run * bytes)));
    // Tall blocks would have no rows for most of their threads.
    while (across_ < ColumnConfig::kThreads && across_ < static_cast<std::int64_t>(runs) && rows_of_a_loop() > x.rows)
      across_ *= 2;
  }

  /// Gives each column a block of its own, so that the order of its sum depends on nothing but its length.
  ColumnPass(RowOp op, const Matrix& x) : x_(x), config_{.op = op, .x = x.type} {}

  std::int64_t tiles() const { return ceil_div<std::int64_t>(x_.cols, across_ * config_.run); }

  /// Returns the rows of a segment that give the GPU enough blocks, with a few loops each and no long chain of sums.
  std::int64_t best_segment(const Hardware& hardware) const {
    const std::int64_t loops = ceil_div(x_.rows, rows_of_a_loop());
    const std::int64_t wanted = ceil_div<std::int64_t>(loops * tiles(), kColumnBlocksPerSm * hardware.sm_count);
    return std::clamp<std::int64_t>(wanted, kFewestColumnLoops, kMostColumnLoops) * rows_of_a_loop();
  }

  /// `out` has a row for each segment.
  void launch(Launcher& launcher, std::int64_t segment_rows, const Matrix& out, std::int64_t count) const {
    ColumnConfig config = config_;
    config.out = out.type;
    if (out.rows > 1) config.op = first_pass_of(config.op);
    launcher.launch(launcher.plan<ColumnKernels>(config),
                    {.blocks = tiles() * out.rows,
                     .threads = ColumnConfig::kThreads,
                     .shared_bytes = config.shared_bytes(),
                     .overlap = true},
                    ColumnArguments{strided(x_), strided(out), across_, static_cast<int>(tiles()),
                                    static_cast<int>(segment_rows), static_cast<int>(count)});
  }

 private:
  std::int64_t rows_of_a_loop() const { return std::int64_t{ColumnConfig::kThreads} / across_ * config_.loads(); }

  Matrix x_;
  ColumnConfig config_;
  int across_ = 1;
};

Matrix transposed(Matrix matrix) {
  std::swap(matrix.rows, matrix.cols);
  std::swap(matrix.row_stride, matrix.col_stride);
  return matrix;
}

/// Reduces the columns of x into the row `out`. Returns false if that would leave most of the GPU idle.
bool reduce_columns(RowOp op, const Matrix& x, const Matrix& out, Launcher& launcher) {
  const ColumnPass wide(op, x, kWideColumnBytes);
  const std::int64_t segment_rows = wide.best_segment(launcher.hardware());
  if (segment_rows >= x.rows) {
    wide.launch(launcher, x.rows, out, x.rows);
    return true;
  }
  if (const auto partial = partial_results(x, ceil_div(x.rows, segment_rows), x.cols, launcher)) {
    wide.launch(launcher, segment_rows, *partial, x.rows);
    ColumnPass(op, *partial, kNarrowColumnBytes).launch(launcher, partial->rows, out, x.rows);
    return true;
  }
  const ColumnPass narrow(op, x, kNarrowColumnBytes);
  if (narrow.tiles() * 4 < launcher.hardware().sm_count) return false;
  narrow.launch(launcher, x.rows, out, x.rows);
  return true;
}

/// The segments depend on the length alone, so the order of the sums does not change with the number of rows.
bool reduce_in_segments(const RowCall& call, const Matrix& x, const Matrix& out, Launcher& launcher) {
  const auto partial = partial_results(x, x.rows, ceil_div<std::int64_t>(x.cols, kReducedSegment), launcher);
  if (!partial) return false;
  launch_matrices({.op = first_pass_of(call.op), .x = call.x, .group_size = kReducedSegment}, {.x = x, .out = *partial},
                  launcher);
  ColumnPass(call.op, transposed(*partial)).launch(launcher, partial->cols, transposed(out), x.cols);
  return true;
}

/// A workspace that is enough for few rows and not for many would make their bits differ.
void check_invariant_workspace(const Launcher& launcher) {
  const std::size_t limit = launcher.scratch_limit();
  if (!launcher.batch_invariant() || limit == 0 || limit == ScratchSource{}.limit) return;
  throw BadCall(fmt::format(
      "workspace_bytes is {}, which is too little for batch_invariant. Give what reduce_workspace_bytes asks for",
      limit));
}

}  // namespace

void launch_reduction(RowOp op, const Tensor& x, const Tensor& out, Launcher& launcher) {
  const RowCall call{.op = op, .x = &x};
  for_each_matrix<2>(launcher, {&x, &out}, [&](Launcher& each, const std::array<Matrix, 2>& m) {
    const auto& [rows, results] = m;
    // A config names the row kernel's fields, and only that kernel's order is the same for any number of rows.
    const bool is_transposed = rows.rows > 1 && rows.cols > 1 && rows.row_stride == 1 && each.constraints().empty();
    if (is_transposed && reduce_columns(op, transposed(rows), transposed(results), each)) return;
    if (rows.cols > kLongestWholeRow) {
      if (reduce_in_segments(call, rows, results, each)) return;
      check_invariant_workspace(each);
    }
    launch_matrices(call, {.x = rows, .out = results}, each);
  });
}

}  // namespace kachel::detail::op
