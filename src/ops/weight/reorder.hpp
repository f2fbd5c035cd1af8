// Takes a packed weight from one target's order to another's, on the host.
#pragma once

#include <vector>

#include "ops/gemm/weight_plan.hpp"

namespace kachel::detail {

/// The plans differ only in their order.
std::vector<char> reordered(std::vector<char> memory, const WeightPlan& from, const WeightPlan& to);

}  // namespace kachel::detail
