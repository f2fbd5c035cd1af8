// The public functions of matmul.
#include "ops/gemm/matmul.hpp"

#include "ops/gemm/function.hpp"
#include "ops/gemm/matmul_entry.hpp"

namespace kachel {
namespace detail {
namespace {

op::Matmul call_of(const ConstMatrix& a, const ConstMatrix& b, const Matrix& out, const MatmulOptions& options) {
  const Batch& batch = options.batch;
  const auto stacked = [&](const ConstMatrix& first, std::int64_t stride) {
    return batch.count == 1 ? ConstTensor(first) : as_batch(first, batch.count, stride);
  };
  return {op::MatmulSettings::of(options),
          stacked(a, batch.a_stride),
          stacked(b, batch.b_stride),
          options.bias,
          stacked(out, batch.out_stride),
          /*keeps_batch=*/true,
          options.prologue_a.function,
          options.prologue_b.function,
          options.epilogue.function,
          inputs_of("prologue_a", options.prologue_a, batch.count),
          inputs_of("prologue_b", options.prologue_b, batch.count),
          inputs_of("epilogue", options.epilogue, batch.count)};
}

op::Matmul call_of(const ConstTensor& a, const ConstTensor& b, const Tensor& out, const MatmulOptions& options) {
  if (options.batch.count != 1 || has_functions(options)) {
    throw BadCall(
        "options has a batch, a prologue or an epilogue, which describe matrices. Pass matrices, not tensors");
  }
  return {op::MatmulSettings::of(options), a, b, options.bias, out};
}

std::size_t scratch_of(op::Matmul call, const MatmulOptions& options) {
  return op::rehearse(call, op::run_options(options)).scratch_bytes;
}

}  // namespace

CallPlan plan_matmul(const ConstMatrix& a, const ConstMatrix& b, const Matrix& out, const MatmulOptions& options,
                     const Hardware& hardware) {
  op::Matmul call = call_of(a, b, out, options);
  op::check_arguments(call);
  op::check_addresses(call);
  op::Walks no_loops;
  const std::size_t workspace = options.workspace == nullptr ? 0 : options.workspace_bytes;
  return plan_call(call.merged_product(no_loops), hardware, options.config, workspace);
}

}  // namespace detail

void matmul(const ConstMatrix& a, const ConstMatrix& b, const Matrix& out, const MatmulOptions& options) {
  detail::op::run(detail::call_of(a, b, out, options), options);
}

void matmul(const ConstTensor& a, const ConstTensor& b, const Tensor& out, const MatmulOptions& options) {
  detail::op::run(detail::call_of(a, b, out, options), options);
}

std::size_t matmul_workspace_bytes(const ConstMatrix& a, const ConstMatrix& b, const Matrix& out,
                                   const MatmulOptions& options) {
  return detail::scratch_of(detail::call_of(a, b, out, options), options);
}

std::size_t matmul_workspace_bytes(const ConstTensor& a, const ConstTensor& b, const Tensor& out,
                                   const MatmulOptions& options) {
  return detail::scratch_of(detail::call_of(a, b, out, options), options);
}

}  // namespace kachel
