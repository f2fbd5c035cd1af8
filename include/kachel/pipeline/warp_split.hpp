// Splits a block's threads and registers between consumers and producers. The host uses it too.
#pragma once

#include "kachel/core/hardware.hpp"

namespace kachel {

/// Consumers come first in the block, and producers follow.
struct WarpSplit {
  int consumers = 0;  ///< This and the next two count threads.
  int producers = 0;
  int all = 0;
  int registers = 0;           ///< Every thread starts with at most this many registers.
  int consumer_registers = 0;  ///< This exceeds `registers` if the producers hand theirs over by setmaxnreg.
  int producer_registers = 0;
};

namespace detail {

inline constexpr int kMostRegisters = 248;

/// Returns the register limit at this occupancy. An SM has four schedulers, each with 512 registers a lane (on gfx1201
/// 1536), which it allocates in eights.
KACHEL_CONSTEXPR int registers_for(Arch arch, int threads, int blocks_per_sm) {
  const int warps = ceil_div(threads / traits_of(arch).lanes * blocks_per_sm, 4);
  return lesser((arch == Arch::gfx1201 ? 1536 : 512) / warps / 8 * 8, int{kMostRegisters});
}

}  // namespace detail

/// With `producer_registers` the producers keep at least that many, and the consumers get the rest. That needs sm90,
/// and whole warpgroups of both. With 0, all threads keep what they start with.
KACHEL_CONSTEXPR WarpSplit split_warps(Arch arch, int consumers, int producers, int blocks_per_sm,
                                       int producer_registers = 0) {
  const int all = consumers + producers;
  const int each = detail::registers_for(arch, all, blocks_per_sm);
  if (producer_registers == 0) return {consumers, producers, all, each, each, each};
  if (consumers % 128 != 0 || producers % 128 != 0) detail::refuse("only whole warpgroups can hand registers over");
  const int pooled = (each * all - producer_registers * producers) / consumers / 8 * 8;
  const int claimed = detail::greater(detail::lesser(pooled, int{detail::kMostRegisters}), each);
  return {consumers, producers, all, each, claimed, (each * all - claimed * consumers) / producers / 8 * 8};
}

}  // namespace kachel
