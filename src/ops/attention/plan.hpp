// Chooses attention's kernel, and how many blocks share a tile's keys.
#pragma once

#include "kachel/ops/attention/arguments.hpp"
#include "kachel/ops/attention/config.hpp"
#include "op/plan.hpp"

namespace kachel::detail::op {

/// Says how many rows share a head of k in one sequence. Each class has its own kernel.
enum class RowClass : u8 { decoding, few, prefill };

/// No sequence's length is in it, so a model needs few plans and kernels.
struct AttentionProblem {
  int head_size = 0;
  int value_size = 0;
  Type type = Type::bf16;
  Type cache_type = Type::bf16;
  Type bias_type = Type::fp32;
  bool has_bias = false;
  bool has_alibi = false;
  bool has_soft_cap = false;
  bool odd_scale = false;
  bool aligned = true;
  RowClass rows = RowClass::prefill;
  bool mappable = false;  ///< TMA can load q, k and v, and a tile of one head's queries is well filled.
  bool is_large = false;  ///< The call fills the GPU several times over, and in prefill its sequences are long.
};

template <>
FieldList describe_fields<AttentionProblem>();
template <>
FieldList describe_fields<AttentionConfig>();

struct AttentionKernels {
  using Problem = AttentionProblem;
  using Config = AttentionConfig;
  static constexpr std::string_view kName = "attention";

  static std::vector<Config> candidates(const Problem& problem, const Hardware& hardware,
                                        const Constraints<Config>& constraints);
  static KernelSource source(const Config& config);
};

struct KeySplit {
  int cluster = 1;  ///< So many blocks merge in shared memory.
  int parts = 1;    ///< So many such clusters write partial results, which a second kernel merges.
};

/// The call has `tiles` tiles, of at most `steps` steps each.
KeySplit split_keys(const AttentionConfig& config, const Hardware& hardware, std::int64_t tiles, std::int64_t steps);

}  // namespace kachel::detail::op
