// Products with a packed weight.
#pragma once

#include "kachel/core/activation.hpp"
#include "kachel/host/elementwise.hpp"
#include "kachel/host/tensor.hpp"
#include "kachel/host/weight.hpp"

namespace kachel {

struct LinearOptions {
  /// [N] of fp32, fp16 or bf16, added in fp32. For grouped_linear also [E * N], expert after expert.
  std::optional<ConstVector> bias = {};
  /// swiglu and the other gates need a gated weight, and give N / 2 columns.
  Activation activation = Activation::none;
  /// For an x of 8-bit codes, as quantize makes them: fp32 [M, ceil(K / x_group_size)], or [1, 1] for all of x.
  std::optional<ConstMatrix> x_scales = {};
  /// A multiple of 32, or -1 for a whole row.
  std::int64_t x_group_size = -1;
  /// Allows sums of fp8 products in the tensor cores' own, shorter format, where no scale changes along K.
  bool fast_math = false;
  /// out = epilogue(the result so far, its inputs...). They have out's shape.
  Elementwise epilogue = {};
  /// Constraints such as "async=0,stages=3". The planner chooses the rest around them.
  std::string config = {};
  Stream stream = nullptr;
  /// Scratch on the weight's device, aligned to 16 bytes, which the call uses in its stream's order. With less than
  /// linear_workspace_bytes asks for, or none, the call takes a slower way, or throws BadCall if there is none.
  void* workspace = nullptr;
  std::size_t workspace_bytes = 0;
};

/// out[M, N] = activation(x[M, K] * weight^T + bias), where out is bf16, fp16 or fp32. It never waits for the GPU, and
/// may be captured in a graph. x is
/// - bf16 or fp16, and of the weight's type if that is one of the two; or
/// - fp8 or bf8 with x_scales, for a weight of fp8, bf8, int4, mxfp4 or nvfp4; or
/// - int8 with x_scales, for a weight of int8, or of int4 that was packed for such activations.
///
/// Tensors may have any leading dimensions in the place of M, which are merged where the strides allow it. x_scales
/// then has a row for each row of x, in row-major order. An epilogue with inputs needs two dimensions.
void linear(const ConstTensor& x, const PackedWeight& weight, const Tensor& out, const LinearOptions& options = {});
inline void linear(const ConstMatrix& x, const PackedWeight& weight, const Matrix& out,
                   const LinearOptions& options = {}) {
  linear(ConstTensor(x), weight, Tensor(out), options);
}

/// linear, in one launch, with expert e's matrix for the rows from offsets[e - 1] (or 0) up to offsets[e]. `offsets` is
/// [E] of int32 on the device, and is read when the kernel runs. An offset is taken as at least the one before it and
/// at most M. Rows past the last are neither read nor written.
void grouped_linear(const ConstMatrix& x, const PackedWeight& weight, const ConstVector& offsets, const Matrix& out,
                    const LinearOptions& options = {});

/// How much scratch that call of linear or grouped_linear wants. It is 0 for most.
std::size_t linear_workspace_bytes(const ConstTensor& x, const PackedWeight& weight, const Tensor& out,
                                   const LinearOptions& options = {});
inline std::size_t linear_workspace_bytes(const ConstMatrix& x, const PackedWeight& weight, const Matrix& out,
                                          const LinearOptions& options = {}) {
  return linear_workspace_bytes(ConstTensor(x), weight, Tensor(out), options);
}

/// Compiles, in parallel, the kernels that linear or grouped_linear needs for this weight at every M, for contiguous x
/// and out and a full workspace. The options' arrays are not used. Returns how many kernels that is.
int warm_up(const PackedWeight& weight, Type x_type, Type out_type, const LinearOptions& options = {});

}  // namespace kachel
