#include "ops/gemm/check.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdlib>
#include <numeric>

namespace kachel::detail {
namespace {

bool is_empty(const ConstMatrix& matrix) { return matrix.rows == 0 || matrix.cols == 0; }

std::uintptr_t number_of(const void* address) { return reinterpret_cast<std::uintptr_t>(address); }

/// A matrix as `lines` stretches of `length` bytes that lie `pitch` apart. It may claim more bytes than the matrix has.
struct Footprint {
  std::int64_t begin = 0;
  std::int64_t length = 0;
  std::int64_t pitch = 0;
  std::int64_t lines = 0;

  std::int64_t end() const { return begin + (lines - 1) * pitch + length; }
};

Footprint footprint_of(const ConstMatrix& matrix) {
  const int size = bytes_of(matrix.type);
  struct Side {
    std::int64_t extent;
    std::int64_t stride;
  };
  Side outer{matrix.rows, matrix.rows > 1 ? std::abs(matrix.row_stride) * size : 0};
  Side inner{matrix.cols, matrix.cols > 1 ? std::abs(matrix.col_stride) * size : 0};
  if (outer.stride < inner.stride) std::swap(outer, inner);
  const auto begin = static_cast<std::int64_t>(number_of(region_of(matrix).begin));
  if (outer.stride <= size) return {begin, static_cast<std::int64_t>(region_of(matrix).bytes), 0, 1};
  return {begin, (inner.extent - 1) * inner.stride + size, outer.stride, outer.extent};
}

Footprint footprint_of_all(const Matrices& matrices) {
  Footprint one = footprint_of(matrices);
  if (matrices.count <= 1) return one;
  const Region all = region_of(matrices);
  const std::int64_t pitch = std::gcd(one.pitch, matrices.stride * bytes_of(matrices.type));
  const auto lines = (static_cast<std::int64_t>(all.bytes) - one.length) / pitch + 1;
  return {static_cast<std::int64_t>(number_of(all.begin)), one.length, pitch, lines};
}

/// The same with each matrix as one stretch, which keeps the gaps between the matrices and loses those inside them.
Footprint footprint_by_matrix(const Matrices& matrices) {
  return {static_cast<std::int64_t>(number_of(region_of(matrices).begin)),
          static_cast<std::int64_t>(region_of(ConstMatrix(matrices)).bytes),
          std::abs(matrices.stride) * bytes_of(matrices.type), matrices.count};
}

/// Sure, but not exact: each stride must clear all that the smaller ones span.
bool batch_lies_apart(const Matrices& out) {
  std::array<std::pair<std::int64_t, std::int64_t>, 3> sides{
      {{std::abs(out.stride), out.count}, {std::abs(out.row_stride), out.rows}, {std::abs(out.col_stride), out.cols}}};
  std::ranges::sort(sides);
  std::int64_t span = 1;
  for (const auto& [stride, extent] : sides) {
    if (extent > 1 && stride < span) return false;
    span += (extent - 1) * stride;
  }
  return true;
}

bool may_touch(const Footprint& a, const Footprint& b) {
  if (a.end() <= b.begin || b.end() <= a.begin) return false;
  // Seen modulo a pitch that both share, each is one stretch.
  const std::int64_t pitch = std::gcd(a.pitch, b.pitch);
  if (pitch == 0) return true;
  const std::int64_t gap = ((b.begin - a.begin) % pitch + pitch) % pitch;
  return gap < a.length || gap + b.length > pitch;
}

}  // namespace

int bytes_of(Type type) { return bits_of(type) / 8; }

void check_type(std::string_view name, Type type, std::initializer_list<Type> allowed) {
  if (std::ranges::find(allowed, type) != allowed.end()) return;
  std::string names;
  for (const Type each : allowed) names += fmt::format("{}{}", names.empty() ? "" : " or ", name_of(each));
  throw BadCall(fmt::format("{} has type {}. Convert it to {}", name, name_of(type), names));
}

void check_array(std::string_view name, const ConstMatrix& matrix, Device device, std::string_view owner) {
  if (std::min(matrix.rows, matrix.cols) < 0 || std::max(matrix.rows, matrix.cols) > kLargestDimension) {
    throw BadCall(fmt::format("{} is [{}, {}], but each dimension must be from 0 to 2^31 - 1. Split a larger problem",
                              name, matrix.rows, matrix.cols));
  }
  if (matrix.device != device) {
    throw BadCall(fmt::format("{} is on {}, but {} is on {}. Move one of them", name, to_string(matrix.device), owner,
                              to_string(device)));
  }
  if (is_empty(matrix)) return;
  if (matrix.data == nullptr) throw BadCall(fmt::format("{} has a null address. Point it at its elements", name));
  if (number_of(matrix.data) % bytes_of(matrix.type) != 0) {
    throw BadCall(fmt::format("{} starts at {}, in the middle of a {} element. Copy it to aligned memory", name,
                              matrix.data, name_of(matrix.type)));
  }
  const auto reach = [](std::int64_t extent, std::int64_t stride) {
    return static_cast<double>(extent - 1) * std::abs(static_cast<double>(stride));
  };
  if (reach(matrix.rows, matrix.row_stride) + reach(matrix.cols, matrix.col_stride) > 0x1p56) {
    throw BadCall(fmt::format("{} has strides ({}, {}), which reach beyond any memory. Give them in elements", name,
                              matrix.row_stride, matrix.col_stride));
  }
}

void check_shape(std::string_view name, const ConstMatrix& matrix, std::int64_t rows, std::int64_t cols,
                 std::string_view because) {
  if (matrix.rows == rows && matrix.cols == cols) return;
  throw BadCall(
      fmt::format("{} is [{}, {}], but it must be [{}, {}], {}", name, matrix.rows, matrix.cols, rows, cols, because));
}

void check_writable(std::string_view name, const Matrices& out) {
  if (is_empty(out)) return;
  if (out.count > 1 && !batch_lies_apart(out)) {
    throw BadCall(fmt::format("{} has strides ({}, {}, {}), so its matrices share memory. Give each its own", name,
                              out.stride, out.row_stride, out.col_stride));
  }
  const std::int64_t down = out.rows > 1 ? std::abs(out.row_stride) : 1;
  const std::int64_t across = out.cols > 1 ? std::abs(out.col_stride) : 1;
  // The nearest two elements that coincide are across / gcd rows and down / gcd columns apart.
  const std::int64_t divisor = std::gcd(down, across);
  if (down != 0 && across != 0 && (across / divisor >= out.rows || down / divisor >= out.cols)) return;
  throw BadCall(fmt::format("{} is [{}, {}] with strides ({}, {}), so its elements share memory. Give each its own",
                            name, out.rows, out.cols, out.row_stride, out.col_stride));
}

void check_batch_stride(std::int64_t stride, std::int64_t batches) {
  if (std::abs(static_cast<double>(stride)) * static_cast<double>(batches - 1) <= 0x1p56) return;
  throw BadCall(
      fmt::format("a stride of the batch is {}, which reaches beyond any memory. Give it in elements", stride));
}

void check_bias(const std::optional<ConstVector>& bias, std::int64_t n, const Matrices& out) {
  if (!bias) return;
  check_type("bias", bias->type, {Type::fp32, Type::bf16, Type::fp16});
  if (bias->size != n) throw BadCall(fmt::format("bias has {} elements, but it must have N, {}", bias->size, n));
  check_array("bias", as_row(*bias), out.device, "out");
  check_apart("out", out, "bias", as_row(*bias));
}

void check_activation(Activation activation, bool gated) {
  if (activation == Activation::swiglu && !gated) {
    throw BadCall("activation is swiglu, which needs a weight that was packed as gated. Pack it so, or use another");
  }
  if (static_cast<int>(activation) < kActivationCount) return;
  throw BadCall(
      fmt::format("activation is {}. Use none, relu, gelu, gelu_tanh, silu or swiglu", static_cast<int>(activation)));
}

Target& target_named(const std::string& name, Device device) {
  if (name.empty()) return target_for(device);
  Target& target = find_target(name);
  if (target.device() == device) return target;
  throw BadCall(fmt::format("target is '{}', but the arrays are on {}. Leave the target out, or move them", name,
                            to_string(device)));
}

void check_apart(std::string_view out_name, const Matrices& out, std::string_view input_name, const Matrices& input) {
  if (is_empty(out) || is_empty(input) || out.count == 0) return;
  if (!may_touch(footprint_of_all(out), footprint_of_all(input))) return;
  if (!may_touch(footprint_by_matrix(out), footprint_by_matrix(input))) return;
  throw BadCall(fmt::format("{} (at {}) overlaps {} (at {}). Give {} memory of its own", out_name, out.data, input_name,
                            input.data, out_name));
}

Region region_of(const Matrices& matrices, bool writable) {
  if (is_empty(matrices) || matrices.count == 0) return {};
  const int size = bytes_of(matrices.type);
  std::int64_t lowest = 0;
  std::int64_t bytes = size;
  for (const std::int64_t reach : {(matrices.rows - 1) * matrices.row_stride, (matrices.cols - 1) * matrices.col_stride,
                                   (matrices.count - 1) * matrices.stride}) {
    lowest += std::min<std::int64_t>(reach, 0) * size;
    bytes += std::abs(reach) * size;
  }
  return {static_cast<const char*>(matrices.data) + lowest, static_cast<std::size_t>(bytes), writable};
}

StridedArray strided(const ConstMatrix& matrix) {
  // The stride of a dimension of one can be anything, so it gets the value that allows the widest access.
  return {const_cast<void*>(matrix.data), static_cast<int>(matrix.rows), static_cast<int>(matrix.cols),
          matrix.rows > 1 ? matrix.row_stride : matrix.cols, matrix.cols > 1 ? matrix.col_stride : 1};
}

ConstMatrix as_row(const ConstVector& vector) {
  return {vector.data, vector.type, vector.device, 1, vector.size, 0, vector.stride};
}

}  // namespace kachel::detail
