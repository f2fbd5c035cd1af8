// The planner starts from these kernel designs.
#pragma once

#include <vector>

#include "kachel/gemm/config.hpp"
#include "ops/gemm/problem.hpp"

namespace kachel::detail {

/// Returns designs for a problem's types, each with its loop, tile, groups and schedule. `stages` is the most that is
/// worth having. The planner fills in what depends on the problem.
std::vector<Config> menu(const Problem& problem, Arch arch);

/// Returns small designs with one stage, for problems that leave none of the menu's enough registers.
std::vector<Config> menu_of_last_resort(const Problem& problem, Arch arch);

/// Returns those small designs with spills allowed, for problems that leave even them too few registers.
std::vector<Config> menu_that_may_spill(const Problem& problem, Arch arch);

/// Returns the smallest design of the specialised loop, for calls that may not take the warp loop.
std::vector<Config> specialised_menu_of_last_resort(const Problem& problem, Arch arch);

}  // namespace kachel::detail
