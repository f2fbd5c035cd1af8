// The cost model estimates a kernel's time for the planner.
#pragma once

#include "ops/gemm/prices.hpp"
#include "ops/gemm/workload.hpp"

namespace kachel::detail {

double estimate_seconds(const Workload& load, const Hardware& hardware, const Prices& prices = kPrices);

inline double estimate_seconds(const Config& config, const Problem& problem, const Hardware& hardware) {
  return estimate_seconds(Workload(config, problem, hardware), hardware);
}

}  // namespace kachel::detail
