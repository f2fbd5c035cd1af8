// The kernel designs that the planner starts from.
#pragma once

#include <vector>

#include "gemm/problem.hpp"
#include "kachel/gemm/config.hpp"

namespace kachel::detail {

/// Loop, tile, groups and routes for a problem's types. `stages` is the most that is worth having. The planner fills
/// in what depends on the problem.
std::vector<Config> menu(const Problem& problem, Arch arch);

/// Small designs that may spill, so that one fits any problem, however short its groups and odd its strides.
std::vector<Config> menu_of_last_resort(const Problem& problem, Arch arch);

}  // namespace kachel::detail
