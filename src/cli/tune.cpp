// Implements `kachel tune`.
#include "cli/tune.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <map>
#include <set>
#include <utility>

#include "cli/call_flags.hpp"
#include "cli/commands.hpp"
#include "cli/problem.hpp"
#include "ops/gemm/plan.hpp"
#include "runtime/cache.hpp"

namespace kachel::detail::cli {
namespace {

using Layer = std::pair<std::int64_t, std::int64_t>;  ///< It holds N and K.

std::set<Layer> layers_of(const TuneOptions& options) {
  const std::vector<std::int64_t>& n = options.n;
  const std::vector<std::int64_t>& k = options.k;
  if (n.size() != k.size() && n.size() != 1 && k.size() != 1) {
    throw BadCall(
        fmt::format("-n has {} sizes and -k has {}. Give one for each layer, or one for all", n.size(), k.size()));
  }
  std::set<Layer> layers;
  for (std::size_t i = 0; i < std::max(n.size(), k.size()); ++i) layers.emplace(n[i % n.size()], k[i % k.size()]);
  return layers;
}

/// Maps each M that a choice is stored for to the largest typed M that takes it.
std::map<std::int64_t, std::int64_t> plans_along_m(const TuneOptions& options) {
  std::map<std::int64_t, std::int64_t> plans;
  const auto add = [&](std::int64_t m) {
    std::int64_t& largest = plans[options.problem.preshuffle ? coarse_m(m) : m];
    largest = std::max(largest, m);
  };
  for (const auto [first, last] : options.m) {
    if (first != last && !options.problem.preshuffle) {
      throw BadCall(
          fmt::format("-m has {}-{}, but matmul has a plan for each M. List them, or add --preshuffle", first, last));
    }
    for (const std::int64_t m : all_planned_m()) {
      if (m >= first && m <= last && m == coarse_m(m)) add(m);
    }
    add(last);
  }
  return plans;
}

/// The library would ignore such a choice, and it would have replaced a good one.
void check_guard_along_m(const Description& description) {
  const bool is_packed = std::ranges::any_of(description.call.entry().parameters(), &op::Parameter::is_weight);
  if (!is_packed || description.constraints.find("pad_m") == std::string::npos) return;
  Config pinned;
  Constraints(description.constraints).apply_to(pinned);
  if (pinned.pad_m) return;
  throw BadCall("--set has pad_m=0, but a packed weight's choice serves a range of M. Leave it out");
}

Target& gpu_named(const std::string& name) {
  Target& target = name == "auto" ? first_gpu() : find_target(name);
  if (!is_simulator(target)) return target;
  throw BadCall(fmt::format("--target is '{}', but the simulator's speed means nothing. Use a GPU", name));
}

void check_cache() {
  try {
    check_choices_can_be_stored();
  } catch (const Error& error) {
    throw BadCall(fmt::format(
        "the choices could not be stored ({}). Set KACHEL_CACHE_DIR to a folder that can be written", error.what()));
  }
}

/// A terminal has one line that is written over. A log gets a line for each finished step.
void show_progress(const std::string& problem, std::string_view step, std::size_t done, std::size_t all) {
  const std::string line = fmt::format("{}: {} {}/{}", problem, step, done, all);
  if (isatty(STDERR_FILENO) != 0)
    std::fputs("\r\033[K", stderr);
  else if (done < all)
    return;
  std::fputs((done < all ? line : line + "\n").c_str(), stderr);
}

std::string outcome_text(const op::SearchResult& result) {
  if (!result.winner) return fmt::format("nothing is stored, as all {} candidates were wrong", result.tried);
  const double seconds = result.winner->seconds;
  const std::string lead =
      result.planned ? fmt::format(", {:.2f} times as fast as the planner's", result.planned->seconds / seconds) : "";
  return fmt::format("{:.2f} us, the best of {}{}", seconds * 1e6, result.tried, lead);
}

void report_timed(Report& report, const std::string& pointer, const std::optional<op::Timed>& timed) {
  report.set(pointer, nullptr);
  if (!timed) return;
  report.set(pointer + "/config", timed->config);
  report.set(pointer + "/microseconds", timed->seconds * 1e6);
}

void report_wrong(Report& report, const std::string& pointer, const std::vector<op::Wrong>& wrong) {
  report.set(pointer, Report::List());
  for (std::size_t i = 0; i < wrong.size(); ++i) {
    const std::string& config = wrong[i].config;
    report.say("WRONG", fmt::format("{}: {}", config, wrong[i].reason));
    report.set(fmt::format("{}/{}/config", pointer, i), config);
    report.set(fmt::format("{}/{}/reason", pointer, i), wrong[i].reason);
    report.fail("a candidate gave a wrong result. No such one is stored");
  }
}

op::SearchResult search_on(Target& target, const Description& description, const SearchFlags& flags,
                           const std::string& label) {
  op::Workbench workbench(target, description.call, description.workbench_options());
  return op::search(workbench, description.constraints,
                    {.kernels = flags.kernels, .show_progress = std::bind_front(show_progress, label)});
}

}  // namespace

std::vector<ProblemOptions> problems_to_tune(const TuneOptions& options) {
  std::vector<ProblemOptions> problems;
  for (const auto& [n, k] : layers_of(options)) {
    for (const auto& [planned, m] : plans_along_m(options)) {
      ProblemOptions& problem = problems.emplace_back(options.problem);
      problem.m = m;
      problem.n = n;
      problem.k = k;
      check_guard_along_m(describe_gemm(problem));
      if (is_empty(problem)) throw BadCall("--batch is 0, which leaves nothing to time. Give 1 or more");
    }
  }
  return problems;
}

void keep_result(Report& report, std::size_t index, const op::SearchResult& result) {
  if (result.winner) op::store_tuned_config(result.subject, result.winner->config);
  const std::string pointer = fmt::format("/results/{}", index);
  report.say("tuned", outcome_text(result));
  if (result.winner) report.say("plan", result.winner->config);
  report.set(pointer + "/tried", static_cast<std::int64_t>(result.tried));
  report_timed(report, pointer + "/winner", result.winner);
  report_timed(report, pointer + "/planned", result.planned);
  report_wrong(report, pointer + "/wrong", result.wrong);
}

Report tune_gemm(const TuneOptions& options) {
  const std::vector<ProblemOptions> problems = problems_to_tune(options);
  Target& target = gpu_named(options.search.target);
  // All refusals come before the first search, which takes a while.
  for (const ProblemOptions& problem : problems) rehearse_on(target, describe_gemm(problem), /*verifies=*/true);
  check_cache();
  Report report;
  report_target(report, target);
  for (std::size_t i = 0; i < problems.size(); ++i) {
    const ProblemOptions& problem = problems[i];
    report.say("problem", problem_text(problem));
    report.set(fmt::format("/results/{}/m", i), problem.m);
    report.set(fmt::format("/results/{}/n", i), problem.n);
    report.set(fmt::format("/results/{}/k", i), problem.k);
    const std::string label =
        fmt::format("[{}/{}] M={} N={} K={}", i + 1, problems.size(), problem.m, problem.n, problem.k);
    keep_result(report, i, search_on(target, describe_gemm(problem), options.search, label));
  }
  return report;
}

Report tune_operator(const CallOptions& call, const SearchFlags& flags) {
  const Description description = describe_call(call, op::SampleSize::large);
  check_guard_along_m(description);
  Target& target = gpu_named(flags.target);
  rehearse_on(target, description, /*verifies=*/true);
  check_cache();
  Report report;
  report_call(report, description);
  report_target(report, target);
  keep_result(report, 0, search_on(target, description, flags, std::string(call.entry->name())));
  return report;
}

}  // namespace kachel::detail::cli
