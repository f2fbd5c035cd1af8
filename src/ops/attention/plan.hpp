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
  bool has_dropout = false;
  bool has_bias_gradient = false;
  AttentionPass pass = AttentionPass::forward;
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

/// Fills in what follows from the problem.
AttentionConfig with_facts(AttentionConfig config, const AttentionProblem& problem);

struct KeySplit {
  int cluster = 1;  ///< So many blocks merge in shared memory.
  int parts = 1;    ///< So many such clusters write partial results, which a second kernel merges.
};

/// The call has `tiles` tiles, of at most `steps` steps each.
KeySplit split_keys(const AttentionConfig& config, const Hardware& hardware, std::int64_t tiles, std::int64_t steps);

/// Says whether a warp has the registers for both sums. Otherwise dk and dv each take a kernel.
bool fuses_dk_and_dv(const AttentionProblem& problem, const Hardware& hardware);

/// The kernel for dk has so many tiles, each of which takes up to `steps` steps for each of `group` heads.
struct GroupWorkload {
  int group = 1;
  std::int64_t tiles = 0;
  std::int64_t steps = 0;
  bool is_triangular = false;
};

/// With fewer than the whole group, more SMs have work, but their sums must pass through the scratch.
int heads_in_job(const AttentionConfig& config, const Hardware& hardware, const GroupWorkload& work);

}  // namespace kachel::detail::op
