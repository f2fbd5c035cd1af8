// A kernel's shared memory is planned at compile time, as runs of equal buffers that follow each other.
#pragma once

#include "kachel/core/base.hpp"

namespace kachel {

struct SharedBuffers {
  int offset = 0;
  int bytes = 0;  ///< This is the size of one buffer.
  int count = 1;

  KACHEL_CONSTEXPR int end() const { return offset + bytes * count; }
  KACHEL_CONSTEXPR int at(int index) const { return offset + bytes * index; }

  /// Returns the run that follows this one. Each of its buffers starts at a multiple of the alignment.
  KACHEL_CONSTEXPR SharedBuffers then(int each, int buffers = 1, int alignment = 1) const {
    return {detail::round_up(end(), each == 0 ? 1 : alignment), detail::round_up(each, alignment), buffers};
  }
};

}  // namespace kachel
