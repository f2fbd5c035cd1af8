// Finds the fastest Config for one problem, by checking and timing the planner's candidates.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "cli/operands.hpp"

namespace kachel::detail::cli {

struct SearchOptions {
  std::int64_t kernels = 1;  ///< the cost model's best, each of which is tried with a few splits of K
  /// The seconds of one call, with the constraints that the operands have at the time.
  std::function<double(Replays)> time;
  /// Called by one thread at a time, with such as ("compiling", 3, 24).
  std::function<void(std::string_view step, std::size_t done, std::size_t all)> show_progress;
};

struct Timed {
  Config config;
  double seconds = 0;
};

struct Wrong {
  Config config;
  std::string reason;
};

struct SearchResult {
  Problem problem;  ///< as_planned
  std::size_t tried = 0;
  std::optional<Timed> planned = {};  ///< the cost model's choice, unless its result was wrong
  std::optional<Timed> winner = {};   ///< unless all were
  std::vector<Wrong> wrong = {};
};

/// The candidates are those under the operands' constraints, and the cost model's choice without any.
SearchResult search(Operands& operands, const SearchOptions& options);

}  // namespace kachel::detail::cli
