// What the kernel of DeepSeek's router is compiled for, and what it learns at run time.
#pragma once

#include "kachel/core/array.hpp"

namespace kachel::detail {

struct RouterConfig {
  static constexpr int kTeam = 32;  ///< So many lanes share a row. Each can hold one group's score, or one choice.

  Type x = Type::bf16;
  Type bias = Type::fp32;
  bool biased = false;
  bool sigmoid = false;
  u8 lanes = kTeam;  ///< So many lanes share a group of experts.
  u8 elements = 8;   ///< A lane holds so many experts.
  u16 threads = 128;
};

struct RouterArguments {
  StridedArray x;
  StridedArray bias;  ///< It is one row.
  StridedArray values;
  StridedArray indices;
  int groups = 1;
  int top_groups = 1;
  int group_size = 0;
  bool renormalize = false;
};

}  // namespace kachel::detail
