// Builds a Descriptor from a tensor by a chain of transforms, as Layout does for shared memory at compile time.
#pragma once

#include "kachel/core/descriptor.hpp"
#include "kachel/host/tensor.hpp"

namespace kachel {

/// A tensor of any rank whose coordinates lead to elements in memory, or to padding. Padding reads as zero, and writes
/// to it are dropped. Each transform changes this object and returns it, or throws BadCall and changes nothing.
///
/// The transforms that take one dimension apart, or change its range, come before that dimension's merge, unless the
/// merged dimensions are evenly spaced in memory. No extent may reach 2^31.
class TensorDescriptor {
 public:
  explicit TensorDescriptor(const ConstTensor& tensor);

  int rank() const;
  std::int64_t extent(int dim) const;

  /// Joins `count` neighbouring dimensions, of which the last is the fastest.
  TensorDescriptor& merge(int dim, int count = 2);
  /// Splits a dimension into pieces of `inner`.
  TensorDescriptor& unmerge(int dim, std::int64_t inner);
  /// Puts two dimensions in place of one, whose coordinate is then outer * outer_stride + inner * inner_stride.
  TensorDescriptor& embed(int dim, std::int64_t outer, std::int64_t outer_stride, std::int64_t inner,
                          std::int64_t inner_stride);
  /// Adds padding at both ends. A descriptor takes up to three.
  TensorDescriptor& pad(int dim, std::int64_t before, std::int64_t after);
  TensorDescriptor& slice(int dim, std::int64_t begin, std::int64_t extent);
  /// Inserts a dimension along which every coordinate means the same element.
  TensorDescriptor& replicate(int dim, std::int64_t extent);
  /// Makes dimension order[i] the i-th.
  TensorDescriptor& permute(const Extents& order);
  /// Makes coordinate i mean the old coordinate table[i], or padding where that is out of range. The table is `size`
  /// int32 on the tensor's device, and only the kernel reads it. A descriptor takes one, of a dimension without
  /// padding.
  TensorDescriptor& gather(int dim, const std::int32_t* table, std::int64_t size);

  /// Returns the simplest form that serves. The rank must be 2, or 3 with the batch first.
  DescriptorForm form() const;
  /// Returns the argument for a kernel whose view has this form, which may have more digits and guards than are needed.
  Descriptor for_kernel(const DescriptorForm& form) const;
  /// Returns the most `vector_bytes`, up to 16, that the view's Access may promise along an axis.
  int vector_bytes(Axis axis) const;

 private:
  struct Digit {
    std::int64_t extent = 1;
    detail::Terms step = {};
    int dim = 0;  ///< The digits of one dimension are neighbours, with the slowest first.
  };
  using Digits = detail::PerDimension<Digit>;

  void check_dim(const char* transform, int dim) const;
  /// Returns a dimension's digits, the fastest first, with evenly spaced ones joined and those of extent 1 left out.
  Digits simplified(int dim) const;
  Digit only_digit(const char* transform, int dim) const;
  void replace(int dim, std::initializer_list<Digit> with);
  int dim_of(Axis axis) const;

  const void* data_;
  Type type_;
  Digits digits_;
  detail::Terms origin_ = {};
  detail::GatherTable table_ = {};
  int guards_ = 0;
  std::array<int, detail::kMaxGuards> guard_limits_ = {};
};

}  // namespace kachel
