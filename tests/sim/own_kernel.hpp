// A kernel in the tile layer that is compiled into the test program, as a user's would be.
#pragma once

#include "sim/simulator.hpp"

namespace kachel::detail::test {

/// 64 threads store a tile of 64 floats to shared memory and load it transposed. The argument is a bool: whether a
/// barrier lies between the two.
struct OwnKernel {
  sim::Entry entry = nullptr;
  int store_line = 0;
  int load_line = 0;
};

OwnKernel own_kernel();

}  // namespace kachel::detail::test
