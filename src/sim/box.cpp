#include "sim/box.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

#include "sim/fault.hpp"
#include "sim/tensor_map.hpp"

namespace kachel::detail::sim {
namespace {

constexpr u32 kChunkBytes = 16;

bool is_inside(std::int64_t coordinate, std::uint64_t extent) {
  return coordinate >= 0 && std::cmp_less(coordinate, extent);
}

}  // namespace

std::array<std::int64_t, kMaxMapRank> Box::pixel_of(u32 row) const {
  const WindowWalk& walk = spec_.im2col;
  std::array<std::int64_t, kMaxMapRank> pixel = origin_;
  std::int64_t carry = row;
  for (int dim = 0; dim < spec_.rank - 2; ++dim) {
    const std::int64_t last = static_cast<std::int64_t>(spec_.extents[1 + dim]) - 1 + walk.upper[dim];
    const std::int64_t windows = (last - walk.lower[dim]) / walk.strides[dim] + 1;
    carry += (origin_[1 + dim] - walk.lower[dim]) / walk.strides[dim];
    pixel[1 + dim] = walk.lower[dim] + carry % windows * walk.strides[dim] + offsets_[dim];
    carry /= windows;
  }
  pixel[spec_.rank - 1] += carry;
  return pixel;
}

std::optional<u64> Box::offset_of(u32 row) const {
  const bool is_im2col = spec_.im2col.exists;
  const std::array<std::int64_t, kMaxMapRank> corner = is_im2col ? pixel_of(row) : origin_;
  u64 offset = 0;
  for (std::size_t dimension = 1; std::cmp_less(dimension, spec_.rank); ++dimension) {
    const std::int64_t coordinate = corner[dimension] + (is_im2col ? 0 : row % spec_.box[dimension]);
    if (!is_inside(coordinate, spec_.extents[dimension])) return std::nullopt;
    offset += static_cast<u64>(coordinate) * spec_.stride_bytes[dimension - 1];
    row /= spec_.box[dimension];
  }
  return offset;
}

template <class Visit>
void Box::for_each_run(const Visit& visit) const {
  const std::int64_t first = std::max<std::int64_t>(origin_[0], 0);
  const std::int64_t end = std::min(origin_[0] + spec_.box[0], static_cast<std::int64_t>(spec_.extents[0]));
  if (first >= end) return;
  const auto skipped = static_cast<u32>((first - origin_[0]) * spec_.element_bytes);
  const auto bytes = static_cast<u32>((end - first) * spec_.element_bytes);
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): one map serves loads and stores
  u8* const start = static_cast<u8*>(const_cast<void*>(spec_.data)) + (first * spec_.element_bytes);
  for (u32 row = 0; row < rows(); ++row) {
    if (const auto offset = offset_of(row)) visit(Run{start + *offset, (row * row_bytes()) + skipped, bytes});
  }
}

// A tile is aligned to the swizzle's period, so swizzling the offset is the same as swizzling the address.
template <class Copy>
void Box::for_each_chunk(const Copy& copy) const {
  const auto width = static_cast<u32>(spec_.swizzle_bytes);
  for_each_run([&](const Run& run) {
    for (u32 done = 0; done < run.bytes; done += kChunkBytes) {
      copy(run.global + done, swizzle(run.offset + done, width), std::min(kChunkBytes, run.bytes - done));
    }
  });
}

Box::Box(const TensorMap& map, BoxOrigin origin, const GlobalMemory& global, const GlobalAccess& access)
    : spec_(spec_of(map)) {
  std::ranges::copy(origin.at, origin_.begin());
  std::ranges::copy(origin.offsets, offsets_.begin());
  check_origin(origin.rank, access);
  if (origin.is_im2col != spec_.im2col.exists) fail("{} and its tensor map differ in their mode", access.instruction);
  if (origin.is_im2col) check_window(access);
  // An H100 stores the whole of a row's last 16 bytes, also where the array ends inside them.
  if (access.writes) spec_.extents[0] = round_up<std::uint64_t>(spec_.extents[0], kChunkBytes / spec_.element_bytes);
  if (spec_.swizzle_bytes != 0 && row_bytes() != static_cast<u32>(spec_.swizzle_bytes)) {
    fail("{} has rows of {} bytes under a swizzle of {}: the simulator models only rows that fill the swizzle",
         access.instruction, row_bytes(), spec_.swizzle_bytes);
  }
  for_each_run([&](const Run& run) { global.check(run.global, run.bytes, kChunkBytes, access); });
}

void Box::check_origin(int rank, const GlobalAccess& access) const {
  if (rank != spec_.rank) {
    fail("{} gives {} coordinates for a tensor map of rank {}", access.instruction, rank, spec_.rank);
  }
  if (origin_[0] * spec_.element_bytes % kChunkBytes != 0) {
    fail_as(Finding::Kind::misaligned, "{} at x = {} is misaligned: a box must start at a multiple of 16 bytes",
            access.instruction, origin_[0]);
  }
  if (access.writes && std::ranges::min(origin_) < 0) {
    fail("{} at ({}): only a load may start at a negative coordinate", access.instruction,
         fmt::join(origin_.begin(), origin_.begin() + rank, ", "));
  }
}

void Box::check_window(const GlobalAccess& access) const {
  const WindowWalk& walk = spec_.im2col;
  for (int dim = 0; dim < spec_.rank - 2; ++dim) {
    const std::int64_t distance = origin_[1 + dim] - walk.lower[dim];
    if (!is_inside(distance, spec_.extents[1 + dim] + walk.upper[dim] - walk.lower[dim]) ||
        distance % walk.strides[dim] != 0) {
      fail("{} starts at {} in dimension {}, where no window does", access.instruction, origin_[1 + dim], 1 + dim);
    }
    if (offsets_[dim] >> WindowWalk::bits_for(spec_.rank - 2) != 0) {
      fail("{} has an offset of {}, which is too large for its rank", access.instruction, offsets_[dim]);
    }
  }
}

u8* Box::place(SharedMemory& shared, SharedAddress address, std::string_view instruction) const {
  const u32 alignment = std::max(128U, 8 * static_cast<u32>(spec_.swizzle_bytes));
  return shared.at(address.value, bytes(), alignment, instruction);
}

std::vector<Extent> Box::global_extents() const {
  std::vector<Extent> extents;
  for_each_run([&](const Run& run) { extents.push_back({std::bit_cast<std::uintptr_t>(run.global), run.bytes}); });
  return extents;
}

void Box::load(u8* tile) const {
  std::memset(tile, 0, bytes());
  for_each_chunk([tile](const u8* global, u32 offset, u32 bytes) { std::memcpy(tile + offset, global, bytes); });
}

void Box::store(const u8* tile) const {
  for_each_chunk([tile](u8* global, u32 offset, u32 bytes) { std::memcpy(global, tile + offset, bytes); });
}

}  // namespace kachel::detail::sim
