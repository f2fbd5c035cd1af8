// Declares the parts of `kachel tune` that need no GPU.
#pragma once

#include <vector>

#include "cli/options.hpp"
#include "cli/report.hpp"
#include "op/tuner.hpp"

namespace kachel::detail::cli {

/// Gives each layer at each M. Of several M that share a tuned choice, only the largest is tuned. Throws BadCall.
std::vector<ProblemOptions> problems_to_tune(const TuneOptions& options);

/// Stores the winner, and reports on the search as the one with this index.
void keep_result(Report& report, std::size_t index, const op::SearchResult& result);

}  // namespace kachel::detail::cli
