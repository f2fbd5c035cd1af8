// Products with a packed weight.
#pragma once

#include "kachel/core/activation.hpp"
#include "kachel/host/weight.hpp"

namespace kachel {

struct LinearOptions {
  /// [N] of fp32, fp16 or bf16, added in fp32.
  std::optional<ConstVector> bias = {};
  Activation activation = Activation::none;
  /// Constraints such as "async=0,stages=3". The planner chooses the rest around them.
  std::string config = {};
  Stream stream = nullptr;
};

/// out[M, N] = activation(x[M, K] * weight^T + bias). x is bf16 or fp16, and of the weight's type if that is one of the
/// two. out is bf16, fp16 or fp32. It never waits for the GPU, and may be captured in a graph.
void linear(const ConstMatrix& x, const PackedWeight& weight, const Matrix& out, const LinearOptions& options = {});

/// Compiles, in parallel, the kernels that linear needs for this weight at every M, for contiguous x and out.
/// Returns how many kernels that is.
int warm_up(const PackedWeight& weight, Type x_type, Type out_type, const LinearOptions& options = {});

}  // namespace kachel
