// Plans an unpacked product in microseconds. Its sizes may be new at every call, as attention's are, and the whole
// planner takes a hundred times as long as a launch.
#pragma once

#include <optional>

#include "ops/gemm/problem.hpp"
#include "runtime/target.hpp"

namespace kachel::detail {

/// The designs that fit a kind of problem are remembered. A rough estimate picks a few of them for these sizes, and the
/// cost model chooses among those. There is none if all the few are invalid, as they can be for extreme sizes.
std::optional<Config> best_of_shortlist(const Problem& problem, const Hardware& hardware);

}  // namespace kachel::detail
