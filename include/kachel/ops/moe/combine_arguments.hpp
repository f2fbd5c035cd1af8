// What the kernel that sums a token's slots is compiled for, and what it learns at run time.
#pragma once

#include "kachel/core/array.hpp"
#include "kachel/core/descriptor.hpp"

namespace kachel::detail {

struct CombineConfig {
  Type type = Type::bf16;  ///< The experts' results and their sums have this type.
  Type weight = Type::fp32;
  bool vectors = true;  ///< The rows of the sums are whole, aligned runs.
};

struct CombineArguments {
  static constexpr int kThreads = 128;
  static constexpr int kRunBytes = 16;

  StridedArray rows;     ///< These are the experts' results, padded to whole runs.
  StridedArray ids;      ///< It is [tokens, slots].
  StridedArray weights;  ///< So is this.
  StridedArray row_of;   ///< So is this. Without it, each place has the row of its own number.
  StridedArray out;
  Divisor pieces;  ///< A token has this many blocks.
  int experts = 0;
};

}  // namespace kachel::detail
