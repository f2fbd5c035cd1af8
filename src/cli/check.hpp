// kachel gemm --check
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "cli/report.hpp"
#include "runtime/target.hpp"
#include "sim/check/tally.hpp"
#include "sim/finding.hpp"

namespace kachel::detail::cli {

struct Check {
  std::optional<sim::Finding> finding;
  sim::LineCounts lines;
};

/// The simulator that --target means, with the checker switched on. Throws BadCall for a GPU.
Target& target_to_check(const std::string& name);

Check run_checked(const std::function<void()>& launches);

void report_check(Report& report, const Check& check);

}  // namespace kachel::detail::cli
