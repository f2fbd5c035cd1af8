// The problem that the flags describe, and whether Kachel can run it.
#pragma once

#include <algorithm>
#include <cstdint>

#include "cli/options.hpp"
#include "cli/report.hpp"
#include "kachel/kachel.hpp"
#include "ops/weight/format.hpp"
#include "ops/weight/weight.hpp"

namespace kachel::detail::cli {

/// Throws BadCall, in terms of the flags, for what the library would refuse only after the data has been made.
void check_problem(const ProblemOptions& problem);

inline bool has_scales(const ProblemOptions& problem) { return problem.preshuffle && is_narrow(problem.b); }
inline bool a_has_scales(const ProblemOptions& problem) { return problem.preshuffle && is_narrow(problem.a); }
inline bool is_gated(const ProblemOptions& problem) { return problem.activation == Activation::swiglu; }
inline std::int64_t columns_of_c(const ProblemOptions& problem) {
  return is_gated(problem) ? problem.n / 2 : problem.n;
}
inline bool is_empty(const ProblemOptions& problem) { return problem.m == 0 || problem.n == 0 || problem.batch == 0; }
inline Type bias_type_of(const ProblemOptions& problem) { return is_half(problem.a) ? problem.a : Type::fp32; }

/// B's type must be one that can be packed.
inline const FormatTraits& format_of_b(const ProblemOptions& problem) {
  if (problem.b == Type::fp4) return format_traits(problem.fp4_format);
  return *std::ranges::find(all_formats(), problem.b, &FormatTraits::codes);
}

inline GroupOption group_of(const ProblemOptions& problem) {
  return has_scales(problem) ? problem.group.value_or(GroupOption{format_of_b(problem).group_size}) : GroupOption{};
}

/// Unless it is given, as pack makes it.
inline Type scale_type_of(const ProblemOptions& problem) {
  if (problem.scale_type) return *problem.scale_type;
  if (!has_scales(problem)) return Type::fp32;
  const std::int64_t size = group_of(problem).size;
  const bool by_rows = (size == -1 || size >= problem.k) && !problem.zeros;
  return format_of_b(problem).scale.value_or(by_rows ? Type::fp32 : Type::bf16);
}

/// Inputs' scales suit any A. This treats them as those of a real weight that do not: when it is asked for, or when a
/// type with more bits than A's is.
void rule_out_early_scaling_if_asked(detail::Weight& weight, const ProblemOptions& problem);

/// All but the scratch, the stream and the target. `bias` is used only if the problem has one.
MatmulOptions matmul_options(const ProblemOptions& problem, const void* bias, Device device);

/// Likewise. `a_scales` is used only if A has scales.
LinearOptions linear_options(const ProblemOptions& problem, const void* bias, void* a_scales, Device device);

/// All but the global scale, the allocator and the target. The arrays are used only if the problem has them.
PackOptions pack_options(const ProblemOptions& problem, void* scales, void* zeros, Device device);

/// Such as "M=1 N=2 K=3, bf16 x bf16 -> bf16, layout rcr".
std::string problem_text(const ProblemOptions& problem);

void report_problem(Report& report, const ProblemOptions& problem);

}  // namespace kachel::detail::cli
