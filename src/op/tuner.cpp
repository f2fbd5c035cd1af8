#include "op/tuner.hpp"

#include <fmt/format.h>

#include <map>
#include <mutex>
#include <random>

#include "base/interrupt.hpp"
#include "base/parallel.hpp"

namespace kachel::detail::op {
namespace {

using FindFault = std::function<std::optional<std::string>(const std::string&)>;

constexpr int kConfigsOfAKernel = 4;
constexpr std::size_t kFinalists = 4;
constexpr std::size_t kRounds = 5;
constexpr Replays kReplays{.warm_up = 2, .timed = 5};
/// A smaller lead over the planner's choice may be noise.
constexpr double kLeastLead = 1.01;

class Search {
 public:
  Search(Target& target, const TuningProblem& problem, const FindFault& find_fault, const SearchOptions& options)
      : target_(target),
        problem_(problem),
        find_fault_(find_fault),
        options_(options),
        result_{.subject = problem.subject} {}

  SearchResult run() {
    std::vector<Candidate> candidates = shortlist();
    result_.tried = candidates.size();
    compile(candidates);
    // A card slows down as it heats up, which should hit no kind of kernel in particular.
    std::ranges::shuffle(candidates, random_);
    choose_among(race(finalists_of(check_and_time(candidates))));
    return std::move(result_);
  }

 private:
  bool is_planned(const std::string& config) const { return config == problem_.planned.config; }

  /// Configs that differ in their launch choices share a kernel, and it is compiling that takes the time.
  std::vector<Candidate> shortlist() const {
    std::vector<Candidate> chosen{problem_.planned};
    std::map<std::string, int> uses;
    for (const Candidate& each : problem_.candidates) {
      if (!uses.contains(each.source.text) && std::ssize(uses) == options_.kernels) continue;
      if (++uses[each.source.text] <= kConfigsOfAKernel && !is_planned(each.config)) chosen.push_back(each);
    }
    return chosen;
  }

  void compile(const std::vector<Candidate>& candidates) const {
    std::vector<KernelSource> sources;
    for (const Candidate& each : candidates) {
      if (std::ranges::count(sources, each.source.text, &KernelSource::text) == 0) sources.push_back(each.source);
    }
    std::mutex showing;
    std::size_t done = 0;
    in_parallel(sources.size(), [&](std::size_t index) {
      target_.kernel(sources[index]);
      const std::scoped_lock lock(showing);
      options_.show_progress("compiling", ++done, sources.size());
    });
  }

  std::vector<Timed> check_and_time(const std::vector<Candidate>& candidates) {
    std::vector<Timed> right;
    for (const Candidate& each : candidates) {
      check_interrupt();
      if (const std::optional<std::string> fault = find_fault_(each.config)) {
        result_.wrong.push_back({each.config, *fault});
      } else {
        right.push_back({each.config, options_.time(each.config, kReplays)});
      }
      options_.show_progress("checking and timing", right.size() + result_.wrong.size(), candidates.size());
    }
    return right;
  }

  std::vector<Timed> finalists_of(std::vector<Timed> timed) const {
    std::ranges::sort(timed, {}, &Timed::seconds);
    std::vector<Timed> finalists;
    for (const Timed& each : timed) {
      if (finalists.size() < kFinalists || is_planned(each.config)) finalists.push_back(each);
    }
    return finalists;
  }

  /// The least of many single times is partly luck. So the best are timed again, in shuffled rounds, for their medians.
  std::vector<Timed> race(std::vector<Timed> finalists) {
    std::map<std::string, std::vector<double>> times;
    for (std::size_t round = 1; round <= kRounds; ++round) {
      std::ranges::shuffle(finalists, random_);
      for (const Timed& each : finalists) {
        check_interrupt();
        times[each.config].push_back(options_.time(each.config, kReplays));
      }
      options_.show_progress("racing the best", round, kRounds);
    }
    for (Timed& each : finalists) {
      std::vector<double>& own = times[each.config];
      std::ranges::sort(own);
      each.seconds = own[kRounds / 2];
    }
    return finalists;
  }

  void choose_among(const std::vector<Timed>& finalists) {
    if (finalists.empty()) return;
    const Timed best = std::ranges::min(finalists, {}, &Timed::seconds);
    const auto planned = std::ranges::find(finalists, problem_.planned.config, &Timed::config);
    if (planned != finalists.end()) result_.planned = *planned;
    result_.winner = result_.planned && result_.planned->seconds < best.seconds * kLeastLead ? *result_.planned : best;
  }

  Target& target_;
  const TuningProblem& problem_;
  const FindFault& find_fault_;
  const SearchOptions& options_;
  SearchResult result_;
  std::mt19937 random_{1};  ///< The order only has to be unrelated to the candidates.
};

/// Of a call with several kernels, the first that has choices is tuned.
TuningProblem tuning_problem_of(const Workbench& workbench, std::string_view constraints) {
  const Target& target = workbench.target();
  const Rehearsal rehearsal = rehearse(workbench.call(), {.target = target.name()});
  for (const Rehearsal::Step& step : rehearsal.steps) {
    if (auto problem = step.plan->tuning(target.hardware(), constraints, step.text)) return std::move(*problem);
  }
  throw BadCall(fmt::format("this call of {} has no kernel with choices, so there is nothing to tune",
                            workbench.call().entry().name()));
}

}  // namespace

SearchResult search(Target& target, const TuningProblem& problem, const FindFault& find_fault,
                    const SearchOptions& options) {
  return Search(target, problem, find_fault, options).run();
}

SearchResult search(Workbench& workbench, std::string_view constraints, SearchOptions options) {
  const TuningProblem problem = tuning_problem_of(workbench, constraints);
  workbench.reset_results();
  const Verifier verifier(workbench.call(), workbench.target());
  std::optional<Stopwatch> stopwatch;
  if (!options.time) options.time = std::bind_front(&Stopwatch::seconds, &stopwatch.emplace(workbench));
  const auto find_fault = [&](const std::string& config) -> std::optional<std::string> {
    workbench.reset_results();
    try {
      workbench.run(config);
    } catch (const BadCall& refusal) {
      return refusal.what();  // Another launch of the same call poses a problem that this config does not fit.
    }
    const std::string failure = workbench.verify(verifier).strict_failure();
    return failure.empty() ? std::nullopt : std::optional(failure);
  };
  return search(workbench.target(), problem, find_fault, options);
}

}  // namespace kachel::detail::op
