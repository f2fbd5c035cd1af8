// What the kernel for CK's weight shuffle is compiled for, and what it learns at run time.
#pragma once

#include "kachel/core/array.hpp"

namespace kachel::detail {

struct CkShuffleConfig {
  Type type = Type::bf16;  ///< Only its size matters.
};

struct CkShuffleArguments {
  static constexpr int kThreads = 256;
  static constexpr int kRows = 16;
  static constexpr int kRunBytes = 16;

  StridedArray x = {};
  StridedArray out = {};
  bool shuffles = true;  ///< If true, x is plain and out is shuffled. Otherwise it is the reverse.
};

}  // namespace kachel::detail
