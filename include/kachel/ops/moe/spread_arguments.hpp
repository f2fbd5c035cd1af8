// What the kernel that copies tokens to their slots is compiled for, and what it learns at run time.
#pragma once

#include "kachel/gemm/layer_arguments.hpp"

namespace kachel::detail {

struct SpreadConfig {
  Type type = Type::bf16;  ///< Only its size matters.
};

struct SpreadArguments {
  static constexpr int kThreads = 256;

  StridedArray from;  ///< It has a row for each token.
  StridedArray to;    ///< It has a row, and the grid a block, for each place.
  Routes routes;
};

}  // namespace kachel::detail
