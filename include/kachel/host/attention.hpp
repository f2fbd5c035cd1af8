// Fused attention, for prefill, decoding and training. docs/attention.md has the meaning of each option.
#pragma once

#include <optional>
#include <string>

#include "kachel/host/tensor.hpp"

namespace kachel {

class PackedWeight;

/// Says which key a query is aligned with, where their numbers differ: the last with the last, or the first with the
/// first.
enum class Alignment : std::uint8_t { bottom_right, top_left };

struct AttentionOptions {
  std::optional<float> scale = {};  ///< The default is one over the root of q's head size.
  bool causal = false;
  std::optional<std::int64_t> window_left = {};  ///< A query sees so many keys before the one that it is aligned with.
  std::optional<std::int64_t> window_right = {};
  Alignment align = Alignment::bottom_right;
  std::optional<float> softcap = {};
  std::optional<ConstTensor> bias =
      {};  ///< It broadcasts to [B, H, Sq, Sk]. In uint8 it is a mask, which keeps where it is not 0.
  std::optional<ConstTensor> alibi_slopes = {};
  std::optional<ConstTensor> sinks = {};
  std::optional<ConstTensor> cu_seqlens_q = {};
  std::optional<ConstTensor> cu_seqlens_k = {};
  std::optional<ConstTensor> seqlens_k = {};
  std::optional<ConstTensor> block_table = {};
  std::optional<ConstTensor> k_scale = {};
  std::optional<ConstTensor> v_scale = {};
  std::optional<Tensor> lse = {};  ///< It receives the natural log-sum-exps, as fp32 [B, H, Sq] or [H, T].
  float dropout = 0;               ///< It needs `seed` or `device_seed`, which add up.
  std::optional<std::int64_t> seed = {};
  std::optional<ConstTensor> device_seed = {};  ///< It has one int32, or two with the low word first.
  /// A step of decoding starts to bring this weight into the L2, for a product that follows. It changes no result.
  const PackedWeight* prefetch = nullptr;

  void* workspace = nullptr;  ///< With less than attention_workspace_bytes, few long sequences are slower.
  std::size_t workspace_bytes = 0;
  std::string config = {};
  Stream stream = nullptr;
  std::string target = {};  ///< It is as in PackOptions.
};

/// q is [B, Sq, H, D], k [B, Sk, Hk, D], v [B, Sk, Hk, Dv] and out [B, Sq, H, Dv], with any strides.
void attention(const ConstTensor& q, const ConstTensor& k, const ConstTensor& v, const Tensor& out,
               const AttentionOptions& options = {});

std::size_t attention_workspace_bytes(const ConstTensor& q, const ConstTensor& k, const ConstTensor& v,
                                      const Tensor& out, const AttentionOptions& options = {});

/// These are the results of the forward pass, and the gradients that have reached them.
struct AttentionResults {
  ConstTensor y;
  ConstTensor lse;
  ConstTensor dy;
  std::optional<ConstTensor> dlse = {};
};

/// Each has the shape and type of its input, except that the first three always have q's type.
struct AttentionGradients {
  Tensor dq;
  Tensor dk;
  Tensor dv;
  std::optional<Tensor> dbias = {};  ///< It takes a workspace of fp32 [B, H, Sq, Sk].
  std::optional<Tensor> dsinks = {};
};

/// It takes the options of the forward pass, whose `lse` it ignores, and cannot do without its workspace.
void attention_backward(const ConstTensor& q, const ConstTensor& k, const ConstTensor& v,
                        const AttentionResults& results, const AttentionGradients& gradients,
                        const AttentionOptions& options = {});

std::size_t attention_backward_workspace_bytes(const ConstTensor& q, const ConstTensor& k, const ConstTensor& v,
                                               const AttentionResults& results, const AttentionGradients& gradients,
                                               const AttentionOptions& options = {});

}  // namespace kachel
