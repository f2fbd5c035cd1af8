// linear() and warm_up(): check the arguments, plan a Config, get its kernel, launch.
#include "ops/gemm/linear.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "base/parallel.hpp"
#include "kachel/gemm/config_error.hpp"
#include "ops/gemm/copies.hpp"
#include "ops/gemm/function.hpp"
#include "ops/gemm/slices.hpp"

namespace kachel {
namespace detail {
namespace {

void check_types(const WeightPlan& weight, Type x, Type out) {
  const Type codes = weight.packing.codes;
  // Only quantize makes a useful x of 8 bits, so the advice leaves those out.
  if (!is_fp8(x) && x != Type::int8) check_type("x", x, {Type::bf16, Type::fp16});
  if (is_half(codes) && x != codes) {
    throw BadCall(
        fmt::format("x has type {0}, but the weight has format {1}. Convert x to {1}, or pack the weight as {0}",
                    name_of(x), name_of(weight.info.format)));
  }
  if (!can_multiply_packed(x, codes)) {
    throw BadCall(fmt::format("x has type {}, but the weight has format {}. Give x in bf16, fp16 or {}", name_of(x),
                              name_of(weight.info.format), codes == Type::int8 ? "int8" : "fp8"));
  }
  check_type("out", out, {Type::bf16, Type::fp16, Type::fp32});
}

/// The group size of 8-bit activations, or -1 where each row has one scale.
std::int64_t checked_x_group(const WeightPlan& weight, Type x, std::int64_t size) {
  const bool whole_rows = size == -1 || (size > 0 && size >= weight.info.k);
  if (!whole_rows && (size <= 0 || size % 32 != 0)) {
    throw BadCall(fmt::format("x's group size is {}. Use a multiple of 32, or -1 for one scale a row", size));
  }
  if (!whole_rows && weight.is_permuted()) {
    throw BadCall(fmt::format("x's group size is {}, but this weight's group_index mixes the columns. Use -1", size));
  }
  if (x == Type::int8 && weight.packing.scale_group == 16) {
    throw BadCall("x has type int8, but this weight's scales change after 16 values. Give x in bf16 or fp16");
  }
  if (x == Type::int8 && whole_rows && !weight.packing.has_groups() && weight.info.k > kLongestInt8Sum) {
    throw BadCall(
        fmt::format("x has K = {}, but int8 products are summed in int32, which can wrap above K = {}. Give x "
                    "a group size",
                    weight.info.k, kLongestInt8Sum));
  }
  return whole_rows ? -1 : size;
}

void add_x_scales(Call& call, const LinearOptions& options) {
  const Matrices& x = call.a;
  if (!options.x_scales) return;
  if (is_half(x.type))
    throw BadCall(fmt::format("x has type {}, which takes no x_scales. Leave them out", name_of(x.type)));
  ConstMatrix scales = *options.x_scales;
  call.a_group_size = checked_x_group(*call.weight, x.type, options.x_group_size);
  check_type("x_scales", scales.type, {Type::fp32});
  check_array("x_scales", scales, x.device);
  const std::int64_t groups = call.a_group_size == -1 ? 1 : ceil_div(x.cols, call.a_group_size);
  if (groups == 1 && scales.rows == 1 && scales.cols == 1) scales = {scales.data, scales.type, x.device, x.rows, 1, 0};
  // Without columns, groups of any size are none.
  const bool none = x.cols == 0 && scales.cols == 0;
  check_shape("x_scales", scales, x.rows, none ? 0 : groups, "one for each row and group");
  call.a_scales = scales;
}

void check_offsets(const WeightInfo& weight, const std::optional<ConstVector>& offsets, Device device) {
  if (!offsets && weight.experts) {
    throw BadCall(fmt::format("the weight has {} experts. Use grouped_linear, with their offsets", *weight.experts));
  }
  if (!offsets) return;
  if (!weight.experts) throw BadCall("the weight has no experts. Use linear, or pack an [E, N, K] weight");
  check_type("offsets", offsets->type, {Type::int32});
  if (offsets->size != *weight.experts) {
    throw BadCall(fmt::format("offsets has {} elements, but it must have one for each expert, {}", offsets->size,
                              *weight.experts));
  }
  check_array("offsets", as_row(*offsets), device);
}

std::int64_t out_cols(const WeightInfo& weight, Activation activation) {
  return activation == Activation::swiglu ? weight.n / 2 : weight.n;
}

/// Without the offsets.
Call checked_call(const ConstMatrix& x, Weight& weight, const ConstMatrix& out, const LinearOptions& options) {
  const Device device = weight.target->device();
  const WeightInfo& info = weight.info;
  if ((is_fp8(x.type) || x.type == Type::int8) && !options.x_scales) {
    throw BadCall(
        fmt::format("x has type {}, so it holds codes. Give their scales too, as quantize does", name_of(x.type)));
  }
  check_types(weight, x.type, out.type);
  check_activation(options.activation, info.gated);
  check_array("x", x, device);
  check_shape("x", x, x.rows, info.k, "as its last dimension is the weight's K");
  check_array("out", out, device);
  check_shape("out", out, x.rows, out_cols(info, options.activation),
              options.activation == Activation::swiglu ? "the rows of x by half of the weight's N"
                                                       : "the rows of x by the weight's N");
  const bool bias_of_each = options.bias && options.bias->size == weight.shape.experts * info.n;
  check_bias(options.bias, bias_of_each ? options.bias->size : info.n, out);
  Call call{.a = x,
            .weight = &weight,
            .c = out,
            .k = info.k,
            .bias = options.bias,
            .of_c = checked_function("epilogue", options.epilogue, out, 1),
            .activation = options.activation,
            .fast_math = options.fast_math,
            .stream = options.stream};
  add_x_scales(call, options);
  // Only their presence changes the plan.
  if (info.experts) call.offsets = ConstVector{.type = Type::int32};
  return call;
}

void remember_capture(const Config& config, Weight& weight, Stream stream) {
  if (!weight.target->is_capturing(stream)) return;
  weight.captured = true;
  if (!dequantizes(config)) return;
  std::atomic<Scaling>& in_a_graph = weight.ways_for(config.a).in_a_graph;
  const Scaling way = config.unstable.scaling;
  Scaling known = in_a_graph;
  while (way < known) {
    if (in_a_graph.compare_exchange_weak(known, way)) break;
  }
}

std::size_t scratch_limit(const LinearOptions& options) {
  return options.workspace == nullptr ? kMostScratch : std::min(options.workspace_bytes, kMostScratch);
}

void run_whole(const Call& call, const std::string& config, const Workspace& workspace) {
  remember_capture(run(*call.weight->target, call, config, workspace), *call.weight, call.stream);
}

void run_in_slices(const Call& call, const LinearOptions& options, const Workspace& workspace) {
  const auto [rows, bytes] = slicing_for(*call.weight->target, call, options.config, scratch_limit(options));
  void* const scratch = workspace(bytes);
  if (scratch != nullptr) check_workspace(call, scratch, bytes);
  for (std::int64_t first = 0; first < call.c.rows; first += rows) {
    run_whole(slice_of(call, first, rows), options.config, workspace_at(scratch, bytes));
  }
}

}  // namespace

void run_linear(const ConstMatrix& x, const PackedWeight& weight, const std::optional<ConstVector>& offsets,
                const Matrix& out, const LinearOptions& options, const Workspace& workspace) {
  Weight& packed = weight.internals();
  check_offsets(packed.info, offsets, packed.target->device());
  Call call = checked_call(x, packed, out, options);
  call.offsets = offsets;
  check_output(call);
  if (is_empty(call)) {
    [[maybe_unused]] const Constraints well_formed(options.config);
  } else if (can_slice(call, options.config)) {
    run_in_slices(call, options, workspace);
  } else {
    run_whole(call, options.config, workspace);
  }
}

CallPlan plan_linear(const ConstMatrix& x, const PackedWeight& weight, const Matrix& out,
                     const LinearOptions& options) {
  Call call = checked_call(x, weight.internals(), out, options);
  Target& target = *call.weight->target;
  if (can_slice(call, options.config)) {
    call = slice_of(call, 0, slicing_for(target, call, options.config, scratch_limit(options)).rows);
  }
  const std::size_t workspace = options.workspace == nullptr ? 0 : options.workspace_bytes;
  return plan_call(call, target.hardware(), options.config, workspace);
}

Problem contiguous_problem(std::int64_t m, const WeightPlan& weight, Type x, Type out, const LinearOptions& options) {
  Problem problem{.m = m, .a = x, .c = out};
  weight.describe_in(problem);
  const std::int64_t cols = out_cols(weight.info, options.activation);
  problem.vector_bytes = static_cast<int>(std::gcd<std::int64_t>(problem.k * bytes_of(x), 16));
  problem.inputs_fit_tma = problem.vector_bytes == 16;
  problem.c_fits_tma = is_half(out) && cols * bytes_of(out) % 16 == 0;
  problem.traits.c_in_fours = problem.n % (weight.info.gated ? 8 : 4) == 0;
  problem.traits.fast_math = options.fast_math && is_fp8(x);
  problem.traits.activation = options.activation;
  if (!is_half(x)) describe_a_scales(problem.traits, checked_x_group(weight, x, options.x_group_size));
  return problem;
}

std::vector<KernelSource> kernels_for_every_m(const Problem& problem, const Hardware& hardware,
                                              const Constraints& constraints) {
  std::vector<KernelSource> sources;
  const auto add = [&](std::int64_t m) {
    Problem sized = problem;
    sized.m = std::min(m, kLargestDimension);
    if (aligning_pays(static_cast<double>(sized.m * sized.k), sized.n) && !sized.traits.experts) {
      sized.vector_bytes = 16;
      sized.inputs_fit_tma = true;
    }
    KernelSource source = gemm_source(config_for(sized, hardware, constraints));
    if (std::ranges::find(sources, source.text, &KernelSource::text) == sources.end())
      sources.push_back(std::move(source));
  };
  for (const std::int64_t m : all_planned_m()) {
    if (m < problem.experts) add(m);
    add(m * problem.experts);
  }
  return sources;
}

}  // namespace detail

void linear(const ConstMatrix& x, const PackedWeight& weight, const Matrix& out, const LinearOptions& options) {
  detail::run_linear(x, weight, {}, out, options, detail::workspace_at(options.workspace, options.workspace_bytes));
}

void grouped_linear(const ConstMatrix& x, const PackedWeight& weight, const ConstVector& offsets, const Matrix& out,
                    const LinearOptions& options) {
  detail::run_linear(x, weight, offsets, out, options,
                     detail::workspace_at(options.workspace, options.workspace_bytes));
}

std::size_t linear_workspace_bytes(const ConstMatrix& x, const PackedWeight& weight, const Matrix& out,
                                   const LinearOptions& options) {
  const detail::Call call = detail::checked_call(x, weight.internals(), out, options);
  if (is_empty(call)) return 0;
  detail::Target& target = *call.weight->target;
  if (!can_slice(call, options.config)) return detail::workspace_bytes(target, call, options.config);
  return slicing_for(target, call, options.config, detail::kMostScratch).workspace_bytes;
}

int warm_up(const PackedWeight& weight, Type x_type, Type out_type, const LinearOptions& options) {
  detail::Weight& packed = weight.internals();
  detail::check_types(packed, x_type, out_type);
  detail::check_activation(options.activation, packed.info.gated);
  if (options.epilogue.function.arguments() > 0) {
    throw BadCall("epilogue is set, but its kernels depend on its inputs' strides. Leave it out, or warm up by calls");
  }
  const detail::Constraints constraints(options.config);
  if (packed.info.n == 0) return 0;
  detail::Problem problem = detail::contiguous_problem(1, packed, x_type, out_type, options);
  packed.describe_in(problem);
  const auto sources = detail::kernels_for_every_m(problem, packed.target->hardware(), constraints);
  detail::in_parallel(sources.size(), [&](std::size_t i) { packed.target->kernel(sources[i]); });
  return static_cast<int>(sources.size());
}

}  // namespace kachel
