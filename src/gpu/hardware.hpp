// The figures of a GPU, real or simulated.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <string>

#include "kachel/core/hardware.hpp"

namespace kachel::detail {

/// What a planner may know of a GPU. The simulator gives the figures of the chip that it models.
struct Hardware {
  std::string name;
  Arch arch = Arch::sm90;
  int sm_count = 0;
  int shared_bytes_per_block = 0;
  int shared_bytes_per_sm = 0;  ///< on NVIDIA, each resident block takes 1024 bytes of this for the system
  std::int64_t l2_bytes = 0;
  double bytes_per_second = 0;  ///< the memory's peak
  double clock_hertz = 0;       ///< the SMs' peak
  /// How many clusters run at once: a row for each number of blocks an SM from 1, with the sizes from 2. A cluster
  /// stays inside one GPC, and some SMs take none of over two blocks.
  std::array<std::array<int, 7>, 4> resident_clusters = {};

  /// How many blocks run at once, which is 0 where there are no such clusters.
  int slots(int cluster, int blocks_per_sm) const {
    if (cluster == 1) return sm_count * blocks_per_sm;
    const int known = std::min<int>(blocks_per_sm, std::ssize(resident_clusters));
    return resident_clusters.at(known - 1).at(cluster - 2) * blocks_per_sm / known * cluster;
  }
};

/// An H100 SXM, an A100 SXM 80 GB, an MI300X, an MI355X or a Radeon RX 9070 XT.
Hardware typical_hardware(Arch arch);

}  // namespace kachel::detail
