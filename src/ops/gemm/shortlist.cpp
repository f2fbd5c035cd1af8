#include "ops/gemm/shortlist.hpp"

#include <algorithm>
#include <cmath>

#include "kachel/gemm/geometry.hpp"
#include "ops/gemm/cost.hpp"
#include "ops/gemm/plan.hpp"

namespace kachel::detail {
namespace {

constexpr std::size_t kLength = 4;

struct Design {
  Config config;  ///< It guards every edge, and does not split K.
  RoughCost cost;
};

/// With sizes of one, no tile divides the problem and no K can be split.
const std::vector<Design>& designs_for(Problem kind, const Hardware& hardware) {
  static Memo<std::tuple<op::FieldKey<Problem>, std::string, int, int>, std::vector<Design>> known;
  kind.m = kind.n = kind.k = kind.batches = 1;
  const auto key = op::key_of(kind);
  return known.get(std::tie(key, hardware.name, hardware.sm_count, hardware.shared_bytes_per_block), [&] {
    std::vector<Design> designs;
    for (const Config& config : candidates(kind, hardware, {})) {
      // Whether stream-K pays depends on the L2, of which the rough estimate knows nothing.
      if (!config.unstable.stream_k) designs.push_back({config, RoughCost(config, kind, hardware)});
    }
    return designs;
  });
}

int most_splits_in_a_cluster(const Config& c) { return traits_of(c.arch).max_cluster / c.unstable.multicast; }

struct Entry {
  double cycles = std::numeric_limits<double>::infinity();
  const Design* design = nullptr;
  int split_k = 1;
};

/// Returns the design with the split of K that seems best.
Entry entry_for(const Design& design, const Problem& problem, const Hardware& hardware) {
  const RoughCost::Work work = design.cost.work_of(problem);
  Entry best{design.cost.cycles(work, 1), &design};
  if (design.config.persistent) return best;
  const auto weigh = [&](int split_k) {
    const double cycles = design.cost.cycles(work, split_k);
    if (cycles < best.cycles) best = {cycles, &design, split_k};
  };
  const int in_a_cluster = most_splits_in_a_cluster(design.config);
  const double spare = hardware.sm_count * design.config.unstable.blocks_per_sm / work.tiles;
  for (int split_k = 2; split_k <= std::min({3 * spare, work.steps, 1.0 * in_a_cluster}); ++split_k) weigh(split_k);
  if (!problem.has_workspace || problem.traits.grouped) return best;
  for (int split_k = static_cast<int>(std::min(spare, work.steps)); split_k > in_a_cluster; split_k /= 2)
    weigh(split_k);
  return best;
}

}  // namespace

std::optional<Config> best_of_shortlist(const Problem& problem, const Hardware& hardware) {
  std::array<Entry, kLength> shortlist;
  for (const Design& design : designs_for(problem, hardware)) {
    Entry entry = entry_for(design, problem, hardware);
    for (Entry& listed : shortlist) {
      if (entry.cycles < listed.cycles) std::swap(entry, listed);
    }
  }
  std::array<std::pair<double, Config>, kLength> timed;
  std::size_t count = 0;
  for (const Entry& entry : shortlist) {
    if (entry.design == nullptr) break;
    Config config = entry.design->config;
    config.split_k = entry.split_k;
    config.unstable.stream_k = entry.split_k > most_splits_in_a_cluster(config);
    timed.at(count++) = {estimate_seconds(config, problem, hardware), config};
  }
  const std::span listed = std::span(timed).first(count);
  std::ranges::stable_sort(listed, {}, [](const auto& each) { return each.first; });
  for (const auto& [seconds, config] : listed) {
    if (const std::optional<Config> fitted = fitted_to(problem, hardware, config)) return fitted;
  }
  return std::nullopt;
}

}  // namespace kachel::detail
