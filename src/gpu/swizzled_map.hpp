// The tensor map for copies between an array and the tile layer's swizzled views.
#pragma once

#include "gpu/tensor_map_spec.hpp"
#include "kachel/core/instruction.hpp"
#include "kachel/host/tensor.hpp"

namespace kachel::detail {

/// The array has from two to five dimensions, and is contiguous along its last. A box is `box_lines` of those lines,
/// each as wide as the swizzle. TMA's own limits are the caller's to check.
inline TensorMapSpec swizzled_map(const ConstTensor& lines, int box_lines, int swizzle_bytes = kSwizzleBytes) {
  const int bytes = bits_of(lines.type) / 8;
  TensorMapSpec spec{.data = lines.data,
                     .element_bytes = bytes,
                     .rank = static_cast<int>(lines.rank()),
                     .swizzle_bytes = swizzle_bytes == 16 ? 0 : swizzle_bytes};
  for (std::size_t i = 0; i < lines.rank(); ++i) {
    const std::size_t dim = lines.rank() - 1 - i;
    spec.extents.at(i) = static_cast<std::uint64_t>(lines.shape[dim]);
    spec.box.at(i) = static_cast<std::uint32_t>(i == 0   ? swizzle_width(lines.type, swizzle_bytes)
                                                : i == 1 ? box_lines
                                                         : 1);
    if (i > 0) spec.stride_bytes.at(i - 1) = static_cast<std::uint64_t>(lines.strides[dim] * bytes);
  }
  return spec;
}

}  // namespace kachel::detail
