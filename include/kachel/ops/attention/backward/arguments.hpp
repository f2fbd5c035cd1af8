// What the kernels of attention's backward pass learn at run time.
#pragma once

#include "kachel/ops/attention/arguments.hpp"

namespace kachel::detail {

/// The backward pass keeps these for each query of each head, as the columns of an fp32 array.
enum class Statistic : u8 {
  shift,   ///< This is the log-sum-exp, in the units of the kernels' scores. It is infinite for a row without keys.
  delta,   ///< This is the product of the row's result with its gradient.
  factor,  ///< This brings the sum of the weights back to 1, where a huge bias has drowned it in the log-sum-exp.
};

/// A job's rows have two operands, and so have its steps. The first two give the scores, and the second two the
/// gradient of the weights. The call's q is the first of the rows, and its k and v are those of the steps:
///
///             rows    steps
///   dq        q, dy   k, v
///   dk, dv    k, v    q, dy
struct GradientArrays {
  HeadArray second;
  HeadArray statistics;
  HeadArray of_first;  ///< This is dq or dk.
  HeadArray dv;
  HeadArray dbias;  ///< It is fp32, and has a dense row of queries for each key of each head.
  int dbias_rows = 0;
  int dbias_cols = 0;
  /// Several jobs share each head of k. dk and dv are then in fp32, and have a head for each chunk.
  bool in_parts = false;
};

struct GradientArguments {
  AttentionArguments call;
  GradientArrays arrays;
};

struct MappedGradientArguments {
  MappedAttentionArguments mapped;
  TensorMap second;
  GradientArrays arrays;
};

struct StatisticsConfig {
  static constexpr int kLanesInRow = 8;

  Type type = Type::bf16;
  u8 vector = kHeadRun;  ///< One access may move so many elements of y and dy.
  u16 threads = 256;
};

struct StatisticsArguments {
  TokenGrid grid;
  HeadArray y;
  HeadArray dy;
  HeadArray lse;
  HeadArray dlse;  ///< It may have no data.
  HeadArray statistics;
  int heads = 0;
  int cols = 0;
  float unit = 1;  ///< It brings a log-sum-exp to the units of the kernels' scores.
};

struct SinkGradientConfig {
  static constexpr int kSharedBytes = 1024;

  int threads = 1024;
};

struct SinkGradientArguments {
  StridedArray sinks;  ///< This and the next are one row.
  StridedArray dsinks;
  HeadArray lse;
  HeadArray statistics;
  Divisor sequence = {};
  int tokens = 0;
};

}  // namespace kachel::detail
