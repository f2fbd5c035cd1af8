// What the aligning copy learns at run time.
#pragma once

#include "kachel/core/array.hpp"

namespace kachel::detail {

struct AlignArguments {
  static constexpr int kThreads = 256;
  static constexpr Coord kTile{16, 256};  ///< of one block

  StridedArray from = {};
  StridedArray to = {};
  StridedArray columns = {};  ///< for a gather: a row of int32 with the column that each comes from, or -1 for zeros
  StridedArray offsets = {};  ///< for a gather, of experts if there are any: the rows past their last are not read
  i64 from_stride = 0;        ///< between the matrices of a batch
  i64 to_stride = 0;
};

}  // namespace kachel::detail
