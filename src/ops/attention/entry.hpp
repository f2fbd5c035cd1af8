// The entry of `attention` in the table of operators.
#pragma once

#include "kachel/host/attention.hpp"
#include "op/entry.hpp"
#include "ops/attention/plan.hpp"

namespace kachel::detail::op {

template <>
ValueNames value_names<Alignment>();

struct Attention {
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
  bool return_lse = false;
  Array out = {};
  Array lse = {};  ///< It is empty without return_lse.

  static constexpr std::string_view kName = "attention";
  static Parameters parameters();

  void check(Results& results);
  void launch(Launcher& launcher) const;
  std::vector<KernelSource> kernels_for_other_sizes(const Hardware& hardware, std::string_view config) const;

  ExpectedRow reference(const Array& result, const Extents& index) const;
  double operations() const;
  std::optional<double> sample_value(const Array& input, std::int64_t index, double uniform) const;
  static Attention sample(Sampler& draw);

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
};

}  // namespace kachel::detail::op
