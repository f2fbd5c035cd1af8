// What an attention kernel is compiled for, and the threads and shared memory that follow. The host uses it too.
#pragma once

#include "kachel/pipeline/shared_plan.hpp"
#include "kachel/pipeline/warp_split.hpp"

namespace kachel::detail {

/// In both kernels a warp computes so many rows, each of which is one query of one head.
inline constexpr int kWarpRows = 16;

/// The backward pass has a kernel for the gradient of q, and one or two for those of k and v. The latter solve the
/// transposed problem, in which keys and queries have changed places. All that is said of queries then holds for keys.
enum class AttentionPass : u8 { forward, dq, dk, dv, dkv };

/// The backward pass has so many statistics of each row, rounded up to what a warp copies at once.
inline constexpr int kStatisticPlanes = 4;

struct AttentionConfig {
  int rows = 128;  ///< A block computes so many rows, and takes so many keys in a step.
  int keys = 128;
  int stages = 2;
  int key_warps = 1;  ///< In the warp loop so many warps share each step's keys, and merge their results at the end.
  int blocks_per_sm = 1;
  int query_stages = 1;
  int swizzle_bytes = 128;
  int splits = 0;   ///< So many blocks share a tile's keys, or for dk and dv its heads. With 0 the call's sizes decide.
  int cluster = 0;  ///< So many of those merge their results in shared memory. With 0 the call's sizes decide.
  int head_size = 0;  ///< This and the next are rounded up to what the matrix instructions take.
  int value_size = 0;
  u16 early_keys = 0;  ///< A consumer weighs so many keys of a step before the product of the step before has ended.

  bool specialised = false;  ///< Producer warps load, and consumer warpgroups run wgmma.
  bool tma = false;
  bool query_in_registers = false;
  bool staged_output = false;  ///< Results pass through shared memory, so that they leave in whole lines.
  bool ping_pong = true;

  Type type = Type::bf16;
  Type cache_type = Type::bf16;
  Type bias_type = Type::fp32;  ///< uint8 stands for a boolean mask.
  bool has_bias = false;
  bool has_alibi = false;
  bool has_soft_cap = false;
  /// The scale is not positive, so the largest product is not the largest score. In the backward pass it also stands
  /// for the scales of a cache that has been widened.
  bool odd_scale = false;
  bool aligned = true;     ///< The heads of q, k, v and out are whole, aligned vectors of 16 bytes.
  bool invariant = false;  ///< Steps start at multiples of `keys`, so that no row depends on its tile.
  bool pair_tiles = true;

  AttentionPass pass = AttentionPass::forward;
  bool has_dropout = false;
  bool has_bias_gradient = false;

  KACHEL_CONSTEXPR bool is_backward() const { return pass != AttentionPass::forward; }
  KACHEL_CONSTEXPR bool is_transposed() const { return is_backward() && pass != AttentionPass::dq; }
  /// The gradients of q and k come from that of the scores, and that of v from the weights alone.
  KACHEL_CONSTEXPR bool needs_score_gradients() const { return is_backward() && pass != AttentionPass::dv; }
  KACHEL_CONSTEXPR bool gives_dv() const { return pass == AttentionPass::dv || pass == AttentionPass::dkv; }
  /// Gradients leave through the stage in which their job's rows have come, if the next job has another one.
  KACHEL_CONSTEXPR bool stages_in_queries() const {
    return staged_output && query_stages > 1 && needs_score_gradients();
  }

  KACHEL_CONSTEXPR bool has_added_bias() const { return has_bias && bias_type != Type::uint8; }

  /// Otherwise the scale is folded into the softmax's exponent, which costs nothing.
  KACHEL_CONSTEXPR bool scales_first() const {
    return has_added_bias() || has_alibi || has_soft_cap || odd_scale || cache_type != type;
  }

  /// A consumer's thread needs so many for its scores, weights, sums and queries.
  KACHEL_CONSTEXPR int fragment_registers() const {
    if (!is_backward())
      return keys / 2 + (keys + early_keys) / 4 + value_size / 2 + (query_in_registers ? head_size / 4 : 0);
    if (!needs_score_gradients()) return value_size / 2 + keys / 2 + keys / 4;
    return (head_size + (gives_dv() ? value_size : 0)) / 2 + (has_soft_cap ? 3 : 2) * keys / 2;
  }
};

/// How keys and values get into their stages, where TMA does not bring them.
enum class CopyPath : u8 {
  async,   ///< cp.async copies them as they are.
  held,    ///< They wait in registers while the step before them is computed.
  looped,  ///< They pass through few registers, piece by piece.
};

/// The most blocks of a cluster that merge their results.
inline constexpr int kMostMergingBlocks = 8;

struct AttentionResources {
  static constexpr int kJobBytes = 80;
  static constexpr int kJobStages = 8;

