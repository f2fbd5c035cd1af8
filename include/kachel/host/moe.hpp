// The operators around a mixture of experts.
#pragma once

#include <string>

#include "kachel/core/activation.hpp"
#include "kachel/host/tensor.hpp"
#include "kachel/host/weight.hpp"

namespace kachel {

struct MoeOptions {
  /// A gate needs a gated w1.
  Activation activation = Activation::swiglu;
  /// Each is [N], or [E, N] for one of each expert's own.
  std::optional<ConstTensor> bias1 = {};
  std::optional<ConstTensor> bias2 = {};
  /// These two are for an x of 8-bit codes, as in LinearOptions. The scales have x's leading dimensions.
  std::optional<ConstTensor> x_scales = {};
  std::int64_t x_group_size = -1;
  std::string config = {};  ///< It constrains both products.
  Stream stream = nullptr;
  /// The call needs scratch, aligned to 16 bytes. With less than moe_workspace_bytes() it takes the tokens in slices.
  void* workspace = nullptr;
  std::size_t workspace_bytes = 0;
};

/// A layer of experts: out[t] is the sum over slots s of weights[t, s] * linear(activation(linear(x[t], w1[e])),
/// w2[e]), where e is ids[t, s]. `ids` is int32, and one outside 0 to E - 1 adds 0. x is as for linear. The call never
/// waits for the GPU, and one captured graph serves any ids.
void moe(const ConstTensor& x, const PackedWeight& w1, const PackedWeight& w2, const ConstTensor& ids,
         const ConstTensor& weights, const Tensor& out, const MoeOptions& options = {});

/// How much scratch that call wants: a row of each product's result for each id, up to 1 GiB.
std::size_t moe_workspace_bytes(const ConstTensor& x, const PackedWeight& w1, const PackedWeight& w2,
                                const ConstTensor& ids, const ConstTensor& weights, const Tensor& out,
                                const MoeOptions& options = {});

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
