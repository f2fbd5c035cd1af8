// A GEMM in which a producer warpgroup feeds two consumers through TMA, with a switch that plants a race.
#pragma once

#include "sim/harness.hpp"

namespace kachel::detail::test {

struct Pipeline {
  Kernels kernels;
  Call call;  ///< option 0 makes the consumers release each stage before they wait for its wgmma
  Words expected;
};

Pipeline make_pipeline();

}  // namespace kachel::detail::test
