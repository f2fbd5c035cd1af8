// Counts the work that a Config has to do for a problem. The cost model puts a price on each count.
#pragma once

#include "ops/gemm/grid.hpp"

namespace kachel::detail {

/// Counts one step of one block. A *fragment* here is one warp's first operand of one instruction.
struct StepCounts {
  double products = 0;  ///< They are counted in equivalents of 16 bits.
  double fragments = 0;
  double widening = 0;       ///< Widening one fragment takes this many instructions.
  double widening_of_a = 0;  ///< Widening all of A takes this many instructions.
  double partial_sums = 0;   ///< Each of an SM's four schedulers adds up this many registers.
  double shared_bytes = 0;   ///< Both writes and reads count.
  double loaded_bytes = 0;
  double lines = 0;  ///< The block requests this many lines of an unpacked product. A packed one's are not counted.
  double straddling_lines = 0;  ///< So many of those need a second request.
  double gathered_copies = 0;   ///< Where threads follow a descriptor, each of 128 would make this many copies.
  double narrow_bytes = 0;      ///< Narrow loads add instructions, which as full vectors would bring this many bytes.
  double in_flight = 0;         ///< The loads of this many steps are in flight.
  double warps = 0;             ///< This many warps multiply.
  bool scales_columns = false;
  bool defers_sums = false;
};

/// A wave is the blocks that run together.
struct Wave {
  double blocks = 0;
  double steps = 0;
  bool in_step = true;  ///< The blocks are all at the same position along K.
};

/// All counts are those of the oriented() Config.
struct Workload {
  Workload(const Config& chosen, const Problem& problem, const Hardware& hardware);

  Config config;
  Grid grid;
  StepCounts step;
  double tiles = 0;  ///< Only tiles that have rows count.
  double slots = 0;  ///< This many blocks can be resident on all SMs together.
  double full_waves = 0;
  Wave full;
  Wave last;
  double memory_bytes = 0;           ///< Each byte of the operands and of C counts once.
  double crossing_bytes = 0;         ///< Blocks on both halves of the L2 want this much of the larger operand.
  double larger_operand_bytes = 0;   ///< One block loads so many of them in a step.
  double empty_lines = 0;            ///< TMA fills this many lines with zeros in a tile's last step, past the end of K.
  double parts = 0;                  ///< Stream-K writes and reads this many partial tiles for a tile.
  bool is_in_decoding_step = false;  ///< It is one of a decoder's products on 4-bit weights, for 9 to 16 tokens.
};

}  // namespace kachel::detail
