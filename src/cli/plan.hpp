// The kernel that the library chooses for a problem. It needs no data and no GPU.
#pragma once

#include "cli/options.hpp"
#include "cli/report.hpp"
#include "ops/gemm/matmul.hpp"

namespace kachel::detail::cli {

using Plan = CallPlan;

/// How a packed B lies in memory.
WeightPlan weight_plan_of(const ProblemOptions& problem);

/// Throws BadCall if the constraints are malformed.
void check_constraints(const ProblemOptions& problem);

/// For aligned addresses, and all the scratch that the call asks for. Throws BadCall if the constraints leave no
/// kernel.
Plan plan_for(const ProblemOptions& problem, const Hardware& hardware);

inline bool is_simulator(const Target& target) { return target.device() == Device::cpu(); }

void report_target(Report& report, const Target& target);
void report_plan(Report& report, const Plan& plan, const Hardware& hardware);

}  // namespace kachel::detail::cli
