// The problem that the flags describe, and whether Kachel can run it.
#pragma once

#include <cstdint>

#include "cli/options.hpp"
#include "cli/report.hpp"
#include "kachel/kachel.hpp"

namespace kachel::cli {

/// Throws BadCall, in terms of the flags, for what the library would refuse only after the data has been made.
void check_problem(const ProblemOptions& problem);

inline bool has_scales(const ProblemOptions& problem) { return problem.b == Type::int4; }
inline Format weight_format(const ProblemOptions& problem) {
  if (has_scales(problem)) return Format::int4;
  return problem.b == Type::fp16 ? Format::fp16 : Format::bf16;
}
inline bool is_empty(const ProblemOptions& problem) { return problem.m == 0 || problem.n == 0 || problem.batch == 0; }
inline std::int64_t group_size_of(const ProblemOptions& problem) { return problem.group_size.value_or(128); }
inline Type bias_type_of(const ProblemOptions& problem) { return is_half(problem.a) ? problem.a : Type::fp32; }

/// All but the scratch, the stream and the target. `bias` is used only if the problem has one.
MatmulOptions matmul_options(const ProblemOptions& problem, const void* bias, Device device);

void report_problem(Report& report, const ProblemOptions& problem);

}  // namespace kachel::cli
