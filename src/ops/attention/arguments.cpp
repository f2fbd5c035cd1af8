#include "ops/attention/arguments.hpp"

#include "gpu/swizzled_map.hpp"
#include "ops/kv_cache/heads.hpp"

namespace kachel::detail::op {
namespace {

StridedArray matrix_of(const Array& array) {
  return {array.data, static_cast<int>(array.shape[0]), static_cast<int>(array.shape[1]), array.strides[0],
          array.strides[1]};
}

/// Gives [B, heads] for an array that is that, or [heads], or one number.
StridedArray per_head(const Array& array, std::int64_t heads) {
  if (!array) return {};
  if (count_elements(array.shape) == 1) return {array.data, kLongestSequence, static_cast<int>(heads), 0, 0};
  return array.rank() == 2 ? matrix_of(array)
                           : StridedArray{array.data, kLongestSequence, static_cast<int>(heads), 0, array.strides[0]};
}

void set_bias(AttentionArguments& a, const Array& bias) {
  std::array<std::int64_t, 4> strides = {};
  std::array<std::int64_t, 4> extents{1, 1, kLongestSequence, kLongestSequence};
  for (std::size_t dim = 0; dim < bias.rank(); ++dim) {
    if (bias.shape[dim] == 1) continue;
    strides.at(dim + 4 - bias.rank()) = bias.strides[dim];
    extents.at(dim + 4 - bias.rank()) = bias.shape[dim];
  }
  a.bias = {bias.data, strides[0], strides[2], strides[1], strides[3]};
  a.bias_rows = static_cast<int>(extents[2]);
  a.bias_cols = static_cast<int>(extents[3]);
}

void set_arrays(AttentionArguments& a, const AttentionInputs& call) {
  a.query_ends = row_of(call.cu_seqlens_q);
  a.key_ends = row_of(call.cu_seqlens_k);
  a.key_lengths = row_of(call.seqlens_k);
  a.sequences = static_cast<int>(call.sequences());
  a.query_rows = static_cast<int>(call.query_rows());
  a.key_rows = static_cast<int>(call.key_rows());
  a.pages = call.block_table ? static_cast<int>(call.k.shape[0]) : a.sequences;
  if (call.block_table && a.key_rows > 0) {
    a.table = matrix_of(call.block_table);
    a.page_size = Divisor::of(static_cast<int>(call.k.shape[1]));
  }
  a.head_size = static_cast<int>(call.q.shape.back());
  a.value_size = static_cast<int>(call.v.shape.back());
  a.q = heads_in(call.q);
  a.k = heads_in(call.k);
  a.v = heads_in(call.v);
}

void set_scores(AttentionArguments& a, const AttentionInputs& call) {
  a.bottom_right = call.align == Alignment::bottom_right;
  a.left = static_cast<int>(call.left());
  a.right = static_cast<int>(call.right());
  a.scale = call.whole_scale();
  a.soft_cap = call.softcap.value_or(0);
  a.sinks = per_head(call.sinks, call.heads());
  a.slopes = per_head(call.alibi_slopes, call.heads());
  a.k_scales = per_head(call.k_scale, call.kv_heads());
  a.v_scales = per_head(call.v_scale, call.kv_heads());
  a.dropout = {call.dropout_threshold(), call.dropout_factor(), static_cast<u64>(call.seed.value_or(0)),
               per_head(call.device_seed, call.device_seed ? count_elements(call.device_seed.shape) : 0)};
  // Packed rows of no sequence have no biases.
  if (call.bias && !has_no_elements(call.bias.shape) && call.sequences() > 0) set_bias(a, call.bias);
}

}  // namespace

bool has_aligned_heads(const ConstTensor& array) {
  constexpr int kVectorBytes = 16;
  return has_no_elements(array.shape) || widest_access(array) >= kVectorBytes;
}

/// Only the batch may be broadcast, which the kernel sees from its stride.
bool is_mappable(const ConstTensor& array, int alignment) {
  constexpr std::int64_t kStrideLimit = std::int64_t{1} << 39;
  const Extents shape = with_batch(array.shape, 1);
  const Extents strides = with_batch(array.strides, 0);
  for (std::size_t dim = 0; dim < 3; ++dim) {
    if (shape[dim] > 1 && (strides[dim] < (dim == 0 ? 0 : 1) || strides[dim] >= kStrideLimit)) return false;
  }
  return !has_no_elements(shape) && has_aligned_heads(array) && line_alignment(array) >= alignment;
}

AttentionProblem facts_of(const AttentionInputs& call) {
  return {.head_size = static_cast<int>(call.q.shape.back()),
          .value_size = static_cast<int>(call.v.shape.back()),
          .type = call.q.type,
          .cache_type = call.k.type,
          .bias_type = call.bias ? call.bias.type : Type::fp32,
          .has_bias = static_cast<bool>(call.bias),
          .has_alibi = static_cast<bool>(call.alibi_slopes),
          .has_soft_cap = call.softcap.has_value(),
          .odd_scale = call.whole_scale() <= 0,
          .aligned = has_aligned_heads(call.q) && has_aligned_heads(call.k) && has_aligned_heads(call.v),
          .has_dropout = call.dropout > 0};
}

StridedArray row_of(const Array& vector) { return vector ? strided(as_row(as_vector(vector))) : StridedArray{}; }

HeadArray heads_in(const ConstTensor& tensor) {
  HeadArray array = head_array(tensor);
  if (tensor.shape[0] == 1) array.outer_stride = 0;
  return array;
}

AttentionArguments arguments_of(const AttentionInputs& call) {
  AttentionArguments a;
  a.group = static_cast<int>(call.group());
  a.splits = a.cluster = Divisor::of(1);
  set_arrays(a, call);
  set_scores(a, call);
  return a;
}

std::int64_t set_tiles(AttentionArguments& a, std::int64_t kv_heads, int rows, int chunk_heads, bool side_by_side) {
  a.chunks_in_group = Divisor::of(ceil_div(a.group, chunk_heads));
  a.chunk_heads = ceil_div(a.group, a.chunks_in_group.value);
  a.tile_heads = Divisor::of(side_by_side ? a.chunk_heads : 1);
  a.tile_queries = Divisor::of(rows / a.tile_heads.value);
  a.chunks = Divisor::of(static_cast<int>(kv_heads) * a.chunks_in_group.value);
  const std::int64_t whole = ceil_div<std::int64_t>(a.query_rows, a.tile_queries.value);
  const std::int64_t tiles =
      a.chunks.value *
      (a.query_ends.cols > 0 ? std::min<std::int64_t>(a.query_rows, whole + a.sequences + 1) : whole * a.sequences);
  if (tiles > kLargestDimension / 2)
    throw BadCall(fmt::format("the call has {} tiles of rows, but must have fewer than 2^30. Split it", tiles));
  return tiles;
}

LaunchShape shape_for_jobs(const Launcher& launcher, const AttentionConfig& config, AttentionArguments& a,
                           std::int64_t jobs, std::int64_t keys) {
  const Hardware& hardware = launcher.hardware();
  const AttentionResources resources(config, hardware.arch);
  LaunchShape shape{jobs, resources.threads, a.cluster.value, resources.shared_bytes, /*overlap=*/true};
  if (!config.specialised) return shape;
  // The simulator is quickest with few blocks, and they then take several jobs each, as on a full GPU.
  shape.blocks = std::min<std::int64_t>(jobs, launcher.checks_accesses() ? 3 : hardware.sm_count);
  const auto [towards_diagonal, away] =
      config.is_transposed() ? std::pair(a.left, a.right) : std::pair(a.right, a.left);
  const bool is_triangular = towards_diagonal < keys / 2 && away > keys / 2;
  a.paired = config.pair_tiles && is_triangular && a.splits.value == 1 && jobs > shape.blocks;
  return shape;
}

TensorMap map_of(const Launcher& launcher, const ConstTensor& array, int lines, int swizzle_bytes, bool has_starts) {
  Extents shape = with_batch(array.shape, 1);
  Extents strides = with_batch(array.strides, 0);
  if (strides[0] == 0) shape[0] = 1;
  for (std::size_t dim = 0; dim < 3; ++dim) strides[dim] = shape[dim] == 1 ? shape[3] : strides[dim];
  const ConstTensor tensor =
      has_starts
          ? ConstTensor(array.data, array.type, array.device, {shape[0], shape[2], shape[1] + 1, lines, shape[3]},
                        {strides[0], strides[2], strides[1], strides[1], 1})
          : ConstTensor(array.data, array.type, array.device, {shape[0], shape[2], shape[1], shape[3]},
                        {strides[0], strides[2], strides[1], 1});
  return launcher.tensor_map(swizzled_map(tensor, lines, swizzle_bytes));
}

}  // namespace kachel::detail::op
