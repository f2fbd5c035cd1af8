// The cost model estimates a kernel's time for the planner.
#pragma once

#include <array>
#include <vector>

#include "ops/gemm/prices.hpp"
#include "ops/gemm/workload.hpp"

namespace kachel::detail {

double estimate_seconds(const Workload& load, const Hardware& hardware, const Prices& prices = kPrices);

inline double estimate_seconds(const Config& config, const Problem& problem, const Hardware& hardware) {
  return estimate_seconds(Workload(config, problem, hardware), hardware);
}

/// The main terms of that estimate for one design of an unpacked product, with all that no size changes worked out
/// ahead. It takes nanoseconds, and only needs to tell which designs are worth the whole model.
class RoughCost {
 public:
  struct Work {
    double tiles;
    double steps;
    double memory_cycles;
  };

  struct Split {
    int parts = 1;
    bool in_workspace = false;
  };

  RoughCost(const Config& config, const Problem& kind, const Hardware& hardware);

  Work work_of(const Problem& problem) const;
  /// Whether the GPU runs clusters that split K into so many parts.
  bool has_clusters_of(int parts) const { return parts <= kMostInACluster && slots_.at(parts - 1) > 0; }
  double cycles(const Work& work, Split split) const;

 private:
  static constexpr int kMostInACluster = 8;

  Config config_;
  double sms_;
  double cycles_a_byte_;
  double launch_ = 0;
  double each_tile_ = 0;
  std::vector<double> step_;                        ///< By the number of blocks on an SM, from 1.
  std::array<double, kMostInACluster> slots_ = {};  ///< By the split, from 1.
};

}  // namespace kachel::detail
