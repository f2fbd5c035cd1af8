// What the transposing kernel is compiled for, and what it learns at run time.
#pragma once

#include "kachel/core/array.hpp"

namespace kachel::detail {

/// The L2 has to read what it is given only a part of.
inline constexpr int kSectorBytes = 32;

struct TransposeConfig {
  Type type = Type::bf16;  ///< only its size matters
  int run = 1;             ///< elements in one access, on both sides. With 1 any strides will do
  bool ragged_x = false;   ///< its rows are not whole vectors
  bool ragged_out = false;
  int side = 0;  ///< of the square that a block moves
  int threads = 0;

  /// From one block's square to the next. For ragged rows of the result they overlap, so that each writes whole
  /// sectors.
  KACHEL_CONSTEXPR int own_rows() const { return ragged_out ? side - kSectorBytes * 8 / bits_of(type) : side; }
  /// Single elements cross shared memory in rows that are one bank longer.
  KACHEL_CONSTEXPR int pitch() const { return run > 1 ? side : side + 32 / bits_of(type); }
  KACHEL_CONSTEXPR int shared_bytes() const { return side * pitch() * bits_of(type) / 8; }
  bool operator==(const TransposeConfig&) const = default;
};

struct TransposeArguments {
  StridedArray x = {};
  StridedArray out = {};
  i64 x_stride = 0;  ///< between the matrices of a batch
  i64 out_stride = 0;
};

}  // namespace kachel::detail
