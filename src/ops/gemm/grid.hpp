// A Grid says how a Config covers a problem with blocks.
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
  bool paired = false;                ///< Blocks that need no cluster are still launched in clusters of two.
  int slots = 0;                      ///< This many blocks can be resident at once.
  std::int64_t tiles = 0;             ///< Each split of K counts. With experts, it is the most that they can need.
  std::int64_t blocks = 0;            ///< A persistent kernel may have fewer blocks than tiles.
  std::int64_t finishing_blocks = 0;  ///< Stream-K's second launch has this many blocks.
  int finishing_split = 1;            ///< In that launch, this many of them share a tile's partial tiles.
  std::size_t part_bytes = 0;         ///< Stream-K's partial tiles take this much of the workspace.

  int launched_cluster() const { return paired ? 2 : cluster; }
};

Grid grid_of(const Config& config, const Problem& problem, const Hardware& hardware);

}  // namespace kachel::detail
