// One TMA copy: a box of a tensor map's array, and its place in shared memory.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "gpu/tensor_map_spec.hpp"
#include "kachel/sim/machine.hpp"
#include "sim/check/counter.hpp"
#include "sim/memory.hpp"

namespace kachel::detail::sim {

class Box {
 public:
  /// Fails for a copy that the hardware would refuse, or that touches global memory which `access` may not.
  Box(const TensorMap& map, BoxOrigin origin, const GlobalMemory& global, const GlobalAccess& access);

  u32 bytes() const { return row_bytes() * rows(); }

  /// The box's bytes in shared memory. Fails if it does not fit there.
  u8* place(SharedMemory& shared, SharedAddress address, std::string_view instruction) const;

  std::vector<Extent> global_extents() const;

  /// `tile` comes from place().
  void load(u8* tile) const;
  void store(const u8* tile) const;

 private:
  /// The part of one of the box's rows that lies inside the array.
  struct Run {
    u8* global = nullptr;
    u32 offset = 0;  ///< in the box, before the swizzle
    u32 bytes = 0;
  };

  u32 row_bytes() const { return spec_.box[0] * static_cast<u32>(spec_.element_bytes); }
  u32 rows() const { return spec_.box[1] * spec_.box[2] * spec_.box[3] * spec_.box[4]; }
  /// From the array's start to one of the box's rows, in bytes, unless that row lies outside the array.
  std::optional<u64> offset_of(u32 row) const;
  /// In im2col mode, this gives the coordinates of one of the box's rows.
  std::array<std::int64_t, kMaxMapRank> pixel_of(u32 row) const;
  void check_origin(int rank, const GlobalAccess& access) const;
  void check_window(const GlobalAccess& access) const;

  template <class Visit>
  void for_each_run(const Visit& visit) const;
  template <class Copy>
  void for_each_chunk(const Copy& copy) const;

  TensorMapSpec spec_;
  std::array<std::int64_t, kMaxMapRank> origin_ = {};
  std::array<int, kMaxImageDims> offsets_ = {};
};

}  // namespace kachel::detail::sim
