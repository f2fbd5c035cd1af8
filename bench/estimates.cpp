// The cost model with any prices, for bench/fit.py to load.
#include <cstring>
#include <ranges>
#include <sstream>

#include "kind.hpp"
#include "ops/gemm/cost.hpp"
#include "ops/gemm/plan.hpp"

namespace {

using namespace kachel::detail;

std::vector<Workload>& workloads() {
  static std::vector<Workload> all;
  return all;
}

}  // namespace

/// Adds a row of kachel_sweep's. Returns whether its Config is still valid.
extern "C" bool kachel_add_row(const char* kind, const char* clusters, int m, int n, int k, const char* config) try {
  Hardware card = typical_hardware(kachel::Arch::sm90);
  std::istringstream numbers(clusters);
  // These differ from one H100 to the next.
  for (int& count : card.resident_clusters | std::views::join) numbers >> count;
  const Problem problem = as_planned(Kind(kind).problem(m, n, k));
  workloads().emplace_back(plan(problem, card, Constraints(config)), problem, card);
  return true;
} catch (const kachel::BadCall&) {
  return false;
}

extern "C" int kachel_price_count() { return sizeof(Prices) / sizeof(double); }

/// `values` are the members of Prices, in their order. `seconds` gets one for each row.
extern "C" void kachel_estimate_rows(const double* values, double* seconds) {
  Prices prices{};
  std::memcpy(&prices, values, sizeof(prices));
  const Hardware card = typical_hardware(kachel::Arch::sm90);
  for (const Workload& load : workloads()) *seconds++ = estimate_seconds(load, card, prices);
}
