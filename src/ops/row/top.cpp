#include "ops/row/top.hpp"

#include <bit>

#include "kachel/ops/top_sort_arguments.hpp"
#include "ops/row/tuning.hpp"

namespace kachel::detail::op {

KACHEL_FIELDS(TopSortConfig, KACHEL_FACT(type))

namespace {

constexpr int kSortedAtOnce = TopSortArguments::kSortedAtOnce;
/// The kernel counts its ranks in 31 bits.
constexpr std::int64_t kMostRanks = 1 << 28;
/// Further rows are sorted by further launches.
constexpr std::int64_t kUsualScratch = 64 << 20;

struct TopSortKernels {
  using Config = TopSortConfig;

  static KernelSource source(const Config& config) {
    return kernel_source({"top_sort", "ops/top_sort.hpp", "TopSortKernel<chosen()>"}, config);
  }
};

/// The first are x's columns, and the last is the result.
std::vector<RankLists> lists_of_each_pass(int cols, int k) {
  const int length = std::min(static_cast<int>(std::bit_ceil<u32>(cols)), kSortedAtOnce);
  std::vector<RankLists> passes(2, {nullptr, ceil_div(cols, length), length});
  passes[1].length = std::min(length, k);
  while (passes.back().count > 1) {
    passes.push_back({nullptr, ceil_div(passes.back().count, 2), std::min(2 * passes.back().length, k)});
  }
  return passes;
}

/// Returns false if the call has too little scratch.
bool sort_rows(const std::array<Matrix, 3>& m, Launcher& launcher) {
  const std::int64_t all_rows = m[0].rows;
  std::vector<RankLists> passes = lists_of_each_pass(static_cast<int>(m[0].cols), static_cast<int>(m[1].cols));
  std::int64_t row_bytes = 0;
  for (std::size_t i = 1; i + 1 < passes.size(); ++i) {
    row_bytes = std::max(row_bytes, std::int64_t{8} * passes[i].count * passes[i].length);
  }
  const std::int64_t at_once =
      std::clamp<std::int64_t>(row_bytes > 0 ? kUsualScratch / 2 / row_bytes : kMostRanks / kSortedAtOnce, 1, all_rows);
  auto* const scratch = static_cast<char*>(row_bytes > 0 ? launcher.scratch(2 * at_once * row_bytes) : nullptr);
  if (row_bytes > 0 && scratch == nullptr) return false;
  for (std::size_t i = 1; i + 1 < passes.size(); ++i) passes[i].data = scratch + (i % 2 == 0 ? 0 : at_once * row_bytes);
  const auto& plan = launcher.plan<TopSortKernels>({m[0].type});
  for (std::int64_t first = 0; first < all_rows; first += at_once) {
    const std::int64_t rows = std::min(at_once, all_rows - first);
    const auto slice = [&](const Matrix& whole) {
      return strided(Matrix(advanced(whole.data, first * whole.row_stride, whole.type), whole.type, whole.device, rows,
                            whole.cols, whole.row_stride, whole.col_stride));
    };
    for (std::size_t i = 1; i < passes.size(); ++i) {
      const std::int64_t ranks = rows * passes[i].count * passes[i - 1].length * (i == 1 ? 1 : 2);
      launcher.launch(plan,
                      {.blocks = ceil_div<std::int64_t>(ranks, i == 1 ? kSortedAtOnce : TopSortArguments::kThreads),
                       .threads = TopSortArguments::kThreads,
                       .shared_bytes = i == 1 ? 8 * kSortedAtOnce : 0,
                       .overlap = true},
                      TopSortArguments{slice(m[0]), slice(m[1]), slice(m[2]), passes[i - 1], passes[i]});
    }
  }
  return true;
}

}  // namespace

void launch_top(const Tensor& x, const Tensor& values, const Tensor& indices, Launcher& launcher) {
  const std::int64_t cols = x.shape.back();
  const std::int64_t most_selected = cols <= kSortedAtOnce ? kMostSelectedOfShortRows : kMostSelected;
  // A config names the row kernel's fields. The results are the same either way, so batch_invariant asks for nothing.
  const bool sorts = values.shape.back() > most_selected && cols <= kMostRanks && launcher.constraints().empty();
  for_each_matrix<3>(launcher, {&x, &values, &indices}, [&](Launcher& each, const std::array<Matrix, 3>& m) {
    if (sorts && sort_rows(m, each)) return;
    launch_matrices({.op = RowOp::topk, .x = &x}, {.x = m[0], .out = m[1], .notes = m[2]}, each);
  });
}

}  // namespace kachel::detail::op
