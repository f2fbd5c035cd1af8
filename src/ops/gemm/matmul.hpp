// What the command line, the benchmarks and the tests may ask about a call of matmul.
#pragma once

#include "ops/gemm/kernels.hpp"
#include "ops/gemm/launch.hpp"

namespace kachel::detail {

/// Says what matmul does for these arguments on such hardware. It checks them as matmul does, but looks only at the
/// alignment of the addresses, so they need not be real.
CallPlan plan_matmul(const ConstMatrix& a, const ConstMatrix& b, const Matrix& out, const MatmulOptions& options,
                     const Hardware& hardware);

}  // namespace kachel::detail
