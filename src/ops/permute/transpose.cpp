// transpose(): check the arguments, choose between vectors and single elements, and launch.
#include <fmt/format.h>

#include <array>
#include <cmath>

#include "ops/gemm/check.hpp"
#include "ops/kernels.hpp"
#include "ops/tuning.hpp"

namespace kachel {
namespace detail {
namespace {

void check_call(const ConstMatrix& x, const Matrix& out, const TransposeOptions& options) {
  if (bits_of(x.type) < 8) {
    throw BadCall(fmt::format("x has type {}. Convert it to a type of 8, 16 or 32 bits", name_of(x.type)));
  }
  check_type("out", out.type, {x.type});
  const auto first_of_batch = [&](const ConstMatrix& matrix) {
    return options.count == 0 ? ConstMatrix{.device = matrix.device} : matrix;
  };
  check_array("x", first_of_batch(x), x.device);
  check_array("out", first_of_batch(out), x.device, "x");
  check_shape("out", out, x.cols, x.rows, "the columns of x by its rows");
  if (options.count < 0 || options.count > kLargestDimension) {
    throw BadCall(fmt::format("count is {}, but it must be from 0 to 2^31 - 1", options.count));
  }
  for (const auto& [name, stride] : {std::pair("x_stride", options.x_stride), {"out_stride", options.out_stride}}) {
    if (std::abs(static_cast<double>(stride)) * static_cast<double>(options.count - 1) <= 0x1p56) continue;
    throw BadCall(fmt::format("{} is {}, which reaches beyond any memory. Give it in elements", name, stride));
  }
  if (options.count > 1 && options.out_stride == 0 && x.rows > 0 && x.cols > 0) {
    throw BadCall(fmt::format("out_stride is 0 for {} matrices. Give each its own memory", options.count));
  }
}

bool has_whole_vectors(const Matrices& matrices, int run) {
  const StridedArray array = strided(matrices);
  return array.col_stride == 1 && array.cols % run == 0 && array.row_stride % run == 0 && matrices.stride % run == 0 &&
         reinterpret_cast<std::uintptr_t>(array.data) / bytes_of(matrices.type) % run == 0;
}

TransposeConfig config_for(const Matrices& x, const Matrices& out) {
  const int bytes = bytes_of(x.type);
  TransposeConfig config = transpose_tuning(bytes, strided(x).col_stride == 1 && strided(out).col_stride == 1);
  if (config.run == 1) return config;
  config.ragged_x = !has_whole_vectors(x, config.run);
  // Rows that cross many squares are worth writing in whole sectors.
  config.ragged_out = !has_whole_vectors(out, x.rows > 8 * config.side ? kSectorBytes / bytes : config.run);
  return config;
}

}  // namespace

KernelSource source_of(const TransposeConfig& c) {
  return {"kachel_transpose",
          fmt::format(
              "#include \"kachel/ops/transpose.hpp\"\n"
              "using Kernel = kachel::detail::TransposeKernel<kachel::detail::TransposeConfig{{"
              ".type = kachel::Type::{}, .run = {}, .ragged_x = {}, .ragged_out = {}, .side = {}, .threads = {}}}>;\n"
              "KACHEL_EXPORT_KERNEL(kachel_transpose, Kernel)\n",
              name_of(c.type), c.run, c.ragged_x, c.ragged_out, c.side, c.threads)};
}

}  // namespace detail

void transpose(const ConstMatrix& x, const Matrix& out, const TransposeOptions& options) {
  detail::check_call(x, out, options);
  const detail::Matrices from(x, options.count, options.x_stride);
  const detail::Matrices to(out, options.count, options.out_stride);
  detail::check_writable("out", to);
  detail::check_apart("out", to, "x", from);
  detail::Target& target = detail::target_named(options.target, x.device);
  if (x.rows == 0 || x.cols == 0 || options.count == 0) return;

  const detail::TransposeConfig config = detail::config_for(from, to);
  const std::int64_t squares =
      ceil_div<std::int64_t>(x.rows, config.own_rows()) * ceil_div<std::int64_t>(x.cols, config.side);
  if (squares > detail::kLargestDimension / options.count) {
    throw BadCall(fmt::format("x is {} matrices of [{}, {}], which is too much for one launch. Split it", options.count,
                              x.rows, x.cols));
  }
  const detail::TransposeArguments arguments{detail::strided(x), detail::strided(out), from.stride, to.stride};
  const std::array regions{detail::region_of(to, true), detail::region_of(from)};
  detail::kernel_for(target, config)
      .launch({.blocks = squares * options.count,
               .threads = config.threads,
               .shared_bytes = config.shared_bytes(),
               .overlap = true,
               .stream = options.stream,
               .arguments = &arguments,
               .regions = regions});
}

}  // namespace kachel
