// Shows a kernel several walks as one axis of a matrix.
#pragma once

#include "kachel/host/descriptor.hpp"
#include "op/fields.hpp"
#include "op/merge.hpp"

namespace kachel::detail::op {

template <>
ValueNames value_names<Axis>();
template <>
FieldList describe_fields<DescriptorForm>();

/// The walks of one axis, the fastest first.
using AxisWalks = std::span<const Walk>;

/// Orders walks by how far they step in one array. Those along which it is broadcast come last.
inline auto by_strides_of(std::size_t array) {
  return [array](const Walk& walk) { return static_cast<std::uint64_t>(std::abs(walk.strides[array])) - 1; };
}

/// The product of the extents. It saturates at the largest int64.
std::int64_t count_steps(AxisWalks walks);

/// Describes the tensor, whose strides are each walk's `array`-th, as a matrix, or with a batch as several.
TensorDescriptor describe_axes(const ConstTensor& tensor, std::size_t array, AxisWalks rows, AxisWalks cols,
                               AxisWalks batch = {});

}  // namespace kachel::detail::op
