// matmul(): check the arguments, copy what is unaligned if that pays, and launch.
#include "ops/gemm/matmul.hpp"

#include <fmt/format.h>

#include <array>
#include <cmath>

#include "kachel/gemm/config_error.hpp"
#include "ops/gemm/function.hpp"

namespace kachel {
namespace detail {
namespace {

void check_types(Type a, Type b, Type out, const MatmulOptions& options) {
  if (!is_fnuz(a)) check_type("a", a, {Type::bf16, Type::fp16, Type::fp32, Type::int8, Type::fp8, Type::bf8});
  if (!can_multiply_unpacked(a, b)) {
    if (is_half(a)) check_type("b", b, {a, Type::fp8, Type::bf8, Type::int8});
    if (is_fp8(a)) check_type("b", b, {Type::fp8, Type::bf8, Type::bf16, Type::fp16});
    if (is_fnuz(a)) check_type("b", b, {Type::fp8_fnuz, Type::bf8_fnuz});
    if (a == Type::int8) check_type("b", b, {a, Type::bf16, Type::fp16});
    check_type("b", b, {a});
  }
  if (a != Type::int8 || b != a) check_type("out", out, {Type::bf16, Type::fp16, Type::fp32});
  check_type("out", out, {Type::int32, Type::bf16, Type::fp16, Type::fp32});
  check_activation(options.activation);
  if (out == Type::int32 && (options.alpha != 1 || options.beta != 0 || options.bias ||
                             options.activation != Activation::none || options.epilogue.function.arguments() > 0)) {
    throw BadCall(
        "out has type int32, which holds the exact product alone. For alpha, beta, a bias, an activation or an "
        "epilogue, "
        "use fp32");
  }
}

void check_batch(const Batch& batch) {
  if (batch.count < 0 || batch.count > kLargestDimension) {
    throw BadCall(fmt::format("batch.count is {}, but it must be from 0 to 2^31 - 1", batch.count));
  }
  for (const std::int64_t stride : {batch.a_stride, batch.b_stride, batch.out_stride}) {
    check_batch_stride(stride, batch.count);
  }
}

Call checked_call(const ConstMatrix& a, const ConstMatrix& b, const ConstMatrix& out, const MatmulOptions& options) {
  const Batch& batch = options.batch;
  check_types(a.type, b.type, out.type, options);
  check_batch(batch);
  check_array("a", a, a.device);
  check_array("b", b, a.device, "a");
  check_array("out", out, a.device, "a");
  check_shape("b", b, a.cols, b.cols, "as it has a row for each column of a");
  check_shape("out", out, a.rows, b.cols, "the rows of a by the columns of b");
  if (a.type == Type::int8 && b.type == a.type && out.type != Type::int32 && a.cols > kLongestInt8Sum) {
    throw BadCall(
        fmt::format("a has K = {}, but int8 products are summed in int32, which can wrap above K = {}. Split K "
                    "and add the parts with beta = 1",
                    a.cols, kLongestInt8Sum));
  }
  if (batch.count > 1 && batch.out_stride == 0 && out.rows > 0 && out.cols > 0) {
    throw BadCall(fmt::format("batch.out_stride is 0 for {} products. Give each its own memory", batch.count));
  }
  Call call{.a = {a, batch.count, batch.a_stride},
            .b = transposed({b, batch.count, batch.b_stride}),
            .c = {out, batch.count, batch.out_stride},
            .k = a.cols,
            .batches = batch.count,
            .bias = options.bias,
            .of_a = checked_function("prologue_a", options.prologue_a, a, batch.count),
            .of_b = checked_function("prologue_b", options.prologue_b, b, batch.count),
            .of_c = checked_function("epilogue", options.epilogue, out, batch.count),
            .activation = options.activation,
            .alpha = options.alpha,
            .beta = options.beta,
            .fast_math = options.fast_math,
            .stream = options.stream};
  for (Matrices& input : call.of_b.inputs) input = transposed(input);
  check_bias(options.bias, b.cols, call.c);
  check_output(call);
  return call;
}

Call checked_group(const Group& group, std::size_t index, Device device, MatmulOptions& options) {
  try {
    check_array("a", group.a, device, "the first group");
    options.bias = group.bias;
    return checked_call(group.a, group.b, group.out, options);
  } catch (const BadCall& error) {
    throw BadCall(fmt::format("group {}: {}", index, error.what()));
  }
}

/// Groups run in any order, so none may write what another touches.
void check_groups_apart(std::span<const Group> groups) {
  struct Array {
    std::size_t group;
    const char* name;
    ConstMatrix matrix;
    Region region = region_of(matrix);
  };
  std::vector<Array> arrays;
  for (std::size_t i = 0; i < groups.size(); ++i) {
    arrays.insert(arrays.end(), {{i, "a", groups[i].a}, {i, "b", groups[i].b}, {i, "out", groups[i].out}});
    if (const auto& bias = groups[i].bias) arrays.push_back({i, "bias", as_row(*bias)});
  }
  const auto begin = [](const Region& region) { return reinterpret_cast<std::uintptr_t>(region.begin); };
  for (std::size_t i = 0; i < groups.size(); ++i) {
    const Region out = region_of(groups[i].out);
    for (const Array& other : arrays) {
      const bool near =
          begin(out) < begin(other.region) + other.region.bytes && begin(other.region) < begin(out) + out.bytes;
      if (other.group == i || !near) continue;
      check_apart(fmt::format("out of group {}", i), ConstMatrix(groups[i].out),
                  fmt::format("{} of group {}", other.name, other.group), other.matrix);
    }
  }
}

}  // namespace

CallPlan plan_matmul(const ConstMatrix& a, const ConstMatrix& b, const Matrix& out, const MatmulOptions& options,
                     const Hardware& hardware) {
  const std::size_t workspace = options.workspace == nullptr ? 0 : options.workspace_bytes;
  return plan_call(checked_call(a, b, out, options), hardware, options.config, workspace);
}

void run_matmul(const ConstMatrix& a, const ConstMatrix& b, const Matrix& out, const MatmulOptions& options,
                const Workspace& workspace) {
  const Call call = checked_call(a, b, out, options);
  Target& target = target_named(options.target, a.device);
  if (is_empty(call)) {
    [[maybe_unused]] const Constraints well_formed(options.config);
    return;
  }
  run(target, call, options.config, workspace);
}

}  // namespace detail

void matmul(const ConstMatrix& a, const ConstMatrix& b, const Matrix& out, const MatmulOptions& options) {
  detail::run_matmul(a, b, out, options, detail::workspace_at(options.workspace, options.workspace_bytes));
}

void grouped_matmul(std::span<const Group> groups, const MatmulOptions& options) {
  if (options.bias) throw BadCall("options.bias is set, but groups differ in N. Give each group its own bias");
  if (options.batch.count != 1) {
    throw BadCall(fmt::format("options.batch.count is {}. Leave it at 1, and add more groups", options.batch.count));
  }
  for (const Elementwise* function : {&options.prologue_a, &options.prologue_b, &options.epilogue}) {
    if (function->function.arguments() > 0)
      throw BadCall("options has a prologue or an epilogue. Use matmul for each group");
  }
  [[maybe_unused]] const detail::Constraints well_formed(options.config);
  if (groups.empty()) return;
  const Device device = groups.front().a.device;
  MatmulOptions for_one = options;
  std::vector<detail::Call> calls;
  calls.reserve(groups.size());
  for (std::size_t i = 0; i < groups.size(); ++i) calls.push_back(detail::checked_group(groups[i], i, device, for_one));
  detail::check_groups_apart(groups);
  std::erase_if(calls, detail::is_empty);
  detail::run_grouped(detail::target_named(options.target, device), calls, options.config);
}

std::size_t matmul_workspace_bytes(const ConstMatrix& a, const ConstMatrix& b, const Matrix& out,
                                   const MatmulOptions& options) {
  const detail::Call call = detail::checked_call(a, b, out, options);
  return is_empty(call) ? 0
                        : detail::workspace_bytes(detail::target_named(options.target, a.device), call, options.config);
}

}  // namespace kachel
