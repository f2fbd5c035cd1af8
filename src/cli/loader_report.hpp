// What another loader needs in order to run a problem's kernel: its buffers, its arguments and its launches.
#pragma once

#include "cli/options.hpp"
#include "cli/report.hpp"

namespace kachel::detail::cli {

/// For the JSON alone. The problem must have passed plan_for.
void report_for_loader(Report& report, const ProblemOptions& problem, const Hardware& hardware,
                       const std::string& kernel_name);

}  // namespace kachel::detail::cli
