// Asks the caches for what a later load will want. It changes no result, and only sm90 acts on it.
#pragma once

#include "kachel/tile/window.hpp"

namespace kachel::detail {

/// One thread prefetches into the L2. The address and the size are multiples of 16 bytes. ReadOnce is as in Access.
template <bool ReadOnce = false>
KACHEL_DEVICE void prefetch_bytes([[maybe_unused]] const char* first, [[maybe_unused]] int bytes) {
  if constexpr (kArch == Arch::sm90) {
    if (bytes > 0) arch::prefetch_bytes<ReadOnce>(first, bytes);
  }
}

}  // namespace kachel::detail
