// How the problem's matrices lie in memory.
#pragma once

#include <cstdint>

#include "cli/options.hpp"
#include "cli/problem.hpp"
#include "kachel/kachel.hpp"

namespace kachel::detail::cli {

/// A batch of matrices, one after another. A line is a row or a column, whichever is contiguous. A stride that is
/// longer than a line leaves a gap after each.
struct Storage {
  Type type = Type::fp32;
  std::int64_t rows = 0;
  std::int64_t cols = 0;
  bool column_major = false;
  std::int64_t stride = 0;  ///< 0 for no gaps
  std::int64_t matrices = 1;

  std::int64_t lines() const { return column_major ? cols : rows; }
  std::int64_t line_length() const { return column_major ? rows : cols; }
  std::int64_t line_stride() const { return stride == 0 ? line_length() : stride; }
  std::int64_t matrix_stride() const { return lines() * line_stride(); }

  /// With the gaps. A double, as it can pass 2^64: the counts below hold only for what fits in memory.
  double bytes() const {
    return static_cast<double>(matrices) * static_cast<double>(matrix_stride()) * bits_of(type) / 8;
  }
  std::int64_t elements() const { return matrices * matrix_stride(); }
  /// Without the gaps.
  std::int64_t values() const { return rows * cols * matrices; }
  std::int64_t value_bytes() const { return values() * bits_of(type) / 8; }

  std::int64_t offset_of(std::int64_t matrix, std::int64_t row, std::int64_t col) const {
    return matrix * matrix_stride() + (column_major ? col * line_stride() + row : row * line_stride() + col);
  }

  bool is_gap(std::int64_t offset) const { return stride != 0 && offset % stride >= line_length(); }

  /// Where the value at this offset would lie if the batch were row-major and had no gaps.
  std::int64_t index_at(std::int64_t offset) const {
    if (!column_major && stride == 0) return offset;
    const std::int64_t line = offset / line_stride();
    const std::int64_t along = offset % line_stride();
    return column_major ? (line / cols * rows + along) * cols + line % cols : line * cols + along;
  }

  Storage transposed() const { return {type, cols, rows, !column_major, stride, matrices}; }

  Matrix first_matrix(void* data, Device device) const {
    return {data, type, device, rows, cols, column_major ? 1 : line_stride(), column_major ? line_stride() : 1};
  }
};

/// What gaps and unwritten results hold: NaN, or in int32 a sum that the random inputs do not come near.
inline u32 blank_bits(Type type) { return type == Type::int32 ? 0x7f7f7f7fU : 0xffffffffU; }

inline Storage storage_of_a(const ProblemOptions& problem) {
  return {problem.a, problem.m, problem.k, problem.layout[0] == 'c', problem.stride_a.elements, problem.batch};
}

/// As [K, N], before any packing. pack takes 4-bit codes one to a byte.
inline Storage storage_of_b(const ProblemOptions& problem) {
  const Type type = bits_of(problem.b) == 4 ? Type::uint8 : problem.b;
  return {type, problem.k, problem.n, problem.layout[1] == 'c', problem.stride_b.elements, problem.batch};
}

inline Storage storage_of_c(const ProblemOptions& problem) {
  return {problem.c,    problem.m, columns_of_c(problem), problem.layout[2] == 'c', problem.stride_c.elements,
          problem.batch};
}

inline std::int64_t count_groups(std::int64_t extent, std::int64_t size) {
  return size == -1 ? 1 : ceil_div(extent, size);
}

/// This and the next two are empty for a problem that has none.
inline Storage storage_of_scales(const ProblemOptions& problem) {
  if (!has_scales(problem)) return {};
  const GroupOption group = group_of(problem);
  return {scale_type_of(problem), count_groups(problem.n, group.rows), count_groups(problem.k, group.size)};
}

inline Storage storage_of_zeros(const ProblemOptions& problem) {
  const Storage scales = storage_of_scales(problem);
  return problem.zeros ? Storage{Type::uint8, scales.rows, scales.cols} : Storage{};
}

/// Column-major, which the kernels load fastest.
inline Storage storage_of_a_scales(const ProblemOptions& problem) {
  if (!a_has_scales(problem)) return {};
  return {Type::fp32, problem.m, count_groups(problem.k, problem.a_group_size.value_or(-1)), true};
}

}  // namespace kachel::detail::cli
