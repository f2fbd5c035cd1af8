// Runs a contraction on the GEMM. Its dimensions fall into a batch, M, N and K, and an array in which one of those is
// not evenly spaced goes to the GEMM as a view.
#pragma once

#include "op/launcher.hpp"
#include "op/merge.hpp"
#include "ops/gemm/equation.hpp"

namespace kachel::detail::op {

/// These number a contraction's arrays, and the strides of its walks.
inline constexpr std::size_t kA = 0;
inline constexpr std::size_t kB = 1;
inline constexpr std::size_t kOut = 2;

using ContractedArrays = std::array<ConstTensor, 3>;

/// Each axis has its fastest walk first.
struct Contraction {
  Contraction(const std::vector<Equation::Index>& kept, const std::vector<Equation::Index>& summed);

  Walks batch;
  Walks m;
  Walks n;
  Walks k;
};

/// Each axis counts under 2^31.
void launch_contraction(Launcher& launcher, Contraction axes, const ContractedArrays& arrays, bool fast_math);

}  // namespace kachel::detail::op
