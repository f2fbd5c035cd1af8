// The public way to a tensor map, which serves the swizzled views of the tile layer.
#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <limits>

#include "gpu/swizzled_map.hpp"
#include "kachel/core/instruction.hpp"
#include "kachel/host/launch.hpp"
#include "runtime/target.hpp"

namespace kachel {
namespace {

constexpr int kAlignment = 16;
constexpr int kMostLines = 256;
constexpr std::int64_t kStrideBytesLimit = std::int64_t{1} << 40;

/// One axis of the matrix and of the view, with the names that the caller knows them by.
struct Side {
  const char* axis;
  std::int64_t extent;
  std::int64_t stride;
  int in_view;
};

void check_matrix(const ConstMatrix& matrix) {
  if (bits_of(matrix.type) < 8) {
    throw BadCall(fmt::format("matrix has the type {}, but a tensor map needs one of 8 bits or more. Map it as uint8",
                              detail::name_of(matrix.type)));
  }
  if (matrix.data == nullptr || std::bit_cast<std::uintptr_t>(matrix.data) % kAlignment != 0) {
    throw BadCall(fmt::format("matrix lies at {}, but a tensor map needs memory at a multiple of 16", matrix.data));
  }
  if (std::min(matrix.rows, matrix.cols) < 1 || std::max(matrix.rows, matrix.cols) > std::numeric_limits<int>::max()) {
    throw BadCall(
        fmt::format("matrix is [{}, {}], but a tensor map needs sides from 1 to 2^31 - 1", matrix.rows, matrix.cols));
  }
}

bool suits_tma(std::int64_t stride, Type type) {
  const int bytes = bits_of(type) / 8;
  return stride >= 0 && stride < kStrideBytesLimit / bytes && stride * bytes % kAlignment == 0;
}

/// Checks the rank, and the dimensions before the matrices'.
void check_leading_dimensions(const ConstTensor& tensor) {
  if (tensor.rank() < 2 || tensor.rank() > detail::kMaxMapRank || tensor.strides.size() != tensor.rank()) {
    throw BadCall(fmt::format("tensor has {} extents and {} strides, but a tensor map needs from 2 to 5 of each",
                              tensor.rank(), tensor.strides.size()));
  }
  for (std::size_t dim = 0; dim + 2 < tensor.rank(); ++dim) {
    const std::int64_t extent = tensor.shape[dim];
    if (extent >= 1 && extent <= std::numeric_limits<int>::max() &&
        (bits_of(tensor.type) < 8 || suits_tma(tensor.strides[dim], tensor.type)))
      continue;
    throw BadCall(
        fmt::format("dimension {} of tensor has the extent {} and the stride {}, but needs from 1 to 2^31 - 1 and "
                    "a multiple of 16 bytes below 2^40",
                    dim, extent, tensor.strides[dim]));
  }
}

void check_sides(const Side& along, const Side& across, Type type, int swizzle_bytes) {
  const int bytes = bits_of(type) / 8;
  if (swizzle_bytes < kAlignment || swizzle_bytes > detail::kSwizzleBytes || !detail::is_power_of_two(swizzle_bytes)) {
    throw BadCall(fmt::format("swizzle_bytes is {}, but must be 16, 32, 64 or 128", swizzle_bytes));
  }
  if (along.stride != 1) {
    throw BadCall(fmt::format("matrix has a {}_stride of {}, but needs 1 along the axis given as contiguous",
                              along.axis, along.stride));
  }
  if (!suits_tma(across.stride, type)) {
    throw BadCall(fmt::format("matrix has a {}_stride of {}, but needs a multiple of {} (16 bytes), below 2^40 bytes",
                              across.axis, across.stride, kAlignment / bytes));
  }
  if (along.in_view < 1 || along.in_view % swizzle_width(type, swizzle_bytes) != 0) {
    throw BadCall(fmt::format("shape.{} is {}, but must be a positive multiple of {} ({} bytes)", along.axis,
                              along.in_view, swizzle_width(type, swizzle_bytes), swizzle_bytes));
  }
  if (across.in_view < 1 || across.in_view > kMostLines || across.in_view % 8 != 0) {
    throw BadCall(fmt::format("shape.{} is {}, but must be a multiple of 8 from 8 to {}", across.axis, across.in_view,
                              kMostLines));
  }
}

}  // namespace

TensorMap make_tensor_map(const ConstTensor& tensor, Coord shape, Axis contiguous, int swizzle_bytes) {
  check_leading_dimensions(tensor);
  const std::size_t row = tensor.rank() - 2;
  const ConstMatrix matrix{tensor.data,           tensor.type,         tensor.device,          tensor.shape[row],
                           tensor.shape[row + 1], tensor.strides[row], tensor.strides[row + 1]};
  const Side rows{"row", matrix.rows, matrix.row_stride, shape.row};
  const Side cols{"col", matrix.cols, matrix.col_stride, shape.col};
  const Side& along = contiguous == Axis::col ? cols : rows;
  const Side& across = contiguous == Axis::col ? rows : cols;
  check_matrix(matrix);
  check_sides(along, across, matrix.type, swizzle_bytes);
  detail::Target& target = detail::target_for(matrix.device);
  if (matrix.device.kind != Device::Kind::cpu && !detail::traits_of(target.hardware().arch).warpgroups) {
    throw Unavailable(fmt::format("a tensor map needs an sm90 GPU, which {} ({}) is not. Copy by cp.async there",
                                  target.name(), target.hardware().name));
  }
  ConstTensor lines = tensor;
  if (contiguous == Axis::row) {
    std::swap(lines.shape[row], lines.shape.back());
    std::swap(lines.strides[row], lines.strides.back());
  }
  return target.make_tensor_map(detail::swizzled_map(lines, across.in_view, swizzle_bytes));
}

}  // namespace kachel
