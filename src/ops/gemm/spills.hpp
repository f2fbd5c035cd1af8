// The kernels that spill, although estimate_registers says that they fit.
#pragma once

#include "kachel/gemm/config.hpp"

namespace kachel::detail {

/// The planner passes these over unless a caller pins their size. The tests find more among the kernels they plan.
bool is_known_to_spill(const Config& c);

}  // namespace kachel::detail
