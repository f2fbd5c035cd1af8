#include "cli/tune.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <map>
#include <set>
#include <utility>

#include "cli/commands.hpp"
#include "cli/memory.hpp"
#include "cli/plan.hpp"
#include "cli/problem.hpp"
#include "cli/speed.hpp"
#include "runtime/cache.hpp"

namespace kachel::detail::cli {
namespace {

using Layer = std::pair<std::int64_t, std::int64_t>;  ///< N and K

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

/// From the M that a plan is made for, to the largest M that asks for it.
std::map<std::int64_t, std::int64_t> plans_along_m(const TuneOptions& options) {
  std::map<std::int64_t, std::int64_t> plans;
  const auto add = [&](std::int64_t m) {
    std::int64_t& largest = plans[options.problem.preshuffle ? planned_m(m) : m];
    largest = std::max(largest, m);
  };
  for (const auto [first, last] : options.m) {
    if (first != last && !options.problem.preshuffle) {
      throw BadCall(
          fmt::format("-m has {}-{}, but matmul has a plan for each M. List them, or add --preshuffle", first, last));
    }
    for (const std::int64_t m : all_planned_m()) {
      if (m >= first && m <= last) add(m);
    }
    add(last);
  }
  return plans;
}

void check_guard_along_m(const ProblemOptions& problem) {
  Config pinned;
  Constraints(problem.constraints).apply_to(pinned);
  if (problem.preshuffle && !pinned.pad_m) {
    throw BadCall("--set has pad_m=0, but a packed weight's choice serves a range of M. Leave it out");
  }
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

std::string sizes_text(const ProblemOptions& problem) {
  return fmt::format("M={} N={} K={}", problem.m, problem.n, problem.k);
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

std::string outcome_text(const SearchResult& result) {
  if (!result.winner) return fmt::format("nothing is stored, as all {} candidates were wrong", result.tried);
  const double seconds = result.winner->seconds;
  const std::string lead =
      result.planned ? fmt::format(", {:.2f} times as fast as the planner's", result.planned->seconds / seconds) : "";
  return fmt::format("{:.2f} us, the best of {}{}", seconds * 1e6, result.tried, lead);
}

void report_timed(Report& report, const std::string& pointer, const std::optional<Timed>& timed) {
  report.set(pointer, nullptr);
  if (!timed) return;
  report.set(pointer + "/config", timed->config);
  report.set(pointer + "/microseconds", timed->seconds * 1e6);
}

void report_wrong(Report& report, const std::string& pointer, const std::vector<Wrong>& wrong) {
  report.set(pointer, Report::List());
  for (std::size_t i = 0; i < wrong.size(); ++i) {
    const std::string& config = wrong[i].config;
    report.say("WRONG", fmt::format("{}: {}", config, wrong[i].reason));
    report.set(fmt::format("{}/{}/config", pointer, i), config);
    report.set(fmt::format("{}/{}/reason", pointer, i), wrong[i].reason);
    report.fail("a candidate gave a wrong result. No such one is stored");
  }
}

}  // namespace

std::vector<ProblemOptions> problems_to_tune(const TuneOptions& options) {
  check_guard_along_m(options.problem);
  std::vector<ProblemOptions> problems;
  for (const auto& [n, k] : layers_of(options)) {
    for (const auto& [planned, m] : plans_along_m(options)) {
      ProblemOptions& problem = problems.emplace_back(options.problem);
      problem.m = m;
      problem.n = n;
      problem.k = k;
      check_problem(problem);
      if (is_empty(problem)) throw BadCall("--batch is 0, which leaves nothing to time. Give 1 or more");
    }
  }
  return problems;
}

void keep_result(Report& report, std::size_t index, const Operands& operands, const SearchResult& result) {
  const ProblemOptions& problem = operands.problem();
  if (result.winner) op::store_tuned_config(result.subject, result.winner->config);
  const std::string pointer = fmt::format("/results/{}", index);
  report.say("problem", problem_text(problem));
  report.say("tuned", outcome_text(result));
  if (result.winner) report.say("plan", result.winner->config);
  report.set(pointer + "/m", problem.m);
  report.set(pointer + "/n", problem.n);
  report.set(pointer + "/k", problem.k);
  report.set(pointer + "/tried", static_cast<std::int64_t>(result.tried));
  report_timed(report, pointer + "/winner", result.winner);
  report_timed(report, pointer + "/planned", result.planned);
  report_wrong(report, pointer + "/wrong", result.wrong);
}

Report run_tune(const TuneOptions& options) {
  const std::vector<ProblemOptions> problems = problems_to_tune(options);
  Target& target = gpu_named(options.target);
  // All refusals come before the first search, which takes a while.
  for (const ProblemOptions& problem : problems) {
    check_memory(target, Operands::needed_bytes(problem));
    plan_for(problem, target.hardware());
  }
  check_cache();
  Report report;
  report_target(report, target);
  for (std::size_t i = 0; i < problems.size(); ++i) {
    Operands operands(target, problems[i]);
    const Stopwatch stopwatch(operands);
    const std::string name = fmt::format("[{}/{}] {}", i + 1, problems.size(), sizes_text(problems[i]));
    const SearchOptions how{.kernels = options.kernels,
                            .time = [&](const std::string&, Replays replays) { return stopwatch.seconds(replays); },
                            .show_progress = std::bind_front(show_progress, name)};
    keep_result(report, i, operands, search(operands, how));
  }
  return report;
}

}  // namespace kachel::detail::cli
