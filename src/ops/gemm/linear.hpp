// What the command line, the benchmarks and the tests may ask about a call of linear.
#pragma once

#include "ops/gemm/kernels.hpp"
#include "ops/gemm/launch.hpp"

namespace kachel::detail {

/// Says what linear or grouped_linear does for these arguments, or for the first slice of them.
CallPlan plan_linear(const ConstMatrix& x, const PackedWeight& weight, const Matrix& out, const LinearOptions& options);

/// The problem for contiguous, aligned x and out and a full workspace, if the weight's scales can be applied early. Of
/// the options it uses those that are no arrays.
Problem contiguous_problem(std::int64_t m, const WeightPlan& weight, Type x, Type out,
                           const LinearOptions& options = {});

/// The different kernels that serve such a problem at every M.
std::vector<KernelSource> kernels_for_every_m(const Problem& problem, const Hardware& hardware,
                                              const Constraints& constraints);

}  // namespace kachel::detail
