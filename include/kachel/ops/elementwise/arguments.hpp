// What the map kernel is compiled for, and what it learns at run time. It sees each array as a batch of matrices whose
// columns are the result's fastest dimensions.
#pragma once

#include "kachel/core/descriptor.hpp"
#include "kachel/core/layout.hpp"
#include "kachel/core/number.hpp"
#include "kachel/ops/elementwise/operands.hpp"
#include "kachel/pipeline/shared_plan.hpp"

namespace kachel::detail {

struct MapArray {
  Type type = Type::fp32;
  u8 vector_bytes = 0;
  bool staged = false;  ///< It is more nearly contiguous along the rows, so it is transposed in shared memory.
  /// It is broadcast along its fastest digit, and a run of the result has at most two of its elements.
  bool stepwise = false;
  DescriptorForm form = {};
};

/// A launch takes longer with large arguments, so a descriptor is cut off after the digits that it has.
KACHEL_CONSTEXPR int descriptor_bytes(const DescriptorForm& form) {
  const int unused = kMaxDigits - form.batch_digits - form.row_digits - form.col_digits;
  return static_cast<int>(sizeof(Descriptor) - unused * sizeof(DescriptorDigit));
}

struct MapConfig {
  MapArray out = {};
  MapArray inputs[kMostMapInputs] = {};
  bool ragged_end = false;  ///< The columns are no whole number of vectors, so their last tile goes element by element.
  u8 input_count = 0;
  int threads = 128;
  Coord tile = {};  ///< Its sides are powers of two.

  /// Threads write a staged input along the rows and read it along the columns. Its lines get a spare word, which puts
  /// them in different banks. A few lines only need to be a vector apart, and then keep their vectors.
  KACHEL_CONSTEXPR Layout stage_layout(Type type) const {
    constexpr int kFew = 8;
    const int vector = 128 / bits_of(type);
    if (tile.col <= kFew) return Layout::strided(tile.row, tile.col, 1, tile.row + vector);
    return Layout::strided(tile.row, tile.col, tile.col + (tile.row <= kFew ? vector : vector / 4), 1);
  }

  KACHEL_CONSTEXPR SharedBuffers stage(int input) const {
    SharedBuffers last;
    for (int i = 0; i <= input; ++i) {
      last = last.then(inputs[i].staged ? stage_layout(inputs[i].type).size * bits_of(inputs[i].type) / 8 : 0, 1, 16);
    }
    return last;
  }

  KACHEL_CONSTEXPR int shared_bytes() const { return stage(input_count - 1).end(); }

  /// Returns where a descriptor starts among the arguments. Array 0 is the result.
  KACHEL_CONSTEXPR int descriptor_offset(int array) const {
    int offset = 0;
    for (int i = 0; i < array; ++i) offset += descriptor_bytes(i == 0 ? out.form : inputs[i - 1].form);
    return offset;
  }
};

/// A kernel's arguments are the start of the host's, which have room for the most inputs.
template <int Bytes = (1 + kMostMapInputs) * sizeof(Descriptor)>
struct MapArguments {
  Divisor tiles_across = {};
  Divisor tiles_down = {};
  MapNumbers numbers = {};
  alignas(Descriptor) char descriptors[Bytes] = {};
};

}  // namespace kachel::detail
