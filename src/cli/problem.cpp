#include "cli/problem.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "cli/storage.hpp"
#include "kachel/gemm/config_error.hpp"

namespace kachel::detail::cli {
namespace {

/// The first flag that only matmul has, or nothing.
std::string flag_for_matmul(const ProblemOptions& problem) {
  for (const StrideOption* stride : {&problem.stride_a, &problem.stride_b, &problem.stride_c}) {
    if (stride->elements != 0) return stride->flag;
  }
  if (problem.batch != 1) return "--batch";
  if (problem.alpha != 1) return "--alpha";
  return problem.beta != 0 ? "--beta" : "";
}

/// The first flag that only a packed weight has, or nothing.
std::string flag_for_linear(const ProblemOptions& problem) {
  if (bits_of(problem.b) == 4) return fmt::format("--b {}", format_of_b(problem).name);
  if (problem.group) return "--group-size";
  if (problem.a_group_size) return "--a-group-size";
  if (problem.scale_type) return "--scale-type";
  if (problem.late_scales) return "--late-scales";
  if (problem.zeros) return "--zeros";
  if (problem.sparse) return "--sparse";
  return is_gated(problem) ? "--activation swiglu" : "";
}

const char* name_of_b(const ProblemOptions& problem) {
  return problem.b == Type::fp4 ? format_of_b(problem).name : name_of(problem.b);
}

/// The first flag that changes the sums before they are stored, or nothing.
std::string flag_for_epilogue(const ProblemOptions& problem) {
  if (problem.alpha != 1) return "--alpha";
  if (problem.beta != 0) return "--beta";
  if (problem.bias) return "--bias";
  return problem.activation != Activation::none ? "--activation" : "";
}

void check_input_types(const ProblemOptions& problem) {
  const auto can_multiply = problem.preshuffle ? can_multiply_packed : can_multiply_unpacked;
  if (can_multiply(problem.a, problem.b)) return;
  std::string fitting;
  for (const Type a : {Type::bf16, Type::fp16, Type::fp32, Type::int8, Type::fp8, Type::bf8}) {
    if (can_multiply(a, problem.b)) fitting += fmt::format("{}{}", fitting.empty() ? "" : "|", name_of(a));
  }
  if (fitting.empty())
    throw BadCall("B is fp32, which cannot be packed. Use a narrower type, or leave out --preshuffle");
  throw BadCall(fmt::format("--a is {} and --b is {}, which cannot be multiplied{}. Use --a {}", name_of(problem.a),
                            name_of_b(problem), problem.preshuffle ? " with --preshuffle" : "", fitting));
}

/// What suits one format and not another is left to plan_weight, which needs no data either.
void check_scales(const ProblemOptions& problem) {
  if (problem.a_group_size && !a_has_scales(problem)) {
    throw BadCall(fmt::format("--a-group-size is {}, but a {} A has no scales. Leave it out, or use --a fp8",
                              *problem.a_group_size, name_of(problem.a)));
  }
  if (problem.scale_type && (!has_scales(problem) || format_of_b(problem).scale)) {
    throw BadCall(fmt::format("--scale-type is {}, but a {} weight has no scales of a type to choose. Leave it out",
                              name_of(*problem.scale_type), name_of_b(problem)));
  }
  if (!problem.group) return;
  if (!has_scales(problem)) {
    throw BadCall(fmt::format("--group-size is {}, but a {} weight has no scales. Leave it out, or use --b int4",
                              problem.group->size, name_of(problem.b)));
  }
  stored_scale_group("--group-size", problem.group->size, problem.k);
}

void check_packed_call(const ProblemOptions& problem) {
  if (problem.layout != "rcr") {
    throw BadCall(fmt::format("--layout is '{}', but packed weights have only one. Use --layout rcr", problem.layout));
  }
  if (const std::string flag = flag_for_matmul(problem); !flag.empty()) {
    throw BadCall(fmt::format("{} does not go with --preshuffle. Leave out one of them", flag));
  }
  if (problem.c == Type::int32) throw BadCall("--c is int32, which does not go with --preshuffle. Use --c fp32");
  if (is_gated(problem) && problem.n % 2 != 0) {
    throw BadCall(fmt::format("-n is {}, but swiglu takes half of it for the gate. Give an even number", problem.n));
  }
  check_scales(problem);
}

void check_unpacked_call(const ProblemOptions& problem) {
  if (const std::string flag = flag_for_linear(problem); !flag.empty()) {
    throw BadCall(fmt::format("{} is only for a packed weight. Add --preshuffle", flag));
  }
}

void check_integer_result(const ProblemOptions& problem) {
  if (problem.a != Type::int8 || problem.b != Type::int8) {
    throw BadCall(fmt::format("--c is int32, but the inputs are {} and {}. Use --a int8 --b int8, or --c fp32",
                              name_of(problem.a), name_of(problem.b)));
  }
  if (const std::string flag = flag_for_epilogue(problem); !flag.empty()) {
    throw BadCall(fmt::format("C is int32, which holds exact sums and takes no {}. Use --c fp32", flag));
  }
}

void check_stride(const StrideOption& stride, const char* name, const Storage& storage) {
  if (stride.elements == 0 || stride.elements >= storage.line_length()) return;
  throw BadCall(fmt::format("{} is {}, but a {} of {} has {} elements. Give at least that, or 0 for a packed matrix",
                            stride.flag, stride.elements, storage.column_major ? "column" : "row", name,
                            storage.line_length()));
}

std::string group_text(GroupOption group) {
  if (group.rows != 1) return fmt::format("blocks of {}x{}", group.rows, group.size);
  return group.size == -1 ? "one scale a row" : fmt::format("groups of {}", group.size);
}

std::string a_text(const ProblemOptions& problem) {
  if (!a_has_scales(problem)) return name_of(problem.a);
  return fmt::format("{} ({})", name_of(problem.a), group_text({problem.a_group_size.value_or(-1)}));
}

std::string b_text(const ProblemOptions& problem) {
  std::string text = fmt::format("{}{}", problem.sparse ? "sparse " : "", name_of_b(problem));
  if (!has_scales(problem)) return text;
  const std::string scales = problem.scale_type ? fmt::format(", in {}", name_of(*problem.scale_type)) : "";
  return fmt::format("{} ({}{}{})", text, group_text(group_of(problem)), scales,
                     problem.zeros ? ", with zero points" : "");
}

std::string details_text(const ProblemOptions& problem) {
  std::string text = problem.preshuffle ? ", preshuffled" : ", layout " + problem.layout;
  if (problem.stride_a.elements != 0 || problem.stride_b.elements != 0 || problem.stride_c.elements != 0) {
    text += fmt::format(", strides {} {} {}", storage_of_a(problem).line_stride(), storage_of_b(problem).line_stride(),
                        storage_of_c(problem).line_stride());
  }
  if (problem.batch != 1) text += fmt::format(", batch {}", problem.batch);
  if (problem.alpha != 1) text += fmt::format(", alpha {}", problem.alpha);
  if (problem.beta != 0) text += fmt::format(", beta {}", problem.beta);
  if (problem.activation != Activation::none) text += fmt::format(", {}", name_of(problem.activation));
  if (problem.fast_math) text += ", fast math";
  return text;
}

}  // namespace

void check_problem(const ProblemOptions& problem) {
  if (!problem.preshuffle) check_unpacked_call(problem);
  check_input_types(problem);
  if (problem.preshuffle) check_packed_call(problem);
  if (problem.c == Type::int32) check_integer_result(problem);
  check_stride(problem.stride_a, "A", storage_of_a(problem));
  check_stride(problem.stride_b, "B", storage_of_b(problem));
  check_stride(problem.stride_c, "C", storage_of_c(problem));
}

void rule_out_early_scaling_if_asked(detail::Weight& weight, const ProblemOptions& problem) {
  const bool finer = problem.scale_type && problem.scale_type != Type::bf16 && problem.scale_type != problem.a;
  if (!weight.packing.has_groups() || !(problem.late_scales || finer)) return;
  const bool fine = !problem.late_scales && problem.a == Type::bf16;
  Scaling& earliest = weight.ways_for(problem.a).earliest;
  earliest = std::max(earliest, fine ? Scaling::fine : Scaling::late);
}

MatmulOptions matmul_options(const ProblemOptions& problem, const void* bias, Device device) {
  MatmulOptions options{.activation = problem.activation,
                        .alpha = problem.alpha,
                        .beta = problem.beta,
                        .fast_math = problem.fast_math,
                        .batch = {problem.batch, storage_of_a(problem).matrix_stride(),
                                  storage_of_b(problem).matrix_stride(), storage_of_c(problem).matrix_stride()},
                        .config = problem.constraints};
  if (problem.bias) options.bias = ConstVector{bias, bias_type_of(problem), device, problem.n};
  return options;
}

LinearOptions linear_options(const ProblemOptions& problem, const void* bias, void* a_scales, Device device) {
  LinearOptions options{.bias = matmul_options(problem, bias, device).bias,
                        .activation = problem.activation,
                        .x_group_size = problem.a_group_size.value_or(-1),
                        .fast_math = problem.fast_math,
                        .config = problem.constraints};
  if (a_has_scales(problem)) options.x_scales = storage_of_a_scales(problem).first_matrix(a_scales, device);
  return options;
}

PackOptions pack_options(const ProblemOptions& problem, void* scales, void* zeros, Device device) {
  PackOptions options{.sparse = problem.sparse, .gated = is_gated(problem)};
  if (problem.zeros) options.zeros = storage_of_zeros(problem).first_matrix(zeros, device);
  if (!has_scales(problem)) return options;
  options.group_size = group_of(problem).size;
  options.group_rows = group_of(problem).rows;
  options.scales = storage_of_scales(problem).first_matrix(scales, device);
  return options;
}

std::string problem_text(const ProblemOptions& problem) {
  return fmt::format("M={} N={} K={}, {} x {}{} -> {}{}", problem.m, problem.n, problem.k, a_text(problem),
                     b_text(problem), problem.bias ? " + bias" : "", name_of(problem.c), details_text(problem));
}

void report_problem(Report& report, const ProblemOptions& problem) {
  report.say("problem", problem_text(problem));
  report.set("/problem/m", problem.m);
  report.set("/problem/n", problem.n);
  report.set("/problem/k", problem.k);
  report.set("/problem/a", name_of(problem.a));
  report.set("/problem/b", name_of_b(problem));
  report.set("/problem/c", name_of(problem.c));
  report.set("/problem/layout", problem.layout);
  report.set("/problem/stride_a", storage_of_a(problem).line_stride());
  report.set("/problem/stride_b", storage_of_b(problem).line_stride());
  report.set("/problem/stride_c", storage_of_c(problem).line_stride());
  report.set("/problem/batch", problem.batch);
  report.set("/problem/preshuffle", problem.preshuffle);
  report.set("/problem/group_size", has_scales(problem) ? Report::Value(group_of(problem).size) : nullptr);
  report.set("/problem/group_rows", has_scales(problem) ? Report::Value(group_of(problem).rows) : nullptr);
  report.set("/problem/a_group_size",
             a_has_scales(problem) ? Report::Value(problem.a_group_size.value_or(-1)) : nullptr);
  report.set("/problem/scale_type", has_scales(problem) ? Report::Value(name_of(scale_type_of(problem))) : nullptr);
  report.set("/problem/zeros", problem.zeros);
  report.set("/problem/sparse", problem.sparse);
  report.set("/problem/alpha", double{problem.alpha});
  report.set("/problem/beta", double{problem.beta});
  report.set("/problem/bias", problem.bias);
  report.set("/problem/activation", name_of(problem.activation));
  report.set("/problem/fast_math", problem.fast_math);
}

}  // namespace kachel::detail::cli
