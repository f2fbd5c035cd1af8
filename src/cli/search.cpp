#include "cli/search.hpp"

#include "cli/verify.hpp"
#include "ops/gemm/kernels.hpp"

namespace kachel::detail::cli {

SearchResult search(Operands& operands, const SearchOptions& options) {
  Target& target = operands.target();
  const op::TuningProblem problem = op::tuning_problem<GemmKernels>(as_planned(operands.plan().problem),
                                                                    target.hardware(), operands.problem().constraints);
  const Verifier verifier(operands.problem());
  const auto find_fault = [&](const std::string& config) -> std::optional<std::string> {
    operands.start_over(config);
    operands.multiply(operands.weight());
    const Verdict verdict = verifier.verify(target, operands.c());
    return verdict.passed() ? std::nullopt : std::optional(failure_text(verdict, operands.problem()));
  };
  SearchOptions on_operands = options;
  on_operands.time = [&](const std::string& config, Replays replays) {
    if (operands.problem().constraints != config) operands.start_over(config);
    return options.time(config, replays);
  };
  return op::search(target, problem, find_fault, on_operands);
}

}  // namespace kachel::detail::cli
