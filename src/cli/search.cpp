#include "cli/search.hpp"

#include <algorithm>
#include <map>
#include <mutex>
#include <random>
#include <set>

#include "base/parallel.hpp"
#include "cli/verify.hpp"
#include "ops/gemm/cost.hpp"
#include "ops/gemm/linear.hpp"

namespace kachel::detail::cli {
namespace {

constexpr int kSplitsOfAKernel = 4;
constexpr std::size_t kFinalists = 4;
constexpr std::size_t kTurns = 5;
constexpr Replays kReplays{.warm_up = 2, .timed = 5};
/// A smaller lead over the cost model's choice may be noise.
constexpr double kLeastLead = 1.01;

class Search {
 public:
  Search(Operands& operands, const SearchOptions& options)
      : operands_(operands),
        options_(options),
        result_{.problem = as_planned(operands.plan().problem)},
        planned_(plan(result_.problem, hardware(), {})),
        // NOLINTNEXTLINE(bugprone-random-generator-seed): the order must only be unrelated to the candidates
        random_(1) {}

  SearchResult run() {
    std::vector<Config> configs = shortlist();
    result_.tried = configs.size();
    compile(configs);
    // A card slows down as it heats up, which should hit no kind of kernel in particular.
    std::ranges::shuffle(configs, random_);
    choose_among(race(finalists_of(check_and_time(configs))));
    return std::move(result_);
  }

 private:
  const Hardware& hardware() const { return operands_.target().hardware(); }
  bool is_planned(const Config& config) const { return to_string(config) == to_string(planned_); }

  std::vector<Timed> estimates() const {
    std::vector<Timed> all;
    const Constraints constraints(operands_.problem().constraints);
    for (const Config& config : candidates(result_.problem, hardware(), constraints)) {
      all.push_back({config, estimate_seconds(config, result_.problem, hardware())});
    }
    std::ranges::sort(all, {}, &Timed::seconds);
    return all;
  }

  /// Splits of K share a kernel, and it is compiling that takes the time.
  std::vector<Config> shortlist() const {
    std::vector<Config> configs{planned_};
    std::map<std::string, int> splits;
    for (const Timed& each : estimates()) {
      const std::string kernel = gemm_source(each.config).text;
      if (!splits.contains(kernel) && std::ssize(splits) == options_.kernels) continue;
      if (++splits[kernel] <= kSplitsOfAKernel && !is_planned(each.config)) configs.push_back(each.config);
    }
    return configs;
  }

  void compile(const std::vector<Config>& configs) const {
    std::set<std::string> texts;
    std::vector<KernelSource> sources;
    for (const Config& config : configs) {
      const KernelSource source = gemm_source(config);
      if (texts.insert(source.text).second) sources.push_back(source);
    }
    std::mutex showing;
    std::size_t done = 0;
    in_parallel(sources.size(), [&](std::size_t index) {
      operands_.target().kernel(sources[index]);
      const std::scoped_lock lock(showing);
      options_.show_progress("compiling", ++done, sources.size());
    });
  }

  /// A wrong result is not timed.
  std::vector<Timed> check_and_time(const std::vector<Config>& configs) {
    const Verifier verifier(operands_.problem());
    std::vector<Timed> right;
    for (const Config& config : configs) {
      operands_.start_over(to_string(config));
      operands_.multiply(operands_.weight());
      const Verdict verdict = verifier.verify(operands_.target(), operands_.c());
      if (verdict.passed()) {
        right.push_back({config, options_.time(kReplays)});
      } else {
        result_.wrong.push_back({config, failure_text(verdict, operands_.problem())});
      }
      options_.show_progress("checking and timing", right.size() + result_.wrong.size(), configs.size());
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

  /// The least of many single times is partly luck. So the best are timed again, in shuffled turns, for their medians.
  std::vector<Timed> race(std::vector<Timed> finalists) {
    std::map<std::string, std::vector<double>> times;
    for (std::size_t turn = 1; turn <= kTurns; ++turn) {
      std::ranges::shuffle(finalists, random_);
      for (const Timed& each : finalists) {
        const std::string text = to_string(each.config);
        operands_.start_over(text);
        times[text].push_back(options_.time(kReplays));
      }
      options_.show_progress("racing the best", turn, kTurns);
    }
    for (Timed& each : finalists) {
      std::vector<double>& own = times[to_string(each.config)];
      std::ranges::sort(own);
      each.seconds = own[kTurns / 2];
    }
    return finalists;
  }

  void choose_among(const std::vector<Timed>& finalists) {
    if (finalists.empty()) return;
    const Timed best = std::ranges::min(finalists, {}, &Timed::seconds);
    const auto planned = std::ranges::find_if(finalists, [this](const Timed& each) { return is_planned(each.config); });
    if (planned != finalists.end()) result_.planned = *planned;
    result_.winner = result_.planned && result_.planned->seconds < best.seconds * kLeastLead ? *result_.planned : best;
  }

  Operands& operands_;
  const SearchOptions& options_;
  SearchResult result_;
  Config planned_;
  std::mt19937 random_;
};

}  // namespace

SearchResult search(Operands& operands, const SearchOptions& options) { return Search(operands, options).run(); }

}  // namespace kachel::detail::cli
