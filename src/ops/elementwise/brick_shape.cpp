#include "ops/elementwise/brick_shape.hpp"

namespace kachel::detail::op {

BrickShape::BrickShape(const Walks& walks, std::span<const int> bytes, std::int64_t elements) : walks_(&walks) {
  for (std::size_t array = 0; array < bytes.size(); ++array) {
    WalkOrder& order = orders_.emplace_back();
    for (std::size_t walk = 0; walk < walks.size(); ++walk) {
      if (walks[walk].strides[array] != 0) order.push_back(walk);
    }
    std::ranges::sort(order, {}, [&](std::size_t walk) { return by_strides_of(array)(walks[walk]); });
  }
  // A bisection finds the longest runs that fit.
  std::int64_t run_bytes = 0;
  for (std::int64_t step = std::int64_t{1} << 17; step > 0; step /= 2) {
    if (count_elements(lengths_for(run_bytes + step, bytes)) <= elements) run_bytes += step;
  }
  lengths_ = lengths_for(run_bytes, bytes);
  // Lengths grow by whole steps, so there may be room left for one array's runs to grow alone.
  for (const WalkOrder& order : orders_) {
    for (const std::size_t walk : order) {
      const std::int64_t room = std::min(elements / (count_elements(lengths_) / lengths_[walk]), walks[walk].extent);
      lengths_[walk] = ceil_div(walks[walk].extent, ceil_div(walks[walk].extent, room));
      if (lengths_[walk] < walks[walk].extent) break;
    }
  }
}

/// The bricks along a walk are about equally long, so that the last is not nearly empty.
Extents BrickShape::lengths_for(std::int64_t run_bytes, std::span<const int> bytes) const {
  Extents lengths;
  lengths.resize(walks().size(), 1);
  for (std::size_t array = 0; array < bytes.size(); ++array) {
    // Short writes cost more than short reads, and a broadcast array comes mostly from the L2.
    const int share = array == 0 ? 1 : orders_[array].size() == walks().size() ? 4 : 64;
    std::int64_t wanted = run_bytes / share / bytes[array];
    for (const std::size_t walk : orders_[array]) {
      const std::int64_t extent = walks()[walk].extent;
      if (wanted <= 1) break;
      lengths[walk] = std::max(lengths[walk], ceil_div(extent, ceil_div(extent, wanted)));
      wanted /= extent;
    }
  }
  return lengths;
}

Runs BrickShape::runs_in(std::size_t array) const {
  Runs runs;
  bool goes_on = true;
  for (const std::size_t walk : orders_[array]) {
    if (lengths_[walk] == 1) continue;
    const bool is_along = goes_on && walks()[walk].strides[array] == runs.length;
    (is_along ? runs.along : runs.across).push_back(walk);
    (is_along ? runs.length : runs.count) *= lengths_[walk];
    goes_on = is_along && lengths_[walk] == walks()[walk].extent;
  }
  return runs;
}

/// Neighbours share the sectors at the ends of their runs, and find them in the L2 if they run at about the same time.
WalkOrder BrickShape::grid() const {
  WalkOrder grid;
  const auto add_next_of = [&](const WalkOrder& order) {
    const auto* next = std::ranges::find_if(order, [&](std::size_t walk) { return bricks_along(walk) > 1; });
    if (next != order.end() && std::ranges::count(grid, *next) == 0) grid.push_back(*next);
  };
  std::ranges::for_each(orders_, add_next_of);
  // After so many bricks along the first walk, the neighbours along the second would have left the L2.
  constexpr std::int64_t kMostApart = 256;
  if (grid.size() > 1 && bricks_along(grid[0]) > std::max(kMostApart, bricks_along(grid[1]))) {
    std::swap(grid[0], grid[1]);
  }
  for (const std::size_t walk : orders_[0]) add_next_of({walk});
  return grid;
}

}  // namespace kachel::detail::op
