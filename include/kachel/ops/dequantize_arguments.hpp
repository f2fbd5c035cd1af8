// The arguments of the kernel that writes some of a packed weight's columns in 16 bits.
#pragma once

#include "kachel/ops/pack_arguments.hpp"

namespace kachel::detail {

struct DequantizeArguments {
  /// Each warp has a stage for one slice of one slab.
  static constexpr int kStageBytes = kSlabRows * kSliceK * 2;

  PackArguments weight = {};  ///< Its `values` take the result, in rows that are whole, aligned vectors of 16 bytes.
  int first_col = 0;          ///< It is a packed column. It and the result's width are multiples of kSliceK.
};

}  // namespace kachel::detail
