#include "sim/tensor_map.hpp"

#include <algorithm>
#include <bit>

#include "sim/fault.hpp"
#include "sim/simulator.hpp"

namespace kachel::detail::sim {
namespace {

/// A spec fills a map, so this goes into the bits that its first extent leaves free.
constexpr u64 kTag = 0x4b61'6368ULL << 33;
static_assert(sizeof(TensorMapSpec) == sizeof(TensorMap));

void check_array(const TensorMapSpec& spec) {
  if (spec.rank < 1 || spec.rank > kMaxMapRank) fail("tensor map: the rank is {}, but must be from 1 to 5", spec.rank);
  if (spec.element_bytes != 1 && spec.element_bytes != 2 && spec.element_bytes != 4) {
    fail("tensor map: an element has {} bytes, but must have 1, 2 or 4", spec.element_bytes);
  }
  if (std::bit_cast<std::uintptr_t>(spec.data) % 16 != 0) {
    fail("tensor map: the address is {}, but must be a multiple of 16", spec.data);
  }
}

void check_dimension(const TensorMapSpec& spec, std::size_t dimension) {
  if (const auto extent = spec.extents[dimension]; extent == 0 || extent > u64{1} << 32) {
    fail("tensor map: extent {} is {}, but must be from 1 to 2^32", dimension, extent);
  }
  if (const auto side = spec.box[dimension]; (dimension < 2 || !spec.im2col.exists) && (side == 0 || side > 256)) {
    fail("tensor map: box side {} is {}, but must be from 1 to 256", dimension, side);
  }
  if (dimension == 0) return;
  if (const auto stride = spec.stride_bytes[dimension - 1]; stride % 16 != 0 || stride >= u64{1} << 40) {
    fail("tensor map: stride {} is {} bytes, but must be a multiple of 16 below 2^40", dimension, stride);
  }
}

void check_rows(const TensorMapSpec& spec) {
  const int width = spec.swizzle_bytes;
  if (width != 0 && width != 32 && width != 64 && width != 128) {
    fail("tensor map: the swizzle is {} bytes, but must be 0, 32, 64 or 128", width);
  }
  const int row_bytes = static_cast<int>(spec.box[0]) * spec.element_bytes;
  if (row_bytes % 16 != 0) fail("tensor map: a box row has {} bytes, but must have a multiple of 16", row_bytes);
  if (width != 0 && row_bytes > width) {
    fail("tensor map: a box row has {} bytes, but must fit the swizzle's {}", row_bytes, width);
  }
}

void check_windows(const TensorMapSpec& spec) {
  if (spec.rank < 3) fail("tensor map: the rank is {}, but im2col mode needs from 3 to 5", spec.rank);
  const WindowWalk& walk = spec.im2col;
  const int reach = 1 << (WindowWalk::bits_for(spec.rank - 2) - 1);
  for (int dim = 0; dim < spec.rank - 2; ++dim) {
    const auto [least, most] = std::minmax(walk.lower.at(dim), walk.upper.at(dim));
    if (least < -reach || most >= reach) fail("tensor map: a corner must be from {} to {}", -reach, reach - 1);
    if (static_cast<std::int64_t>(spec.extents.at(1 + dim)) + walk.upper.at(dim) <= walk.lower.at(dim)) {
      fail("tensor map: the corners of dimension {} leave no window", 1 + dim);
    }
    if (walk.strides.at(dim) < 1 || walk.strides.at(dim) > WindowWalk::kLongestStride) {
      fail("tensor map: windows are {} apart, but must be from 1 to 8", walk.strides.at(dim));
    }
  }
}

}  // namespace

TensorMap make_tensor_map(const TensorMapSpec& spec) {
  check_array(spec);
  const auto rank = static_cast<std::size_t>(spec.rank);
  for (std::size_t dimension = 0; dimension < rank; ++dimension) check_dimension(spec, dimension);
  check_rows(spec);
  if (spec.im2col.exists) check_windows(spec);

  TensorMapSpec padded = spec;
  for (std::size_t dimension = rank; dimension < padded.box.size(); ++dimension) {
    padded.extents[dimension] = 1;
    padded.box[dimension] = 1;
  }
  if (spec.im2col.exists) std::fill(padded.box.begin() + 2, padded.box.end(), 1);
  padded.extents[0] ^= kTag;
  return std::bit_cast<TensorMap>(padded);
}

TensorMapSpec spec_of(const TensorMap& map) {
  auto spec = std::bit_cast<TensorMapSpec>(map);
  spec.extents[0] ^= kTag;
  if (spec.extents[0] >> 33 != 0) fail("the tensor map was not made by the simulator's make_tensor_map");
  return spec;
}

}  // namespace kachel::detail::sim
