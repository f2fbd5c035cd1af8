// What the kernel that reduces columns is compiled for, and what it learns at run time.
#pragma once

#include "kachel/core/descriptor.hpp"
#include "kachel/ops/row_arguments.hpp"

namespace kachel::detail {

struct ColumnConfig {
  static constexpr int kThreads = 256;

  RowOp op = RowOp::sum;
  Type x = Type::bf16;
  Type out = Type::bf16;
  Axis along = Axis::col;  ///< Neighbouring lanes lie along this axis, on which x is the more nearly contiguous.
  u8 run = 1;              ///< A thread loads this many neighbours along it at once.
  DescriptorForm x_form = {};
  DescriptorForm out_form = {};

  /// A thread has this many columns.
  KACHEL_CONSTEXPR int cols() const { return along == Axis::col ? run : 1; }
  /// A thread has this many loads in flight.
  KACHEL_CONSTEXPR int loads() const { return run * bits_of(x) >= 64 ? 8 : 16; }
  KACHEL_CONSTEXPR int shared_bytes() const { return kThreads * cols() * 4; }
};

/// Each segment of x's rows gives one row of out.
struct ColumnArguments {
  Descriptor x = {};
  Descriptor out = {};
  int across = 1;  ///< This many threads lie along a row. It is a power of two.
  int tiles = 1;   ///< This many blocks lie along a row.
  int segment_rows = 0;
  int count = 0;  ///< A mean divides by this.
};

}  // namespace kachel::detail
