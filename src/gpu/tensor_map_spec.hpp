// What a TMA tensor map is made from, on a GPU and on the simulator.
#pragma once

#include <array>
#include <cstdint>

#include "kachel/core/hardware.hpp"
#include "kachel/core/im2col.hpp"

namespace kachel::detail {

/// In im2col mode the array is channels, pixels and images, and the box is channels by windows. Along each dimension of
/// the pixels the windows start a stride apart, from `lower` to the last coordinate plus `upper`.
struct WindowWalk {
  static constexpr int kLongestStride = 8;

  /// The map has so many bits for a corner, with its sign, and a copy as many for an offset.
  static constexpr int bits_for(int dims) { return 16 / dims; }

  std::array<std::int16_t, kMaxImageDims> lower = {};
  std::array<std::int16_t, kMaxImageDims> upper = {};
  std::array<std::uint8_t, kMaxImageDims> strides = {};
  bool exists = false;
};

/// An array of up to five dimensions, the fastest first, and the box that one TMA copy moves.
struct TensorMapSpec {
  const void* data = nullptr;
  int element_bytes = 0;  ///< 1, 2 or 4
  int rank = 0;
  std::array<std::uint64_t, kMaxMapRank> extents = {};
  std::array<std::uint64_t, kMaxMapRank - 1> stride_bytes = {};  ///< The first dimension has none.
  std::array<std::uint32_t, kMaxMapRank> box = {};
  int swizzle_bytes = 0;  ///< 0, 32, 64 or 128
  WindowWalk im2col = {};
};

}  // namespace kachel::detail
