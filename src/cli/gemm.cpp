// kachel gemm
#include <fmt/format.h>

#include <cstdio>
#include <optional>

#include "cli/check.hpp"
#include "cli/commands.hpp"
#include "cli/memory.hpp"
#include "cli/operands.hpp"
#include "cli/plan.hpp"
#include "cli/problem.hpp"
#include "cli/speed.hpp"
#include "cli/storage.hpp"
#include "cli/verify.hpp"

namespace kachel::detail::cli {
namespace {

double multiply_adds(std::int64_t batch, std::int64_t m, std::int64_t n, std::int64_t k) {
  return static_cast<double>(batch) * static_cast<double>(m * n) * static_cast<double>(k);
}

/// Without a word, a real layer on the simulator would look like a hang. Packing costs as much as several rows do.
void warn_if_slow(const Target& target, const ProblemOptions& problem) {
  if (!is_simulator(target) || multiply_adds(problem.batch, problem.m + 32, problem.n, problem.k + 32) < 0x1p33) return;
  std::fputs("kachel: this problem is large for the simulator, and can take minutes or longer\n", stderr);
}

std::string coverage_text(const Verdict& verdict, const ProblemOptions& problem) {
  if (verdict.matrices * verdict.rows * verdict.cols == storage_of_c(problem).values()) return "all of C";
  const std::string batch =
      problem.batch > 1 ? fmt::format(" in {} of {} matrices", verdict.matrices, problem.batch) : "";
  return fmt::format("a seeded sample of {} of {} rows by {} of {} columns{}", verdict.rows, problem.m, verdict.cols,
                     columns_of_c(problem), batch);
}

void report_verdict(Report& report, const Verdict& verdict, const ProblemOptions& problem) {
  const std::string bound = verdict.bound == 0 ? "must be exact" : fmt::format("bound {:.1e}", verdict.bound);
  report.say("verify", fmt::format("{}: relative error {:.2e}, {}, on {}", verdict.passed() ? "passed" : "FAILED",
                                   verdict.error, bound, coverage_text(verdict, problem)));
  report.set("/verify/passed", verdict.passed());
  report.set("/verify/relative_error", verdict.error);
  report.set("/verify/bound", verdict.bound);
  report.set("/verify/matrices", verdict.matrices);
  report.set("/verify/rows", verdict.rows);
  report.set("/verify/columns", verdict.cols);
  report.set("/verify/not_finite", verdict.not_finite);
  report.set("/verify/stray_writes", verdict.stray_writes);
  if (!verdict.passed()) report.fail("wrong result: " + failure_text(verdict, problem));
}

void report_speed(Report& report, const Operands& operands, Replays replays) {
  const ProblemOptions& problem = operands.problem();
  const Stopwatch stopwatch(operands);
  const double seconds = stopwatch.seconds(replays);
  const double microseconds = seconds * 1e6;
  const double tflops = 2 * multiply_adds(problem.batch, problem.m, problem.n, problem.k) / seconds / 1e12;
  const double gigabytes_per_second = operands.bytes_moved() / seconds / 1e9;
  report.say("speed", fmt::format("{:.2f} us, {:.4g} TFLOP/s, {:.4g} GB/s, over {} of B", microseconds, tflops,
                                  gigabytes_per_second, count_text(stopwatch.weight_copies(), "copy", "copies")));
  report.set("/speed/microseconds", microseconds);
  report.set("/speed/tflops", tflops);
  report.set("/speed/gigabytes_per_second", gigabytes_per_second);
  report.set("/speed/weight_copies", stopwatch.weight_copies());
  report.set("/speed/warm_up_replays", replays.warm_up);
  report.set("/speed/timed_replays", replays.timed);
}

}  // namespace

Report run_gemm(const GemmOptions& options) {
  const ProblemOptions& problem = options.problem;
  check_problem(problem);
  check_constraints(problem);
  Target& target = options.check ? target_to_check(options.target) : find_target(options.target);
  check_memory(target, Operands::needed_bytes(problem));
  // Refuse a --set that fits no kernel before making the data, which is slow on the simulator.
  if (!is_empty(problem)) plan_for(problem, target.hardware());
  warn_if_slow(target, problem);
  const Operands operands(target, problem);
  const auto multiply = [&] { operands.multiply(operands.weight()); };
  std::optional<Check> check;
  if (options.check) {
    check = run_checked(multiply);
  } else {
    multiply();
  }
  target.synchronize();

  Report report;
  report_problem(report, problem);
  report_target(report, target);
  for (const char* optional_part : {"/plan", "/check", "/verify", "/speed"}) report.set(optional_part, nullptr);
  if (!is_empty(problem)) {
    report_plan(report, operands.plan(), target.hardware());
  } else {
    report.say("plan", "none, as C is empty");
  }
  if (check) report_check(report, *check);
  if (options.verify && !report.failure())
    report_verdict(report, Verifier(problem).verify(target, operands.c()), problem);
  if (!is_simulator(target) && !is_empty(problem) && !report.failure()) {
    report_speed(report, operands, options.replays);
  }
  return report;
}

}  // namespace kachel::detail::cli
