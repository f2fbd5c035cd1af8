// What a TMA tensor map is made from, on a GPU and on the simulator.
#pragma once

#include <array>
#include <cstdint>

#include "kachel/core/hardware.hpp"

namespace kachel::detail {

/// An array of up to five dimensions, the fastest first, and the box that one TMA copy moves.
struct TensorMapSpec {
  const void* data = nullptr;
  int element_bytes = 0;  ///< 1, 2 or 4
  int rank = 0;
  std::array<std::uint64_t, kMaxMapRank> extents = {};
  std::array<std::uint64_t, kMaxMapRank - 1> stride_bytes = {};  ///< The first dimension has none.
  std::array<std::uint32_t, kMaxMapRank> box = {};
  int swizzle_bytes = 0;  ///< 0, 32, 64 or 128
};

}  // namespace kachel::detail
