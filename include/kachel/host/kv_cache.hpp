// The operators around attention: rotary embedding, the write into a paged cache, and the merge of partial results.
// Each takes any strides, never waits for the GPU and may be captured in a graph.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "kachel/host/tensor.hpp"

namespace kachel {

struct RopeOptions {
  /// These int32 broadcast to x's [B, S] or [T]. Without them a token's position is its index in S or T. A position
  /// that the tables lack turns that token's values into NaN.
  std::optional<ConstTensor> positions = {};
  bool interleaved = false;  ///< Value 2i turns with value 2i + 1, and not value i with value i + R / 2.
  std::string config = {};   ///< It constrains the plan, as in "threads=256".
  Stream stream = nullptr;
  std::string target = {};  ///< It is as in PackOptions.
};

/// Turns the first R values of each head of x [B, S, H, D] or [T, H, D], and copies the others. cos and sin are
/// [positions, R / 2]. out may be x itself.
void rope(const ConstTensor& x, const ConstTensor& cos, const ConstTensor& sin, const Tensor& out,
          const RopeOptions& options = {});

struct AppendKvOptions {
  /// A cache of fp8 holds value / scale, and saturates. A scale is fp32, one in all or [Hk], and by default 1.
  std::optional<ConstTensor> k_scale = {};
  std::optional<ConstTensor> v_scale = {};
  std::string config = {};
  Stream stream = nullptr;
  std::string target = {};
};

/// Writes row t of k and v [T, Hk, D] into the caches [pages, page size, Hk, D], at the int32 slots[t], which is
/// page * page size + place. A slot out of range is skipped, and of rows with one slot the last is written.
void append_kv(const ConstTensor& k, const ConstTensor& v, const Tensor& k_cache, const Tensor& v_cache,
               const ConstTensor& slots, const AppendKvOptions& options = {});

struct MergeAttentionOptions {
  /// Each of the two lists has one tensor, whose first dimension counts the parts. A list itself holds up to 32.
  bool stacked = false;
  std::string config = {};
  Stream stream = nullptr;
  std::string target = {};
};

/// Makes the result of attention over all keys, and its natural log-sum-exp, from those over parts of the keys. Results
/// are [B, Sq, H, D] or [T, H, D], and log-sum-exps fp32 [B, H, Sq] or [H, T]. out may be one of a list's outs.
void merge_attention(const std::vector<ConstTensor>& outs, const std::vector<ConstTensor>& lses, const Tensor& out,
                     const Tensor& lse, const MergeAttentionOptions& options = {});

}  // namespace kachel
