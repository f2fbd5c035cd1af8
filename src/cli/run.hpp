// Runs, checks, verifies and times a described call, for `kachel run` and `kachel gemm` alike.
#pragma once

#include "cli/description.hpp"
#include "cli/options.hpp"

namespace kachel::detail::cli {

/// With --check, "auto" means the simulator, the checker is switched on, and a GPU is refused.
Target& target_to_run_on(const RunOptions& options);

/// Makes the data, runs the call once, and reports the checker's findings and the verdict's common part.
class Trial {
 public:
  /// The description must have passed rehearse_on, and must outlive this.
  Trial(Target& target, const Description& description, const RunOptions& options, Report& report);

  /// There is none without --verify, after a finding, or if the entry has no reference for this call.
  const std::optional<op::Verdict>& verdict() const { return verdict_; }

  /// Returns how many copies of the call were timed. It times nothing on the simulator or after a failure.
  int report_speed(Report& report);

 private:
  const Description* description_;
  Replays replays_;
  op::Workbench workbench_;
  std::optional<op::Verdict> verdict_;
};

}  // namespace kachel::detail::cli
