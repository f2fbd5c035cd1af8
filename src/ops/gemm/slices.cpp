#include "ops/gemm/slices.hpp"

#include <algorithm>

#include "ops/gemm/copies.hpp"
#include "ops/gemm/launch.hpp"
#include "ops/gemm/plan.hpp"

namespace kachel::detail {
namespace {

/// Slices that are a multiple of this keep the arrays' alignment, and have rows enough to pay for reading the weight.
constexpr std::int64_t kFewestRows = 256;

}  // namespace

bool can_slice(const Call& call, std::string_view constraints) {
  return call.weight->is_permuted() && !call.offsets && call.layered == nullptr &&
         constraints.find("pad_m") == std::string_view::npos;
}

Call slice_of(Call call, std::int64_t first, std::int64_t rows) {
  call.a = rows_from(call.a, first, rows);
  call.c = rows_from(call.c, first, rows);
  if (call.a_scales) *call.a_scales = rows_from(*call.a_scales, first, rows);
  for (Matrices& input : call.of_c.inputs) input = rows_from(input, first, rows);
  return call;
}

Slicing slicing_for(op::Launcher& launcher, const Call& call) {
  const std::size_t limit = std::min(launcher.scratch_limit(), kMostScratch);
  const std::int64_t m = call.c.rows;
  const std::int64_t row_bytes = std::int64_t{call.weight->shape.packed_k} * bytes_of(call.a.type);
  std::int64_t most_rows = static_cast<std::int64_t>(limit) / std::max<std::int64_t>(row_bytes, 1);
  while (true) {
    const std::int64_t count = ceil_div(m, std::max(most_rows, kFewestRows));
    const std::int64_t rows = round_up(ceil_div(m, count), kFewestRows);
    // The last slice has a plan of its own, which may split K where the others do not.
    const auto bytes_from = [&](std::int64_t first) { return wanted_scratch(launcher, slice_of(call, first, rows)); };
    const std::size_t bytes = std::max(bytes_from(0), bytes_from((m - 1) / rows * rows));
    if (bytes <= limit) return {rows, bytes};
    // Even the smallest slices cannot have all that they want, but they can do without splitting K in the workspace.
    if (rows == kFewestRows) return {rows, InputCopies(slice_of(call, 0, rows), launcher.hardware().arch).bytes()};
    most_rows = rows - kFewestRows;
  }
}

}  // namespace kachel::detail
