// Grouped convolution in one to three dimensions, and its gradients. Shapes and meanings are PyTorch's: x is
// [N, C, ...], w is [K, C / groups, taps...], and y is [N, K, windows...]. All three are bf16, fp16 or fp32, of one
// type and with any strides. Channels-last is the fast layout. No call waits for the GPU, and each may be captured in a
// graph.
#pragma once

#include <optional>
#include <string>

#include "kachel/core/activation.hpp"
#include "kachel/host/tensor.hpp"

namespace kachel {

/// Each list has a number for each spatial dimension, or one for all.
struct ConvOptions {
  Extents stride = {1};
  Extents padding = {0};
  Extents padding_after = {};  ///< If it is empty, `padding` holds for both sides.
  Extents dilation = {1};
  std::int64_t groups = 1;
  std::optional<ConstVector> bias = {};  ///< It is [K], of any float type. The gradients refuse this and the next.
  Activation activation = Activation::none;
  bool fast_math = false;   ///< It allows tf32 for fp32.
  std::string config = {};  ///< It constrains the GEMM's plan.
  Stream stream = nullptr;
  /// It lies on the device, is aligned to 16 bytes, and has as many bytes as the call's query asks for.
  void* workspace = nullptr;
  std::size_t workspace_bytes = 0;
  std::string target = {};  ///< It is as in PackOptions.
};

/// y = activation(x convolved with w, plus the bias)
void conv(const ConstTensor& x, const ConstTensor& w, const Tensor& y, const ConvOptions& options = {});
std::size_t conv_workspace_bytes(const ConstTensor& x, const ConstTensor& w, const Tensor& y,
                                 const ConvOptions& options = {});

/// Writes all of dx, with zeros where no filter reaches.
void conv_backward_input(const ConstTensor& dy, const ConstTensor& w, const Tensor& dx,
                         const ConvOptions& options = {});
std::size_t conv_backward_input_workspace_bytes(const ConstTensor& dy, const ConstTensor& w, const Tensor& dx,
                                                const ConvOptions& options = {});

/// It sums in a fixed order.
void conv_backward_weight(const ConstTensor& x, const ConstTensor& dy, const Tensor& dw,
                          const ConvOptions& options = {});
std::size_t conv_backward_weight_workspace_bytes(const ConstTensor& x, const ConstTensor& dy, const Tensor& dw,
                                                 const ConvOptions& options = {});

}  // namespace kachel
