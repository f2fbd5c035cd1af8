// What the simulator needs to know of Buffers.
#pragma once

#include <vector>

#include "runtime/target.hpp"

namespace kachel::detail {

/// One writable region for each Buffer in CPU memory that is alive now.
std::vector<Region> cpu_buffer_regions();

}  // namespace kachel::detail
