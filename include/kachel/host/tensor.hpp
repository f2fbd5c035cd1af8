// Views of the caller's memory with any number of dimensions.
#pragma once

#include <algorithm>
#include <array>
#include <initializer_list>
#include <string>

#include "kachel/host/types.hpp"

namespace kachel {

/// A tensor has at most this many dimensions.
inline constexpr std::size_t kMaxTensorRank = 12;

namespace detail {

/// Holds one value for each dimension of a tensor, without allocating.
template <class Value>
class PerDimension {
 public:
  PerDimension() = default;
  PerDimension(std::initializer_list<Value> values) { assign(values.begin(), values.size()); }

  /// Copies `count` values. Throws BadCall for more than kMaxTensorRank.
  template <class Other>
  static PerDimension of(const Other* values, std::size_t count) {
    PerDimension result;
    result.assign(values, count);
    return result;
  }

  template <class Other>
  void assign(const Other* values, std::size_t count) {
    check_size(count);
    for (size_ = 0; size_ < count; ++size_) values_[size_] = values[size_];
  }

  std::size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  Value* begin() { return values_.data(); }
  Value* end() { return begin() + size_; }
  const Value* begin() const { return values_.data(); }
  const Value* end() const { return begin() + size_; }
  Value& operator[](std::size_t dim) { return values_[dim]; }
  const Value& operator[](std::size_t dim) const { return values_[dim]; }
  Value& back() { return values_[size_ - 1]; }
  const Value& back() const { return values_[size_ - 1]; }
  PerDimension first(std::size_t count) const { return of(begin(), count); }

  void resize(std::size_t count, const Value& value = {}) {
    check_size(count);
    for (std::size_t dim = size_; dim < count; ++dim) values_[dim] = value;
    size_ = count;
  }
  void push_back(const Value& value) { resize(size_ + 1, value); }
  void pop_back() { --size_; }
  void erase(Value* place) {
    std::copy(place + 1, end(), place);
    --size_;
  }

  bool operator==(const PerDimension& other) const { return std::equal(begin(), end(), other.begin(), other.end()); }

 private:
  static void check_size(std::size_t count) {
    if (count > kMaxTensorRank) refuse_size(count);
  }

  [[noreturn]] static void refuse_size(std::size_t count) {
    throw BadCall("an array has " + std::to_string(count) + " dimensions, and may have " +
                  std::to_string(kMaxTensorRank) + ". Merge some of them");
  }

  std::size_t size_ = 0;
  std::array<Value, kMaxTensorRank> values_ = {};
};

}  // namespace detail

/// A shape, strides or a list of dimensions. Write `{2, 3, 4}`, or `Extents::of(pointer, count)`.
using Extents = detail::PerDimension<std::int64_t>;

namespace detail {

/// The strides of a dense array in row-major order. They wrap for a shape that no memory could hold.
inline Extents dense_strides(const Extents& shape) {
  Extents strides = shape;
  std::uint64_t stride = 1;
  for (std::size_t dim = shape.size(); dim-- > 0;) {
    strides[dim] = static_cast<std::int64_t>(stride);
    stride *= static_cast<std::uint64_t>(std::max<std::int64_t>(shape[dim], 1));
  }
  return strides;
}

template <class Void>
struct BasicTensor {
  BasicTensor() = default;

  /// Without `steps`, the tensor is dense and row-major.
  BasicTensor(Void* address, Type element, Device where, const Extents& extents, const Extents& steps = {})
      : data(address),
        type(element),
        device(where),
        shape(extents),
        strides(steps.empty() ? dense_strides(extents) : steps) {}

  // NOLINTBEGIN(google-explicit-constructor): a matrix and a vector are tensors, and a writable tensor can be read
  template <class From>
    requires std::is_convertible_v<From*, Void*>
  BasicTensor(const BasicTensor<From>& other)
      : data(other.data), type(other.type), device(other.device), shape(other.shape), strides(other.strides) {}

  template <class From>
    requires std::is_convertible_v<From*, Void*>
  BasicTensor(const BasicMatrix<From>& matrix)
      : BasicTensor(matrix.data, matrix.type, matrix.device, {matrix.rows, matrix.cols},
                    {matrix.row_stride, matrix.col_stride}) {}

  BasicTensor(const ConstVector& vector)
    requires std::is_const_v<Void>
      : BasicTensor(vector.data, vector.type, vector.device, {vector.size}, {vector.stride}) {}
  // NOLINTEND(google-explicit-constructor)

  std::size_t rank() const { return shape.size(); }

  Void* data = nullptr;
  Type type = Type::fp32;
  Device device = {};
  Extents shape = {};
  Extents strides = {};  ///< They count elements, and may be zero (in an input) or negative.
};

}  // namespace detail

/// A view of the caller's memory: `{address, type, device, {2, 3, 4}}`, with strides after the shape if it is not
/// dense.
using Tensor = detail::BasicTensor<void>;
using ConstTensor = detail::BasicTensor<const void>;

}  // namespace kachel
