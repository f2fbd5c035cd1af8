// What the aligning copy is compiled for, and what it learns at run time.
#pragma once

#include "kachel/core/array.hpp"

namespace kachel::detail {

struct AlignConfig {
  Type type = Type::bf16;  ///< Only its size matters.
  bool gathers = false;
  bool staged = false;   ///< The gather passes whole rows through shared memory.
  bool vectors = false;  ///< The source is aligned to 16 bytes already, and the copy is for whole lines of the L2.
};

struct AlignArguments {
  static constexpr int kThreads = 256;
  static constexpr Coord kTile{16, 256};  ///< One block copies this much.
  static constexpr int kMostStagedBytes = 64 * 1024;

  StridedArray from = {};
  StridedArray to = {};
  StridedArray columns = {};  ///< For a gather: each column's source, or -1 for zeros, in one row or one an expert.
  StridedArray offsets = {};  ///< A gather for experts reads no rows past the last of these offsets.
  i64 from_stride = 0;        ///< The matrices of a batch lie this many elements apart.
  i64 to_stride = 0;
  int staged_rows = 0;  ///< One block of a staged gather copies this many rows.
};

}  // namespace kachel::detail
