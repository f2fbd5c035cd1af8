// Implements --check.
#pragma once

#include <functional>

#include "cli/report.hpp"

namespace kachel::detail::cli {

/// Reports the checker's finding, if there is one, and its counts for each source line. The checker must be on.
void run_checked(const std::function<void()>& launches, Report& report);

}  // namespace kachel::detail::cli
