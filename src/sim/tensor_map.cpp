#include "sim/tensor_map.hpp"

#include <bit>
#include <cstring>

#include "sim/fault.hpp"
#include "sim/simulator.hpp"

namespace kachel::detail::sim {
namespace {

constexpr u64 kTag = 0x4b61'6368'656c'544dULL;
static_assert(sizeof kTag + sizeof(TensorMapSpec) <= sizeof(TensorMap));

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
  if (const auto side = spec.box[dimension]; side == 0 || side > 256) {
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

}  // namespace

TensorMap make_tensor_map(const TensorMapSpec& spec) {
  check_array(spec);
  const auto rank = static_cast<std::size_t>(spec.rank);
  for (std::size_t dimension = 0; dimension < rank; ++dimension) check_dimension(spec, dimension);
  check_rows(spec);

  TensorMapSpec padded = spec;
  for (std::size_t dimension = rank; dimension < padded.box.size(); ++dimension) {
    padded.extents[dimension] = 1;
    padded.box[dimension] = 1;
  }
  TensorMap map{{kTag}};
  std::memcpy(&map.opaque[1], &padded, sizeof padded);
  return map;
}

TensorMapSpec spec_of(const TensorMap& map) {
  if (map.opaque[0] != kTag) fail("the tensor map was not made by the simulator's make_tensor_map");
  TensorMapSpec spec;
  std::memcpy(static_cast<void*>(&spec), &map.opaque[1], sizeof spec);
  return spec;
}

}  // namespace kachel::detail::sim
