#include "ops/row/reduce.hpp"

#include <bit>

#include "kachel/ops/column_arguments.hpp"
#include "op/axes.hpp"
#include "ops/row/tuning.hpp"

namespace kachel::detail::op {

KACHEL_FIELDS(ColumnConfig, KACHEL_FACT(op), KACHEL_FACT(x), KACHEL_FACT(out), KACHEL_FACT(along), KACHEL_FACT(run),
              KACHEL_FACT(x_form), KACHEL_FACT(out_form))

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
std::optional<Matrix> partial_results(const Tensor& x, std::int64_t rows, std::int64_t cols, Launcher& launcher) {
  void* const memory = launcher.scratch(sizeof(float) * rows * cols);
  return memory == nullptr ? std::nullopt : std::optional(Matrix{memory, Type::fp32, x.device, rows, cols});
}

/// A dimension of one element needs no digit, and would then have a kernel of its own.
DescriptorForm form_of(const TensorDescriptor& matrix) {
  const DescriptorForm least = matrix.form();
  return {.row_digits = std::max<u8>(least.row_digits, 1), .col_digits = std::max<u8>(least.col_digits, 1)};
}

int power_of_two_from(std::int64_t value) {
  return static_cast<int>(std::bit_ceil(std::min<std::uint64_t>(value, 1024)));
}

/// Shares the columns of a matrix out among blocks.
class ColumnPass {
 public:
  /// Gives each column a block of its own, so that the order of its sum depends on nothing but its length.
  ColumnPass(RowOp op, const TensorDescriptor& x, Type type) : x_(x), config_{.op = op, .x = type} {}

  /// x is contiguous along an axis. If those are its columns, a block reads up to `width_bytes` of a row.
  ColumnPass(RowOp op, const TensorDescriptor& x, Type type, Axis along, int width_bytes) : ColumnPass(op, x, type) {
    const int run_bytes = std::max(x.vector_bytes(along), bytes_of(type));
    config_.along = along;
    config_.run = static_cast<u8>(run_bytes / bytes_of(type));
    const int enough = power_of_two_from(x.extent(1) / config_.cols());
    const int fewest_down =
        along == Axis::col ? 1 : std::min(kNarrowColumnBytes / run_bytes, power_of_two_from(rows()));
    across_ = along == Axis::col ? std::min(enough, width_bytes / run_bytes) : 1;
    // Tall blocks would have no rows for most of their threads.
    while (across_ < std::min(ColumnConfig::kThreads / fewest_down, enough) && rows_of_a_loop() > rows()) across_ *= 2;
  }

  std::int64_t rows() const { return x_.extent(0); }
  std::int64_t tiles() const { return ceil_div<std::int64_t>(x_.extent(1), across_ * config_.cols()); }

  /// Returns the rows of a segment that give the GPU enough blocks, with a few loops each and no long chain of sums.
  std::int64_t best_segment(const Hardware& hardware) const {
    const std::int64_t loops = ceil_div(rows(), rows_of_a_loop());
    const std::int64_t wanted = ceil_div<std::int64_t>(loops * tiles(), kColumnBlocksPerSm * hardware.sm_count);
    return std::clamp<std::int64_t>(wanted, kFewestColumnLoops, kMostColumnLoops) * rows_of_a_loop();
  }

  /// `out` has a row for each segment.
  void launch(Launcher& launcher, std::int64_t segment_rows, const TensorDescriptor& out, Type type,
              std::int64_t count) const {
    ColumnConfig config = config_;
    config.out = type;
    config.x_form = form_of(x_);
    config.out_form = form_of(out);
    if (out.extent(0) > 1) config.op = first_pass_of(config.op);
    launcher.launch(
        launcher.plan<ColumnKernels>(config),
        {.blocks = tiles() * out.extent(0),
         .threads = ColumnConfig::kThreads,
         .shared_bytes = config.shared_bytes(),
         .overlap = true},
        ColumnArguments{x_.for_kernel(config.x_form), out.for_kernel(config.out_form), across_,
                        static_cast<int>(tiles()), static_cast<int>(segment_rows), static_cast<int>(count)});
  }

 private:
  std::int64_t rows_of_a_loop() const {
    return std::int64_t{ColumnConfig::kThreads} / across_ * config_.loads() * (config_.run / config_.cols());
  }

