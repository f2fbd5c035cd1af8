#include "ops/permute/transpose.hpp"

#include "kachel/ops/transpose_arguments.hpp"

namespace kachel::detail::op {

KACHEL_FIELDS(TransposeConfig, KACHEL_FACT(type), KACHEL_FACT(ragged_x), KACHEL_FACT(ragged_out))

namespace {

struct TransposeKernels {
  using Config = TransposeConfig;

  static KernelSource source(const Config& config) {
    return kernel_source({"transpose", "ops/transpose.hpp", "TransposeKernel<chosen()>"}, config);
  }
};

}  // namespace

bool launch_if_transpose(Launcher& launcher, const Walks& walks, const Array& out, const Array& x) {
  const auto contiguous_in = [&](std::size_t array) {
    return std::ranges::find(walks, 1, [array](const Walk& walk) { return walk.strides[array]; });
  };
  const Walk* const rows = contiguous_in(0);
  const Walk* const cols = contiguous_in(1);
  TransposeConfig config{type_of_size(bytes_of(x.type))};
  if (walks.size() > 3 || rows == cols || rows == walks.end() || cols == walks.end()) return false;
  if (std::min(rows->extent, cols->extent) < config.side()) return false;
  Walk batch;
  for (const Walk& walk : walks) batch = &walk == rows || &walk == cols ? batch : walk;
  // Where the result's rows go on along the batch, the other kernels write longer stretches. They are slower on bytes.
  if (batch.strides[0] == rows->extent && bytes_of(x.type) > 1) return false;
  const ConstMatrix from{x.data, x.type, x.device, rows->extent, cols->extent, rows->strides[1]};
  const ConstMatrix to{out.data, x.type, x.device, cols->extent, rows->extent, cols->strides[0]};
  const int vector_bytes = config.run() * bytes_of(x.type);
  config.ragged_x = widest_access(as_batch(from, batch.extent, batch.strides[1])) < vector_bytes;
  // Rows that cross many squares are worth writing in whole sectors.
  config.ragged_out = widest_access(as_batch(to, batch.extent, batch.strides[0])) <
                      (from.rows > 8 * config.side() ? kSectorBytes : vector_bytes);
  const std::int64_t blocks = count_elements({ceil_div<std::int64_t>(from.rows, config.own_rows()),
                                              ceil_div<std::int64_t>(from.cols, config.side()), batch.extent});
  launcher.launch(
      launcher.plan<TransposeKernels>(config),
      {.blocks = blocks, .threads = TransposeConfig::kThreads, .shared_bytes = config.shared_bytes(), .overlap = true},
      TransposeArguments{strided(from), strided(to), batch.strides[1], batch.strides[0]});
  return true;
}

}  // namespace kachel::detail::op
