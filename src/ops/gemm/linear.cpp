// The public functions for packed weights, and what may be asked about their plans.
#include "ops/gemm/linear.hpp"

#include <numeric>

#include "ops/gemm/copies.hpp"
#include "ops/gemm/function.hpp"
#include "ops/gemm/linear_entry.hpp"
#include "ops/gemm/slices.hpp"

namespace kachel {
namespace detail {
namespace {

/// The options give a bias for each expert as one vector, expert after expert.
op::Array bias_of(const LinearOptions& options, const WeightInfo& weight) {
  const std::optional<ConstVector>& bias = options.bias;
  if (!bias || !weight.experts || bias->size != *weight.experts * weight.n) return bias;
  return ConstTensor(bias->data, bias->type, bias->device, {*weight.experts, weight.n},
                     {weight.n * bias->stride, bias->stride});
}

/// The options give x's scales as a matrix, whose rows are those of x in row-major order.
op::Array scales_of(const LinearOptions& options, const ConstTensor& x) {
  const std::optional<ConstMatrix>& scales = options.x_scales;
  if (!scales || x.rank() == 0 || x.rank() == 2) return scales;
  Extents shape = x.shape.first(x.rank() - 1);
  if (scales->rows != count_elements(shape)) return scales;
  Extents strides = dense_strides(shape);
  for (std::int64_t& stride : strides) stride *= scales->row_stride;
  shape.push_back(scales->cols);
  strides.push_back(scales->col_stride);
  return ConstTensor(scales->data, scales->type, scales->device, shape, strides);
}

op::LinearCall call_of(const ConstTensor& x, const PackedWeight& weight, const op::Array& offsets, const Tensor& out,
                       const LinearOptions& options) {
  return {.x = x,
          .x_scales = scales_of(options, x),
          .x_group_size = options.x_group_size,
          .w = op::argument_of(weight),
          .offsets = offsets,
          .bias = bias_of(options, weight.info()),
          .activation = options.activation,
          .out = out,
          .fast_math = options.fast_math,
          .epilogue = options.epilogue.function,
          .epilogue_inputs = inputs_of("epilogue", options.epilogue)};
}

/// Calls body(call) for linear or grouped_linear, whichever takes the weight. No plan depends on the offsets' values.
template <class Body>
auto with_either_call(const ConstTensor& x, const PackedWeight& weight, const Tensor& out, const LinearOptions& options,
                      const Body& body) {
  if (const std::optional<std::int64_t> experts = weight.info().experts) {
    op::Linear<true> call{call_of(x, weight, ConstTensor(nullptr, Type::int32, x.device, {*experts}), out, options)};
    return body(call);
  }
  op::Linear<false> call{call_of(x, weight, {}, out, options)};
  return body(call);
}

}  // namespace

CallPlan plan_linear(const ConstMatrix& x, const PackedWeight& weight, const Matrix& out,
                     const LinearOptions& options) {
  Call product = with_either_call(x, weight, out, options, [&](auto& call) {
    op::check_arguments(call);
    const Matrix scales = call.x_scales ? *op::as_one_matrix(call.scales_of_rows()) : Matrix{};
    return call.product_of(weight.internals(), *op::as_one_matrix(call.x), out, scales);
  });
  const Hardware& hardware = weight.internals().target->hardware();
  const std::size_t workspace = options.workspace == nullptr ? 0 : options.workspace_bytes;
  if (can_slice(product, options.config)) {
    op::Rehearsal rehearsal;
    op::Launcher launcher(rehearsal, hardware, nullptr, options.config, workspace);
    product = slice_of(product, 0, slicing_for(launcher, product).rows);
  }
  return plan_call(product, hardware, options.config, workspace);
}

Problem contiguous_problem(std::int64_t m, const WeightPlan& weight, Type x, Type out, const LinearOptions& options) {
  Problem problem{.m = m, .a = x, .c = out};
  weight.describe_in(problem);
  const std::int64_t cols = op::out_cols(weight.info, options.activation);
  problem.vector_bytes = static_cast<int>(std::gcd<std::int64_t>(problem.k * bytes_of(x), 16));
  problem.inputs_fit_tma = problem.vector_bytes == 16;
  problem.c_fits_tma = is_half(out) && cols * bytes_of(out) % 16 == 0;
  problem.traits.c_in_fours = problem.n % (weight.info.gated ? 8 : 4) == 0;
  problem.traits.fast_math = options.fast_math && is_fp8(x);
  problem.traits.activation = options.activation;
  if (!is_half(x)) describe_a_scales(problem.traits, op::checked_x_group(weight, x, options.x_group_size));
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
    if (std::ranges::count(sources, source.text, &KernelSource::text) == 0) sources.push_back(std::move(source));
  };
  for (const std::int64_t m : all_planned_m()) {
    if (m < problem.experts) add(m);
    add(m * problem.experts);
  }
  return sources;
}

}  // namespace detail

void linear(const ConstTensor& x, const PackedWeight& weight, const Tensor& out, const LinearOptions& options) {
  detail::op::run(detail::op::Linear<false>{detail::call_of(x, weight, {}, out, options)}, options);
}

void grouped_linear(const ConstMatrix& x, const PackedWeight& weight, const ConstVector& offsets, const Matrix& out,
                    const LinearOptions& options) {
  detail::op::run(detail::op::Linear<true>{detail::call_of(x, weight, offsets, out, options)}, options);
}

std::size_t linear_workspace_bytes(const ConstTensor& x, const PackedWeight& weight, const Tensor& out,
                                   const LinearOptions& options) {
  return detail::with_either_call(x, weight, out, options, [&](auto& call) {
    return detail::op::rehearse(call, detail::op::run_options(options)).scratch_bytes;
  });
}

int warm_up(const PackedWeight& weight, Type x_type, Type out_type, const LinearOptions& options) {
  detail::op::check_linear_types(weight.info(), x_type, out_type);
  detail::check_activation(options.activation, weight.info().gated);
  if (options.epilogue.function.arguments() > 0) {
    throw BadCall("epilogue is set, but its kernels depend on its inputs' strides. Leave it out, or warm up by calls");
  }
  [[maybe_unused]] const detail::Constraints well_formed(options.config);
  detail::Target& target = *weight.internals().target;
  const detail::op::LinearCall call =
      detail::call_of({nullptr, x_type, {}, {}}, weight, {}, {nullptr, out_type, {}, {}}, options);
  return detail::op::compile_all(target, call.kernels_for_other_sizes(target.hardware(), options.config));
}

}  // namespace kachel
