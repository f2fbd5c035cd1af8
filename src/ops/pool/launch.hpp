// Plans and launches the kernel of pool and im2col.
#pragma once

#include "kachel/ops/pool/arguments.hpp"
#include "op/entry.hpp"
#include "op/sliding.hpp"

namespace kachel::detail::op {

/// A call that has passed its checks. The results have N, C and then the windows along each spatial dimension.
struct WindowCall {
  WindowOp op;
  Slides slides;
  const Tensor& x;
  const Tensor& out;
  const Tensor* indices = nullptr;
  std::int64_t tap_stride = 0;  ///< The result of im2col has so many elements between the taps of a channel.
  bool counts_padding = true;
};

void launch_windows(Launcher& launcher, const WindowCall& call);

}  // namespace kachel::detail::op
