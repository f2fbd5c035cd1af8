// What the transposing kernel is compiled for, and what it learns at run time.
#pragma once

#include "kachel/core/array.hpp"

namespace kachel::detail {

struct TransposeConfig {
  Type type = Type::bf16;  ///< only its size matters
  int run = 1;             ///< elements in one access, on both sides. With 1 any strides will do
  int side = 0;            ///< of the square that a block moves
  int threads = 0;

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
