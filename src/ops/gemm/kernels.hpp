// The GEMM's kernels as a family, which gives them the plan cache, constraints and tuning.
#pragma once

#include "op/plan.hpp"
#include "ops/gemm/arguments.hpp"
#include "ops/gemm/plan.hpp"

namespace kachel::detail {

struct GemmKernels {
  /// For a packed weight it is as_planned.
  using Problem = detail::Problem;
  using Config = kachel::Config;
  static constexpr std::string_view kName = "gemm";

  struct Geometry {
    explicit Geometry(const Config& config);

    int threads;
    int shared_bytes;
    PackedBoxes boxes;
  };

  static std::vector<Config> candidates(const Problem& problem, const Hardware& hardware,
                                        const Constraints& constraints) {
    return ranked_candidates(problem, hardware, constraints);
  }

  static Config best(const Problem& problem, const Hardware& hardware, const Constraints& constraints) {
    return plan(problem, hardware, constraints);
  }

  static KernelSource source(const Config& config, std::string_view fusion);

  /// The sizes and the types are always written. One tuned choice serves the planned sizes up to a coarse one.
  static std::string problem_text(Problem problem) {
    if (problem.packed && !problem.traits.experts) problem.m = coarse_m(problem.m);
    problem.a_straddles = problem.b_straddles = false;  // The sizes nearly always decide these.
    return op::facts_text(problem, 6);
  }

  /// A packed weight's plan also serves the M below the planned one, which the tile need not divide.
  static bool may_be_tuned_to(const Problem& problem, const Config& config) { return !problem.packed || config.pad_m; }
};

using GemmPlan = op::Plan<GemmKernels>;

/// The Config that a call runs: the tuned one if there is one and nothing is pinned, and otherwise plan()'s.
Config config_for(const Problem& problem, const Hardware& hardware, const Constraints& constraints);

}  // namespace kachel::detail
