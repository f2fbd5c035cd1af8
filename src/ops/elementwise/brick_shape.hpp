// Chooses a brick's lengths, and finds the runs that it has in each array.
#pragma once

#include "ops/elementwise/map_call.hpp"

namespace kachel::detail::op {

/// Each entry is the index of a walk.
using WalkOrder = PerDimension<std::size_t>;

/// How a brick lies in one array. The walks along which the brick has one step, or the array is broadcast, are left
/// out.
struct Runs {
  WalkOrder along;   ///< These lie in a run, the fastest first. The brick has all of each but the last.
  WalkOrder across;  ///< These count the runs.
  std::int64_t length = 1;
  std::int64_t count = 1;
};

class BrickShape {
 public:
  /// `bytes` has the element size of the result and of each input. The brick has at most `elements`.
  BrickShape(const Walks& walks, std::span<const int> bytes, std::int64_t elements);

  const Walks& walks() const { return *walks_; }
  std::int64_t length(std::size_t walk) const { return lengths_[walk]; }
  std::int64_t bricks_along(std::size_t walk) const { return ceil_div(walks()[walk].extent, lengths_[walk]); }

  Runs runs_in(std::size_t array) const;

  /// Returns the walks that have several bricks, in the order in which blocks should take them.
  WalkOrder grid() const;

 private:
  Extents lengths_for(std::int64_t run_bytes, std::span<const int> bytes) const;

  const Walks* walks_;
  std::vector<WalkOrder> orders_;  ///< Each array has the walks along which it moves, the fastest first.
  Extents lengths_;
};

}  // namespace kachel::detail::op
