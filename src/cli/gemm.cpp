// Implements `kachel gemm`.
#include <fmt/format.h>

#include <set>

#include "cli/commands.hpp"
#include "cli/problem.hpp"
#include "cli/run.hpp"

namespace kachel::detail::cli {
namespace {

/// The verifier takes whole rows, which it spreads over the batch.
void report_gemm_verdict(Report& report, const op::Verdict& verdict, const ProblemOptions& problem) {
  const std::int64_t columns = verdict.compared == 0 ? 0 : columns_of_c(problem);
  const std::int64_t rows = verdict.compared == 0 ? 0 : verdict.compared / columns;
  std::set<std::int64_t> matrices;
  for (const std::int64_t row : op::spread_over(problem.batch * problem.m, rows)) matrices.insert(row / problem.m);
  const std::string failure = verdict.strict_failure();
  const double bound = verdict.error_bound.value_or(0);
  report.say("verify",
             fmt::format("{}: relative error {:.2e}, {}, on {}", failure.empty() ? "passed" : "FAILED",
                         verdict.relative_error, bound == 0 ? "must be exact" : fmt::format("bound {:.1e}", bound),
                         verdict.compared == verdict.elements
                             ? "all of C"
                             : fmt::format("a seeded sample of {} of {} rows", rows, problem.batch * problem.m)));
  report.set("/verify/passed", failure.empty());
  report.set("/verify/bound", bound);
  report.set("/verify/matrices", std::ssize(matrices));
  report.set("/verify/rows", rows == 0 ? 0 : ceil_div<std::int64_t>(rows, std::ssize(matrices)));
  report.set("/verify/columns", columns);
  if (!failure.empty()) report.fail("wrong result: " + failure);
}

}  // namespace

Report run_gemm(const GemmOptions& options) {
  const ProblemOptions& problem = options.problem;
  const Description description = describe_gemm(problem);
  Target& target = target_to_run_on(options);
  const op::Rehearsal rehearsal = rehearse_on(target, description, options.verify);
  Report report;
  report_problem(report, problem);
  report_target(report, target);
  report_plan(report, rehearsal);
  Trial trial(target, description, options, report);
  if (trial.verdict()) report_gemm_verdict(report, *trial.verdict(), problem);
  if (const int copies = is_empty(problem) ? 0 : trial.report_speed(report)) report.set("/speed/weight_copies", copies);
  return report;
}

}  // namespace kachel::detail::cli
