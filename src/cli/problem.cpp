#include "cli/problem.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "cli/values.hpp"
#include "kachel/gemm/config_error.hpp"
#include "ops/gemm/linear_entry.hpp"
#include "ops/gemm/matmul_entry.hpp"

namespace kachel::detail::cli {
namespace {

/// This is how one of the three matrices lies in memory. A line is a row or a column, whichever is contiguous.
struct Storage {
  const char* name;
  std::int64_t rows;
  std::int64_t cols;
  bool column_major;
  const StrideOption& typed;

  std::int64_t line_length() const { return column_major ? rows : cols; }
  std::int64_t stride() const { return typed.elements == 0 ? line_length() : typed.elements; }

  /// The matrices of a batch follow one another.
  op::Array array(Type type, std::int64_t batch) const {
    const ConstMatrix first{
        nullptr, type, Device::cpu(), rows, cols, column_major ? 1 : stride(), column_major ? stride() : 1};
    return batch == 1 ? ConstTensor(first) : as_batch(first, batch, (column_major ? cols : rows) * stride());
  }
};

std::array<Storage, 3> storage_of(const ProblemOptions& problem) {
  return {{{"A", problem.m, problem.k, problem.layout[0] == 'c', problem.stride_a},
           {"B", problem.k, problem.n, problem.layout[1] == 'c', problem.stride_b},
           {"C", problem.m, columns_of_c(problem), problem.layout[2] == 'c', problem.stride_c}}};
}

bool has_scales(const ProblemOptions& problem) { return problem.preshuffle && is_narrow(problem.b); }
bool a_has_scales(const ProblemOptions& problem) { return problem.preshuffle && is_narrow(problem.a); }

/// B's type must be one that can be packed.
const FormatTraits& format_of_b(const ProblemOptions& problem) {
  if (problem.b == Type::fp4) return format_traits(problem.fp4_format);
  return *std::ranges::find(all_formats(), problem.b, &FormatTraits::codes);
}

GroupOption group_of(const ProblemOptions& problem) {
  return problem.group.value_or(GroupOption{format_of_b(problem).group_size});
}

WeightInfo weight_of(const ProblemOptions& problem) {
  return {.format = format_of_b(problem).format,
          .n = problem.n,
          .k = problem.k,
          .group_size = group_of(problem).size,
          .group_rows = group_of(problem).rows,
          .has_zeros = problem.zeros,
          .sparse = problem.sparse,
          .gated = is_gated(problem)};
}

/// Gives the first flag that only matmul has, or nothing.
std::string flag_for_matmul(const ProblemOptions& problem) {
  for (const StrideOption* stride : {&problem.stride_a, &problem.stride_b, &problem.stride_c}) {
    if (stride->elements != 0) return stride->flag;
  }
  if (problem.batch != 1) return "--batch";
  if (problem.alpha != 1) return "--alpha";
  return problem.beta != 0 ? "--beta" : "";
}

/// Gives the first flag that only a packed weight has, or nothing.
std::string flag_for_linear(const ProblemOptions& problem) {
  if (bits_of(problem.b) == 4) return fmt::format("--b {}", format_of_b(problem).name);
  if (problem.group) return "--group-size";
  if (problem.a_group_size) return "--a-group-size";
  if (problem.scales.type) return "--scale-type";
  if (problem.scales.late) return "--late-scales";
  if (problem.zeros) return "--zeros";
  if (problem.sparse) return "--sparse";
  return is_gated(problem) ? fmt::format("--activation {}", name_of(problem.activation)) : "";
}

const char* name_of_b(const ProblemOptions& problem) {
  return problem.b == Type::fp4 ? format_of_b(problem).name : name_of(problem.b);
}

/// Gives the first flag that changes the sums before they are stored, or nothing.
std::string flag_for_epilogue(const ProblemOptions& problem) {
  if (problem.alpha != 1) return "--alpha";
  if (problem.beta != 0) return "--beta";
  if (problem.bias) return "--bias";
  return problem.activation != Activation::none ? "--activation" : "";
}

void check_input_types(const ProblemOptions& problem) {
  const auto can_multiply = [&](Type a, Type b) {
    return problem.preshuffle ? can_multiply_packed(a, b) : can_multiply_unpacked(a, b);
  };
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
  check_scale_type(problem.scales, format_of_b(problem).format);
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
    throw BadCall(fmt::format("-n is {}, but {} takes half of it for the gate. Give an even number", problem.n,
                              name_of(problem.activation)));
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

void check_stride(const Storage& storage) {
  if (storage.stride() >= storage.line_length()) return;
  throw BadCall(fmt::format("{} is {}, but a {} of {} has {} elements. Give at least that, or 0 for a packed matrix",
                            storage.typed.flag, storage.stride(), storage.column_major ? "column" : "row", storage.name,
                            storage.line_length()));
}

void check_problem(const ProblemOptions& problem) {
  if (!problem.preshuffle) check_unpacked_call(problem);
  check_input_types(problem);
  if (problem.preshuffle) check_packed_call(problem);
  if (problem.c == Type::int32) check_integer_result(problem);
  for (const Storage& storage : storage_of(problem)) check_stride(storage);
}

op::Array bias_of(const ProblemOptions& problem) {
  return problem.bias ? op::Sampler::array(is_half(problem.a) ? problem.a : Type::fp32, {problem.n}) : op::Array();
}

/// Without a beta C is fresh, so that an element that stays unwritten shows.
op::Array c_of(const ProblemOptions& problem) {
  op::Array c = storage_of(problem)[2].array(problem.c, problem.batch);
  if (problem.beta == 0) c.state = op::Array::State::fresh;
  return c;
}

op::OwnedCall linear_call(const ProblemOptions& problem) {
  op::Linear<false> call{{.x = storage_of(problem)[0].array(problem.a, 1),
                          .w = {weight_of(problem)},
                          .bias = bias_of(problem),
                          .activation = problem.activation,
                          .out = c_of(problem),
                          .out_dtype = problem.c,
                          .fast_math = problem.fast_math}};
  if (a_has_scales(problem)) {
    const std::int64_t size = problem.a_group_size.value_or(-1);
    call.x_group_size = size;
    // The scales are column-major, which the kernels load fastest.
    call.x_scales = ConstMatrix{
        nullptr, Type::fp32, Device::cpu(), problem.m, size == -1 ? 1 : ceil_div(problem.k, size), 1, problem.m};
  }
  return op::OwnedCall(op::CallRef(call));
}

op::OwnedCall matmul_call(const ProblemOptions& problem) {
  const auto [a, b, c] = storage_of(problem);
  op::Matmul call{{problem.activation, problem.alpha, problem.beta, problem.c, problem.fast_math},
                  a.array(problem.a, problem.batch),
                  b.array(problem.b, problem.batch),
                  bias_of(problem),
                  c_of(problem),
                  /*keeps_batch=*/true};
  return op::OwnedCall(op::CallRef(call));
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
  const std::string scales = problem.scales.type ? fmt::format(", in {}", name_of(*problem.scales.type)) : "";
  return fmt::format("{} ({}{}{})", text, group_text(group_of(problem)), scales,
                     problem.zeros ? ", with zero points" : "");
}

std::string details_text(const ProblemOptions& problem) {
  std::string text = problem.preshuffle ? ", preshuffled" : ", layout " + problem.layout;
  if (problem.stride_a.elements != 0 || problem.stride_b.elements != 0 || problem.stride_c.elements != 0) {
    const auto [a, b, c] = storage_of(problem);
    text += fmt::format(", strides {} {} {}", a.stride(), b.stride(), c.stride());
  }
  if (problem.batch != 1) text += fmt::format(", batch {}", problem.batch);
  if (problem.alpha != 1) text += fmt::format(", alpha {}", problem.alpha);
  if (problem.beta != 0) text += fmt::format(", beta {}", problem.beta);
  if (problem.activation != Activation::none) text += fmt::format(", {}", name_of(problem.activation));
  if (problem.fast_math) text += ", fast math";
  return text;
}

}  // namespace

Description describe_gemm(const ProblemOptions& problem) {
  check_problem(problem);
  const double elements_of_c = static_cast<double>(problem.batch) * static_cast<double>(problem.m * problem.n);
  const bool has_int8 = problem.a == Type::int8 || problem.b == Type::int8;
  return {.call = problem.preshuffle ? linear_call(problem) : matmul_call(problem),
          .scales = problem.scales,
          .constraints = problem.constraints,
          .pinned_by = problem.ck_constraints,
          // Without scales, an fp16 C holds only the sums of small integers.
          .small_integers = has_int8 && problem.c == Type::fp16 && !problem.preshuffle,
          .reread_bytes = problem.beta == 0 ? 0 : elements_of_c * bytes_of(problem.c)};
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
  const auto [a, b, c] = storage_of(problem);
  report.set("/problem/stride_a", a.stride());
  report.set("/problem/stride_b", b.stride());
  report.set("/problem/stride_c", c.stride());
  report.set("/problem/batch", problem.batch);
  report.set("/problem/preshuffle", problem.preshuffle);
  report.set("/problem/group_size", has_scales(problem) ? Report::Value(group_of(problem).size) : nullptr);
  report.set("/problem/group_rows", has_scales(problem) ? Report::Value(group_of(problem).rows) : nullptr);
  report.set("/problem/a_group_size",
             a_has_scales(problem) ? Report::Value(problem.a_group_size.value_or(-1)) : nullptr);
  report.set("/problem/scale_type", nullptr);
  if (has_scales(problem)) {
    report.set("/problem/scale_type",
               name_of(plan_described_weight(weight_of(problem), problem.scales).info.scale_type));
  }
  report.set("/problem/zeros", problem.zeros);
  report.set("/problem/sparse", problem.sparse);
  report.set("/problem/alpha", double{problem.alpha});
  report.set("/problem/beta", double{problem.beta});
  report.set("/problem/bias", problem.bias);
  report.set("/problem/activation", name_of(problem.activation));
  report.set("/problem/fast_math", problem.fast_math);
}

void report_plan(Report& report, const op::Rehearsal& rehearsal) {
  const std::vector<op::Rehearsal::Step>& steps = rehearsal.steps;
  if (steps.empty()) {
    report.say("plan", "none, as C is empty");
    report.set("/plan", nullptr);
    return;
  }
  const auto product = std::ranges::find(steps, steps.back().plan, &op::Rehearsal::Step::plan);
  const std::int64_t copies = product - steps.begin();
  std::string text = report_step(report, "/plan", *product);
  if (copies > 0) text += ", after " + count_text(copies, "aligning copy", "aligning copies");
  if (&*product != &steps.back()) {
    text += ", then " + count_text(steps.back().shape.blocks, "block", "blocks") + " to add up K";
  }
  report.say("launch", text);
  report.set("/plan/aligning_copies", copies);
  report.set("/plan/workspace_bytes", static_cast<std::int64_t>(rehearsal.scratch_bytes));
}

}  // namespace kachel::detail::cli
