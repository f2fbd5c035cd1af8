// What the kernel that sorts out a row's largest elements is compiled for, and what it learns at run time.
#pragma once

#include "kachel/core/array.hpp"

namespace kachel::detail {

struct TopSortConfig {
  Type type = Type::bf16;
};

/// Each row has `count` lists of `length` ranks, which fall. Zeros fill up a short one.
struct RankLists {
  char* data = nullptr;  ///< It is null for x's own columns, and for the results.
  int count = 1;
  int length = 0;
};

struct TopSortArguments {
  static constexpr int kThreads = 256;
  static constexpr int kSortedAtOnce = 2048;

  StridedArray x = {};
  StridedArray values = {};
  StridedArray indices = {};
  RankLists from = {};  ///< Lists of x's columns are sorted, and their length is a power of two. Others merge in pairs.
  RankLists to = {};
};

}  // namespace kachel::detail
