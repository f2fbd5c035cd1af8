// Finds the fastest config for one problem, by checking and timing its family's candidates.
#pragma once

#include "op/workbench.hpp"

namespace kachel::detail::op {

struct SearchOptions {
  /// So many of the kernels that are expected to be best are tried, each with a few of its launch choices.
  std::int64_t kernels = 24;
  /// Gives the seconds of one call with this config.
  std::function<double(const std::string& config, Replays)> time = {};
  /// One thread at a time calls it, with such as ("compiling", 3, 24).
  std::function<void(std::string_view step, std::size_t done, std::size_t all)> show_progress =
      [](std::string_view, std::size_t, std::size_t) {};
};

struct Timed {
  std::string config;
  double seconds = 0;
};

struct Wrong {
  std::string config;
  std::string reason;
};

struct SearchResult {
  std::string subject;  ///< store_tuned_config takes it, with the winner's config.
  std::size_t tried = 0;
  std::optional<Timed> planned = {};  ///< It is the planner's own choice, unless its result was wrong.
  std::optional<Timed> winner = {};   ///< There is one unless all were wrong.
  std::vector<Wrong> wrong = {};
};

/// `find_fault` runs the call with a config, and says what is wrong with the result. A wrong one is not timed.
SearchResult search(Target& target, const TuningProblem& problem,
                    const std::function<std::optional<std::string>(const std::string& config)>& find_fault,
                    const SearchOptions& options);

/// Searches for the workbench's call, among the candidates that the constraints allow. Without `options.time` it uses a
/// Stopwatch. Throws BadCall if the call has nothing to choose.
SearchResult search(Workbench& workbench, std::string_view constraints, SearchOptions options);

}  // namespace kachel::detail::op
