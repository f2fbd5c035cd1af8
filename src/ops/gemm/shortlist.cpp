#include "ops/gemm/shortlist.hpp"

#include <algorithm>
#include <cmath>

#include "kachel/gemm/geometry.hpp"
#include "ops/gemm/cost.hpp"
#include "ops/gemm/plan.hpp"

namespace kachel::detail {
namespace {

struct Design {
  Config config;  ///< It guards every edge, and does not split K.
  RoughCost cost;
};

/// With sizes of one, no tile divides the problem and no K can be split.
const std::vector<Design>& designs_for(Problem kind, const Hardware& hardware) {
  static Memo<std::tuple<op::FieldKey<Problem>, std::string, int, int>, std::vector<Design>> known;
  kind.m = kind.n = kind.k = kind.batches = kind.a_repeats = kind.b_repeats = 1;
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

struct Entry {
  double cycles = std::numeric_limits<double>::infinity();
  const Design* design = nullptr;
  RoughCost::Split split = {};
};

/// Keeps the entries that seem fastest, in that order.
template <std::size_t Length>
void offer(std::array<Entry, Length>& list, Entry entry) {
  if (entry.cycles >= list.back().cycles) return;
  for (Entry& listed : list) {
    if (entry.cycles < listed.cycles) std::swap(entry, listed);
  }
}

/// The rough estimate cannot tell well whether K is better split in a cluster or in the workspace, so each has a list.
struct Shortlists {
  std::array<Entry, 4> without_workspace;
  std::array<Entry, 4> in_workspace;

  void weigh(const Design& design, const Problem& problem, const Hardware& hardware) {
    const RoughCost::Work work = design.cost.work_of(problem);
    const auto entry = [&](RoughCost::Split split) { return Entry{design.cost.cycles(work, split), &design, split}; };
    const double spare =
        design.config.persistent ? 0 : hardware.sm_count * design.config.unstable.blocks_per_sm / work.tiles;
    std::array best{entry({})};
    for (int parts = 2; parts <= std::min(3 * spare, work.steps) && design.cost.has_clusters_of(parts); ++parts) {
      offer(best, entry({parts, false}));
    }
    offer(without_workspace, best[0]);
    // In the workspace's order of blocks, neighbours share their bytes without a multicast.
    if (!problem.has_workspace || problem.traits.grouped || design.config.unstable.multicast > 1) return;
    for (int parts = static_cast<int>(std::min(spare, work.steps)); parts > 1; parts /= 2) {
      offer(in_workspace, entry({parts, true}));
    }
  }
};

}  // namespace

std::optional<Config> best_of_shortlist(const Problem& problem, const Hardware& hardware) {
  constexpr double kHopeless = 1.3;
  Shortlists lists;
  for (const Design& design : designs_for(problem, hardware)) lists.weigh(design, problem, hardware);
  const double least = std::min(lists.without_workspace[0].cycles, lists.in_workspace[0].cycles);
  std::optional<Config> best;
  double best_seconds = std::numeric_limits<double>::infinity();
  const auto consider = [&](const Entry& entry) {
    if (entry.design == nullptr || entry.cycles > kHopeless * least) return;
    Config config = entry.design->config;
    config.split_k = entry.split.parts;
    config.unstable.stream_k = entry.split.in_workspace;
    const double seconds = estimate_seconds(config, problem, hardware);
    if (seconds >= best_seconds) return;
    if (const std::optional<Config> fitted = fitted_to(problem, hardware, config)) {
      best = fitted;
      best_seconds = seconds;
    }
  };
  std::ranges::for_each(lists.without_workspace, consider);
  std::ranges::for_each(lists.in_workspace, consider);
  return best;
}

}  // namespace kachel::detail
