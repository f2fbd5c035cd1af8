// What the kernels that convolution has beside the GEMM are compiled for, and what they learn at run time.
#pragma once

#include "kachel/core/activation.hpp"
#include "kachel/core/array.hpp"
#include "kachel/core/descriptor.hpp"

namespace kachel::detail {

struct DensifyConfig {
  DescriptorForm form = {};
  Type from = Type::bf16;
  Type to = Type::bf16;
};

struct DensifyArguments {
  static constexpr int kThreads = 256;
  static constexpr int kRun = 4;
  static constexpr int kRowsOfAThread = 4;

  Descriptor from;
  StridedArray to;  ///< Its rows are whole runs, and may be longer than the view's.
  Divisor across;   ///< This many threads lie side by side in a row.
  Divisor pieces;   ///< This many blocks do.
};

/// A thread has a vector of channels in a *strip*, which is some neighbouring windows of the last dimension.
struct DirectConfig {
  Type type = Type::bf16;
  Activation activation = Activation::none;
  u8 group = 1;  ///< A group has this many channels, on both sides.
  u8 vector = 1;
  bool aligned = true;  ///< One access moves a vector.
  u8 strip = 8;
  u8 taps = 1;    ///< This many taps of the last dimension are unrolled, which is a *chunk*.
  u8 stride = 1;  ///< This and the next count in the arguments' `unit`.
  u8 dilation = 1;

  KACHEL_CONSTEXPR int pixels_of_a_chunk() const { return (strip - 1) * stride + (taps - 1) * dilation + 1; }
};

struct DirectAxis {
  Divisor windows = {};  ///< In the last dimension these two count strips and chunks.
  Divisor taps = {};
  int extent = 1;
  int first = 0;  ///< The first window starts at this coordinate.
  int stride = 1;
  int dilation = 1;
  i64 x_step = 0;
  i64 y_step = 0;
};

/// x is what the windows slide over, and y has a pixel for each window.
struct DirectArguments {
  static constexpr int kThreads = 128;
  static constexpr int kOuterAxes = 3;

  StridedArray x;  ///< This and the next are the first line, as pixels by channels.
  StridedArray y;
  DirectAxis line;
  DirectAxis outer[kOuterAxes];  ///< The fastest comes first. The images are the last, with one tap.
  int unit = 1;
  Divisor vectors;
  Divisor chunks;  ///< It counts those of all dimensions.
  int strips = 0;  ///< So does this.
  int strips_of_a_part = 0;
  /// It is fp32, with a row for each tap and channel of a group. The weight's gradient has those rows for each part.
  StridedArray filters;
  FloatArray bias;
};

}  // namespace kachel::detail
