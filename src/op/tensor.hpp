// Facts about a view of memory, and its conversions between the forms that callers and kernels take.
#pragma once

#include <algorithm>
#include <string>

#include "kachel/core/array.hpp"
#include "kachel/host/tensor.hpp"
#include "runtime/target.hpp"

namespace kachel::detail {

inline constexpr std::int64_t kLargestDimension = (std::int64_t{1} << 31) - 1;

inline int bytes_of(Type type) { return bits_of(type) / 8; }

/// The type that stands for all of its size in a kernel that only moves elements, so that they share that kernel.
inline Type type_of_size(int bytes) { return bytes == 1 ? Type::uint8 : bytes == 2 ? Type::bf16 : Type::fp32; }

/// The product of the extents. It saturates at the largest int64.
std::int64_t count_elements(const Extents& shape);

inline bool has_no_elements(const Extents& shape) { return std::ranges::find(shape, 0) != shape.end(); }

/// Gives the extents as Python prints a tuple.
std::string shape_text(const Extents& shape);

template <class Void>
Void* advanced(Void* data, std::int64_t elements, Type type) {
  using Byte = std::conditional_t<std::is_const_v<Void>, const char, char>;
  return static_cast<Byte*>(data) + elements * bytes_of(type);
}

/// Returns up to `count` rows from `first` on. A matrix without rows stays so.
template <class AnyMatrix>
AnyMatrix rows_from(AnyMatrix matrix, std::int64_t first, std::int64_t count) {
  if (matrix.rows == 0) return matrix;
  if (matrix.cols > 0) matrix.data = advanced(matrix.data, first * matrix.row_stride, matrix.type);
  matrix.rows = std::min(count, matrix.rows - first);
  return matrix;
}

/// A batch of `count` matrices like the first, which lie `stride` elements apart.
struct Matrices : ConstMatrix {
  // NOLINTNEXTLINE(google-explicit-constructor): a matrix is a batch of one
  Matrices(const ConstMatrix& first, std::int64_t how_many = 1, std::int64_t apart = 0)
      : ConstMatrix(first),
        count(apart == 0 ? std::min<std::int64_t>(how_many, 1) : how_many),
        stride(count > 1 ? apart : 0) {}

  std::int64_t count;
  std::int64_t stride;
};

/// Gives a batch three dimensions.
inline ConstTensor as_batch(const ConstMatrix& first, std::int64_t count, std::int64_t stride) {
  return {first.data,
          first.type,
          first.device,
          {count, first.rows, first.cols},
          {stride, first.row_stride, first.col_stride}};
}
inline ConstTensor as_batch(const Matrices& matrices) { return as_batch(matrices, matrices.count, matrices.stride); }

inline ConstMatrix as_row(const ConstVector& vector) {
  return {vector.data, vector.type, vector.device, 1, vector.size, 0, vector.stride};
}

/// The tensor must have one dimension.
inline ConstVector as_vector(const ConstTensor& tensor) {
  return {tensor.data, tensor.type, tensor.device, tensor.shape[0], tensor.shape[0] > 1 ? tensor.strides[0] : 1};
}

/// The stride of a dimension of one element can be anything, so it gets the value that allows the widest access.
inline StridedArray strided(const ConstMatrix& matrix) {
  return {const_cast<void*>(matrix.data), static_cast<int>(matrix.rows), static_cast<int>(matrix.cols),
          matrix.rows > 1 ? matrix.row_stride : matrix.cols, matrix.cols > 1 ? matrix.col_stride : 1};
}

/// The memory from the tensor's lowest byte to its highest.
Region region_of(const ConstTensor& tensor, bool writable = false);
/// Without this, a batch would pass for its first matrix.
inline Region region_of(const std::same_as<Matrices> auto& matrices) { return region_of(as_batch(matrices)); }

/// The largest power of two, up to 256, that divides the address of each line. A line runs along the last dimension.
int line_alignment(const ConstTensor& tensor);

/// The widest access in bytes, up to 256, of which every line is a whole number at aligned addresses.
int widest_access(const ConstTensor& tensor);

}  // namespace kachel::detail