  TensorDescriptor x_;
  ColumnConfig config_;
  int across_ = 1;
};

/// A reduction's walks, with the strides of x and then those of out, each kind with its fastest in x first.
struct ReductionWalks {
  ReductionWalks(const Tensor& x, const DimSet& dims, const Tensor& out) {
    const bool is_empty = has_no_elements(x.shape);
    for (std::size_t dim = 0, of_out = 0; dim < x.rank(); ++dim) {
      const Walk walk{x.shape[dim], {is_empty ? 0 : x.strides[dim], dims[dim] ? 0 : out.strides[of_out++]}};
      if (!dims[dim] || !is_empty) add_merged(dims[dim] ? reduced : kept, walk);
    }
    if (is_empty) reduced = {Walk{.extent = 0}};
    for (Walks* walks : {&reduced, &kept}) std::ranges::sort(*walks, {}, by_strides_of(0));
  }

  /// The reduced dimensions are the rows of the column kernel's matrix.
  Axis contiguous_axis() const {
    const auto step = by_strides_of(0);
    return kept.empty() || (!reduced.empty() && step(reduced[0]) < step(kept[0])) ? Axis::row : Axis::col;
  }

  Walks reduced;
  Walks kept;
};

/// Returns false, if it may, where it would leave most of the GPU idle.
bool reduce_columns(RowOp op, const Tensor& x, const ReductionWalks& walks, const Tensor& out, bool may_decline,
                    Launcher& launcher) {
  const TensorDescriptor from = describe_axes(x, 0, walks.reduced, walks.kept);
  const TensorDescriptor to = describe_axes(out, 1, {}, walks.kept);
  const ColumnPass wide(op, from, x.type, walks.contiguous_axis(), kWideColumnBytes);
  const std::int64_t rows = wide.rows();
  const std::int64_t segment_rows = wide.best_segment(launcher.hardware());
  if (segment_rows >= rows) {
    wide.launch(launcher, rows, to, out.type, rows);
    return true;
  }
  if (const auto partial = partial_results(x, ceil_div(rows, segment_rows), from.extent(1), launcher)) {
    const TensorDescriptor between(*partial);
    wide.launch(launcher, segment_rows, between, Type::fp32, rows);
    ColumnPass(op, between, Type::fp32, Axis::col, kNarrowColumnBytes)
        .launch(launcher, partial->rows, to, out.type, rows);
    return true;
  }
  const ColumnPass narrow(op, from, x.type, walks.contiguous_axis(), kNarrowColumnBytes);
  if (may_decline && narrow.tiles() * 4 < launcher.hardware().sm_count) return false;
  narrow.launch(launcher, rows, to, out.type, rows);
  return true;
}

/// The segments depend on the length alone, so the order of the sums does not change with the number of rows.
bool reduce_in_segments(const RowCall& call, const Matrix& x, const Matrix& out, Launcher& launcher) {
  const auto partial = partial_results(x, x.rows, ceil_div<std::int64_t>(x.cols, kReducedSegment), launcher);
  if (!partial) return false;
  launch_matrices({.op = first_pass_of(call.op), .x = call.x, .group_size = kReducedSegment}, {.x = x, .out = *partial},
                  launcher);
  ColumnPass(call.op, TensorDescriptor(*partial).permute({1, 0}), Type::fp32)
      .launch(launcher, partial->cols, TensorDescriptor(out).permute({1, 0}), out.type, x.cols);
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

void launch_reduction(RowOp op, const Tensor& x, const DimSet& dims, const Tensor& out, Launcher& launcher) {
  ReductionWalks walks(x, dims, out);
  // A config names the row kernel's fields, and only that kernel's order is the same for any number of rows.
  if (launcher.constraints().empty()) {
    const bool has_rows = walks.reduced.size() <= 1 && walks.kept.size() <= 1;
    const bool is_transposed =
        !walks.reduced.empty() && walks.contiguous_axis() == Axis::col && walks.kept[0].strides[0] != 0;
    if ((!has_rows || is_transposed) && reduce_columns(op, x, walks, out, has_rows, launcher)) return;
  } else if (walks.reduced.size() > 1) {
    throw BadCall(fmt::format("config is '{}', but no one stride walks through the reduced dimensions. Leave it out",
                              launcher.constraints()));
  }
  const RowCall call{.op = op, .x = &x};
  const Walk cols = take_longest(walks.reduced);
  const Walk rows = take_longest(walks.kept);
  launch_each_step(launcher, walks.kept, [&](Launcher& each, const Steps& offsets) {
    const Tensor line(x.data, x.type, x.device, {cols.extent}, {cols.strides[0]});
    const Matrix from = matrix_in(line, 0, offsets[0], rows.extent, rows.strides[0]);
    const Matrix to = matrix_in(out, out.rank(), offsets[1], rows.extent, rows.strides[1]);
    if (from.cols > kLongestWholeRow) {
      if (reduce_in_segments(call, from, to, each)) return;
      check_invariant_workspace(each);
    }
    launch_matrices(call, {.x = from, .out = to}, each);
  });
}

}  // namespace kachel::detail::op
