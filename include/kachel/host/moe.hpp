// The operators around a mixture of experts.
#pragma once

#include <string>

#include "kachel/host/tensor.hpp"

namespace kachel {

struct MoeSortOptions {
  /// This scratch is aligned to 16 bytes, and may hold anything. With less than moe_sort_workspace_bytes() the result
  /// is the same, but the time grows with the ids times the experts.
  void* workspace = nullptr;
  std::size_t workspace_bytes = 0;
  std::string config = {};  ///< It constrains the plan, as in "radix=1".
  Stream stream = nullptr;
  std::string target = {};  ///< It is as in PackOptions.
};

/// Lists in `order` the places of ids [tokens, slots], counted in row-major order, by expert and stably. Expert e's
/// places end at offsets[e], as grouped_linear takes it. Ids outside 0 to experts - 1 are left out, and the rest of
/// `order` is -1. All three are int32. The call never waits for the GPU, and may be captured in a graph.
void moe_sort(const ConstTensor& ids, std::int64_t experts, const Tensor& order, const Tensor& offsets,
              const MoeSortOptions& options = {});

/// How much scratch that call wants. It is 0 for a few thousand ids, and never much over 9 bytes for each.
std::size_t moe_sort_workspace_bytes(const ConstTensor& ids, std::int64_t experts, const Tensor& order,
                                     const Tensor& offsets, const MoeSortOptions& options = {});

}  // namespace kachel
