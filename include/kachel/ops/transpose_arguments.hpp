// What the transposing kernel is compiled for, and what it learns at run time.
#pragma once

#include "kachel/core/array.hpp"

namespace kachel::detail {

/// The L2 has to read what it is given only a part of.
inline constexpr int kSectorBytes = 32;

/// Each thread moves one square of run x run elements, and the block one of side x side.
struct TransposeConfig {
  static constexpr int kThreads = 256;

  Type type = Type::bf16;  ///< Only its size matters.
  bool ragged_x = false;   ///< Its rows are not whole vectors.
  bool ragged_out = false;

  KACHEL_CONSTEXPR int run() const { return bits_of(type) == 32 ? 4 : 8; }
  KACHEL_CONSTEXPR int side() const { return 16 * run(); }
  /// Returns the rows from one block's square to the next. For ragged rows of the result the squares overlap, so that
  /// each writes whole sectors.
  KACHEL_CONSTEXPR int own_rows() const { return ragged_out ? side() - kSectorBytes * 8 / bits_of(type) : side(); }
  KACHEL_CONSTEXPR int shared_bytes() const { return side() * side() * bits_of(type) / 8; }
};

struct TransposeArguments {
  StridedArray x = {};
  StridedArray out = {};
  i64 x_stride = 0;  ///< This and the next lie between the matrices of a batch.
  i64 out_stride = 0;
};

}  // namespace kachel::detail
