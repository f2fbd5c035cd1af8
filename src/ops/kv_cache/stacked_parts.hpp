// Partial results of attention in a call's scratch, and the launch that merges them.
#pragma once

#include "ops/kv_cache/heads.hpp"

namespace kachel::detail::op {

struct StackedParts {
  Tensor first_out;  ///< It is fp32, and dense.
  Tensor first_lse;
  std::int64_t out_step = 0;  ///< These two count the elements from one part to the next.
  std::int64_t lse_step = 0;
  int count = 0;

  /// Makes room for parts of the shape of `out`. Gives nothing if the call has too little scratch.
  static std::optional<StackedParts> in_scratch(Launcher& launcher, int count, const Tensor& out);
  static KernelSource kernel(const Tensor& out);

  /// `lse` may be null.
  void merge(Launcher& launcher, const Tensor& out, const Tensor* lse) const;
};

}  // namespace kachel::detail::op
