// What a Config has to do for a problem, counted. The cost model puts a price on each count.
#pragma once

#include "ops/gemm/grid.hpp"

namespace kachel::detail {

/// One step of one block. A *fragment* is one warp's first operand of one instruction.
struct StepCounts {
  double products = 0;  ///< as so many of 16 bits
  double fragments = 0;
  double widening = 0;       ///< instructions for each fragment
  double widening_of_a = 0;  ///< in all
  double partial_sums = 0;   ///< registers that each of an SM's four schedulers adds up
  double shared_bytes = 0;   ///< written and read
  double loaded_bytes = 0;
  double narrow_bytes = 0;  ///< that full vectors would bring, in the instructions that narrower loads add
  double in_flight = 0;     ///< how many steps' loads are
  double warps = 0;         ///< that multiply
  bool scales_columns = false;
  bool defers_sums = false;
};

/// Blocks that run together.
struct Wave {
  double blocks = 0;
  double steps = 0;
  bool in_step = true;  ///< along K
};

/// Of the oriented() Config.
struct Workload {
  Workload(const Config& chosen, const Problem& problem, const Hardware& hardware);

  Config config;
  Grid grid;
  StepCounts step;
  double tiles = 0;  ///< that have rows
  double slots = 0;  ///< for blocks, on all SMs
  double full_waves = 0;
  Wave full;
  Wave last;
  double memory_bytes = 0;    ///< if each is moved once
  double crossing_bytes = 0;  ///< of the larger operand, that blocks on both halves of the L2 want
  double empty_lines = 0;     ///< that TMA fills with zeros in a tile's last step, past the end of K
  double parts = 0;           ///< of a tile's sums that stream-K writes and reads
};

}  // namespace kachel::detail
