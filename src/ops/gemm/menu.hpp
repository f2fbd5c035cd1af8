// The kernel designs that the planner starts from.
#pragma once

#include <vector>

#include "kachel/gemm/config.hpp"
#include "ops/gemm/problem.hpp"

namespace kachel::detail {

/// Loop, tile, groups and routes for a problem's types. `stages` is the most that is worth having. The planner fills
/// in what depends on the problem.
std::vector<Config> menu(const Problem& problem, Arch arch);

/// Small designs with one stage, for what none of the menu's has the registers for.
std::vector<Config> menu_of_last_resort(const Problem& problem, Arch arch);

/// The same, for what even those may not have the registers for.
std::vector<Config> menu_that_may_spill(const Problem& problem, Arch arch);

}  // namespace kachel::detail