  int threads = 0;
  WarpSplit split = {};
  CopyPath path = CopyPath::async;
  Type stage_type = Type::bf16;
  int key_width = 0;  ///< A stage has so many columns, which is a multiple of its swizzle's.
  int value_width = 0;
  int result_pitch = 0;  ///< So many elements lie between the rows of `results`.
  SharedBuffers queries = {};
  SharedBuffers seconds = {};  ///< In the backward pass a job's rows have a second operand.
  SharedBuffers keys = {};
  SharedBuffers values = {};
  SharedBuffers results = {};  ///< There is one for each warp. In the warp loop they take the place of the stages.
  SharedBuffers endings = {};
  SharedBuffers statistics = {};
  SharedBuffers jobs = {};
  SharedBuffers barriers = {};  ///< There is a pair for each stage of each ring.
  int shared_bytes = 0;

  KACHEL_CONSTEXPR AttentionResources(const AttentionConfig& c, Arch arch) {
    const bool copies_codes = !c.specialised || c.cache_type == c.type;
    const bool is_async = !is_amd(arch) && c.aligned && copies_codes;
    const bool is_held = !c.specialised && c.aligned && c.head_size + c.value_size <= 256 && c.stages > 1;
    path = is_async ? CopyPath::async : is_held ? CopyPath::held : CopyPath::looped;
    stage_type = is_async ? c.cache_type : c.type;
    key_width = round_up(c.head_size, c.swizzle_bytes / 2);
    value_width = round_up(c.value_size, c.swizzle_bytes / 2);
    const int key_bytes = c.keys * bits_of(stage_type) / 8;
    queries = {0, c.specialised ? 2 * c.rows * key_width : 0, c.query_stages};
    seconds = queries.then(c.specialised && c.needs_score_gradients() ? 2 * c.rows * value_width : 0, c.query_stages);
    keys = seconds.then(key_bytes * key_width, c.stages, 1024);
    values = keys.then(key_bytes * value_width, c.stages, 1024);
    c.specialised ? add_roles(c, arch) : add_merging(c, arch);
  }

 private:
  KACHEL_CONSTEXPR void add_roles(const AttentionConfig& c, Arch arch) {
    const int consumers = c.rows / kWarpRows * 32;
    const int producer_registers = !c.tma ? 56 : consumers > 256 ? 32 : c.fragment_registers() > 192 ? 24 : 40;
    split = split_warps(arch, consumers, 128, c.blocks_per_sm, producer_registers);
    threads = split.all;
    result_pitch = (c.is_backward() ? greater(c.head_size, c.value_size) : c.value_size) + 8;
    const bool has_staging = c.staged_output && !c.stages_in_queries();
    results = values.then(has_staging ? 2 * kWarpRows * result_pitch : 0, c.rows / kWarpRows, 16);
    statistics =
        results.then(c.is_transposed() ? 4 * (c.has_added_bias() ? kStatisticPlanes : 2) * c.keys : 0, c.stages, 16);
    jobs = statistics.then(kJobBytes, kJobStages, 16);
    const int of_backward = c.is_backward() ? c.query_stages + c.stages : 0;
    barriers = jobs.then(16, kJobStages + c.query_stages + 2 * c.stages + of_backward, 8);
    shared_bytes = barriers.end();
  }

  KACHEL_CONSTEXPR void add_merging(const AttentionConfig& c, Arch arch) {
    const int warps = c.rows / kWarpRows * c.key_warps;
    threads = warps * traits_of(arch).lanes;
    result_pitch = c.value_size + 8;
    results = {0, c.key_warps > 1 ? 4 * kWarpRows * result_pitch : 0, warps};
    endings = results.then(16 * kWarpRows, warps, 16);
    shared_bytes = greater(values.end(), endings.end());
  }
};

}  // namespace kachel::detail
