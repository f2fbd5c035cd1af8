// What the bindings, the command line, the benchmarks and the tests may ask about a call of linear.
#pragma once

#include <span>

#include "ops/gemm/launch.hpp"
#include "ops/gemm/plan.hpp"

namespace kachel::detail {

/// What linear does for these arguments, or for the first slice of them.
CallPlan plan_linear(const ConstMatrix& x, const PackedWeight& weight, const Matrix& out, const LinearOptions& options);

/// linear or, with offsets, grouped_linear, with this workspace in place of the options'.
void run_linear(const ConstMatrix& x, const PackedWeight& weight, const std::optional<ConstVector>& offsets,
                const Matrix& out, const LinearOptions& options, const Workspace& workspace);

/// The problem for contiguous, aligned x and out and a full workspace, if the weight's scales can be applied early. Of
/// the options it uses those that are no arrays.
Problem contiguous_problem(std::int64_t m, const WeightPlan& weight, Type x, Type out,
                           const LinearOptions& options = {});

/// The different kernels that serve such a problem at every M.
std::vector<KernelSource> kernels_for_every_m(const Problem& problem, const Hardware& hardware,
                                              const Constraints& constraints);

}  // namespace kachel::detail
