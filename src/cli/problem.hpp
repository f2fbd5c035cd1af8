// Turns the flags of `kachel gemm` into a call of the table's linear or matmul.
#pragma once

#include "cli/description.hpp"
#include "cli/options.hpp"

namespace kachel::detail::cli {

/// Throws BadCall in terms of the flags, where the library would speak of arguments that the user has not typed.
Description describe_gemm(const ProblemOptions& problem);

inline bool is_gated(const ProblemOptions& problem) { return detail::is_gate(problem.activation); }
inline std::int64_t columns_of_c(const ProblemOptions& problem) {
  return is_gated(problem) ? problem.n / 2 : problem.n;
}
inline bool is_empty(const ProblemOptions& problem) { return problem.m == 0 || problem.n == 0 || problem.batch == 0; }

/// Gives a text such as "M=1 N=2 K=3, bf16 x bf16 -> bf16, layout rcr".
std::string problem_text(const ProblemOptions& problem);

void report_problem(Report& report, const ProblemOptions& problem);

/// Sums up a GEMM's launches, which are its aligning copies, its kernel, and stream-K's second launch of that.
void report_plan(Report& report, const op::Rehearsal& rehearsal);

}  // namespace kachel::detail::cli
