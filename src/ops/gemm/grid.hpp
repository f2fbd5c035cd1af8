// How a Config covers a problem with blocks.
#pragma once

#include "kachel/gemm/arguments.hpp"
#include "kachel/gemm/config.hpp"
#include "ops/gemm/problem.hpp"
#include "runtime/target.hpp"

namespace kachel::detail {

struct Grid {
  Schedule schedule;
  StreamSchedule stream;
  int cluster = 1;
  bool paired = false;                ///< blocks that need no cluster are launched in clusters of two all the same
  int slots = 0;                      ///< how many blocks can run at once
  std::int64_t tiles = 0;             ///< each part of K counted. Of experts, the most that they can need
  std::int64_t blocks = 0;            ///< fewer than the tiles in a persistent kernel
  std::int64_t finishing_blocks = 0;  ///< of stream-K's second launch
  std::size_t part_bytes = 0;         ///< that stream-K needs of the workspace

  int launched_cluster() const { return paired ? 2 : cluster; }
};

Grid grid_of(const Config& config, const Problem& problem, const Hardware& hardware);

}  // namespace kachel::detail
