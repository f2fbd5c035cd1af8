// What attention's two passes both take: q, k, v and the options.
#pragma once

#include "kachel/host/attention.hpp"
#include "op/entry.hpp"
#include "ops/attention/plan.hpp"

namespace kachel::detail::op {

template <>
ValueNames value_names<Alignment>();

struct AttentionInputs {
  using Config = AttentionConfig;

  Array q;
  Array k;
  Array v;
  std::optional<float> scale = {};
  bool causal = false;
  std::optional<std::int64_t> window_left = {};
  std::optional<std::int64_t> window_right = {};
  Alignment align = Alignment::bottom_right;
  std::optional<float> softcap = {};
  Array bias = {};
  Array alibi_slopes = {};
  Array sinks = {};
  Array cu_seqlens_q = {};
  Array cu_seqlens_k = {};
  Array seqlens_k = {};
  Array block_table = {};
  Array k_scale = {};
  Array v_scale = {};
  float dropout = 0;
  std::optional<std::int64_t> seed = {};
  Array device_seed = {};

  static AttentionInputs of(const ConstTensor& q, const ConstTensor& k, const ConstTensor& v,
                            const AttentionOptions& options);
  /// Lists these inputs, and then a pass's own parameters.
  static Parameters parameters_before(const Parameters& own);
  static AttentionInputs sample_inputs(Sampler& draw, bool is_for_inference);

  /// Returns the shape of the forward pass's result.
  Sizes check_inputs(const Results& results) const;
  double forward_operations() const;
  std::optional<double> sample_index(const Array& input, std::int64_t index, double uniform) const;

  std::int64_t sequences() const { return cu_seqlens_q ? cu_seqlens_q.shape[0] - 1 : q.shape[0]; }
  std::int64_t heads() const { return q.shape[q.rank() - 2]; }
  std::int64_t kv_heads() const { return k.shape[k.rank() - 2]; }
  std::int64_t group() const { return heads() / kv_heads(); }
  /// These two count the rows of each sequence, or of all of them if they are packed.
  std::int64_t query_rows() const { return q.shape[q.rank() - 3]; }
  std::int64_t key_rows() const { return block_table ? block_table.shape[1] * k.shape[1] : k.shape[k.rank() - 3]; }
  /// Heads without values have only products of 0, so any scale serves them.
  float whole_scale() const {
    return scale.value_or(1 / std::sqrt(static_cast<float>(std::max<std::int64_t>(q.shape.back(), 1))));
  }
  /// These two count the keys that a query sees on either side of its own. No sequence is longer than their default.
  std::int64_t left() const { return std::min<std::int64_t>(window_left.value_or(kLongestSequence), kLongestSequence); }
  std::int64_t right() const {
    return causal ? 0 : std::min<std::int64_t>(window_right.value_or(kLongestSequence), kLongestSequence);
  }
  std::int64_t mean_queries() const { return cu_seqlens_q ? each_of(query_rows()) : query_rows(); }
  std::int64_t mean_keys() const { return cu_seqlens_k ? each_of(key_rows()) : key_rows(); }
  std::int64_t each_of(std::int64_t rows) const { return ceil_div(rows, std::max<std::int64_t>(sequences(), 1)); }
  /// A weight is dropped if its random word is below the threshold, and otherwise multiplied by the factor.
  u32 dropout_threshold() const { return static_cast<u32>(std::min(double{dropout} * 0x1p32, 0x1p32 - 1)); }
  float dropout_factor() const { return dropout < 1 ? 1 / (1 - dropout) : 0; }
};

}  // namespace kachel::detail::op
