// The forms in which the kernels take a convolution and its gradients. Here *images* are [N, pixels..., channels], in
// any layout.
#pragma once

#include "op/sliding.hpp"
#include "op/steps.hpp"

namespace kachel::detail::op {

/// Each window of x meets each filter of its group. The result for window i and *phase* p goes to the pixel of y at
/// scatter.coordinate(i, p), if that exists. Only the gradient of a strided convolution has several phases.
struct Correlation {
  Tensor x;  ///< Its groups may have more channels than the filters', which are then zeros.
  Slides gather;
  Tensor filters;  ///< It is [groups, phases..., outputs, taps..., inputs].
  Tensor y;
  Slides scatter;
  const Array* bias = nullptr;
  Activation activation = Activation::none;
  bool fast_math = false;

  std::int64_t groups() const { return filters.shape[0]; }
};

/// Sums, over all windows of x, each tap's pixel times the window's pixel of y. The groups of both may be padded.
struct WeightGradient {
  Tensor x;
  Slides gather;
  Tensor y;
  Tensor filters;  ///< It is the result, as [groups, outputs, taps..., inputs].
  bool fast_math = false;

  std::int64_t groups() const { return filters.shape[0]; }
};

/// These two are the GEMM on a view.
void launch_by_gemm(StepLauncher& steps, const Correlation& call);
void launch_by_gemm(StepLauncher& steps, const WeightGradient& call);

/// Writes zeros, as a product with nothing to sum.
void launch_clearing(StepLauncher& steps, const Tensor& images);

/// Says whether the direct kernels take groups of so many channels, and filters of so many taps.
bool suits_direct_kernels(std::int64_t groups, std::int64_t inputs, std::int64_t outputs, std::int64_t taps);

/// These two need contiguous channels without padding, and the first a single phase that lies inside y.
void launch_directly(StepLauncher& steps, const Correlation& call);
void launch_directly(StepLauncher& steps, const WeightGradient& call);

}  // namespace kachel::detail::op
