// Launches a convolution or one of its gradients, whose arguments have passed the checks.
#pragma once

#include "op/launcher.hpp"
#include "op/sliding.hpp"

namespace kachel::detail::op {

/// The three arrays have PyTorch's order of dimensions. Each pass reads two of them, or their gradients, and writes the
/// third.
struct ConvLayer {
  Tensor x;
  Tensor w;
  Tensor y;
  Slides slides;
  std::int64_t groups = 1;
  bool fast_math = false;

  void launch_forward(Launcher& launcher, const Array* bias, Activation activation) const;
  void launch_input_gradient(Launcher& launcher) const;
  void launch_weight_gradient(Launcher& launcher) const;
};

}  // namespace kachel::detail::op
