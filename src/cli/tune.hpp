// The parts of kachel tune that need no GPU.
#pragma once

#include <vector>

#include "cli/report.hpp"
#include "cli/search.hpp"

namespace kachel::detail::cli {

/// Each layer at each M. Of several M that share a plan, only the largest is tuned. Throws BadCall.
std::vector<ProblemOptions> problems_to_tune(const TuneOptions& options);

/// Stores the winner, and reports on the search as the one with this index.
void keep_result(Report& report, std::size_t index, const Operands& operands, const SearchResult& result);

}  // namespace kachel::detail::cli
