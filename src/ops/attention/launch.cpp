// Poses attention's problem, fills in the kernel's arguments and launches it.
#include "gpu/swizzled_map.hpp"
#include "ops/attention/entry.hpp"
#include "ops/kv_cache/heads.hpp"
#include "ops/kv_cache/stacked_parts.hpp"

namespace kachel::detail::op {
namespace {

constexpr int kVectorBytes = 16;
constexpr std::int64_t kLongSequence = 768;

std::int64_t mean_queries(const Attention& call) {
  return call.cu_seqlens_q ? ceil_div(call.query_rows(), std::max<std::int64_t>(call.sequences(), 1))
                           : call.query_rows();
}

std::int64_t mean_keys(const Attention& call) {
  return call.cu_seqlens_k ? ceil_div(call.key_rows(), std::max<std::int64_t>(call.sequences(), 1)) : call.key_rows();
}

bool is_aligned(const Array& array) { return has_no_elements(array.shape) || widest_access(array) >= kVectorBytes; }

/// Only the batch may be broadcast, which the kernel sees from its stride. TMA is slower than threads where rows start
/// inside a sector, as heads of 72 do.
bool is_mappable(const Array& array) {
  constexpr int kSectorBytes = 32;
  constexpr std::int64_t kStrideLimit = std::int64_t{1} << 39;
  const Extents shape = with_batch(array.shape, 1);
  const Extents strides = with_batch(array.strides, 0);
  for (std::size_t dim = 0; dim < 3; ++dim) {
    if (shape[dim] > 1 && (strides[dim] < (dim == 0 ? 0 : 1) || strides[dim] >= kStrideLimit)) return false;
  }
  return !has_no_elements(shape) && line_alignment(array) >= kSectorBytes;
}

bool may_be_mapped(const Attention& call, const Hardware& hardware) {
  return traits_of(hardware.arch).warpgroups && !call.block_table && call.k.type == call.q.type;
}

AttentionProblem problem_of(const Attention& call, const Hardware& hardware, bool invariant) {
  AttentionProblem problem{
      .head_size = static_cast<int>(call.q.shape.back()),
      .value_size = static_cast<int>(call.v.shape.back()),
      .type = call.q.type,
      .cache_type = call.k.type,
      .bias_type = call.bias ? call.bias.type : Type::fp32,
      .has_bias = static_cast<bool>(call.bias),
      .has_alibi = static_cast<bool>(call.alibi_slopes),
      .has_soft_cap = call.softcap.has_value(),
      .odd_scale = call.whole_scale() <= 0,
      .aligned = is_aligned(call.q) && is_aligned(call.k) && is_aligned(call.v) && is_aligned(call.out)};
  if (invariant) return problem;
  const std::int64_t rows = mean_queries(call) * call.group();
  // Packed sequences with a low mean may still have a long one among them.
  problem.rows = rows <= kWarpRows                  ? RowClass::decoding
                 : rows <= 64 && !call.cu_seqlens_q ? RowClass::few
                                                    : RowClass::prefill;
  problem.mappable = problem.rows == RowClass::prefill && problem.aligned &&
                     (call.group() == 1 || mean_queries(call) > 96) && may_be_mapped(call, hardware) &&
                     is_mappable(call.q) && is_mappable(call.k) && is_mappable(call.v);
  const std::int64_t blocks = call.sequences() * call.kv_heads() * ceil_div<std::int64_t>(rows, 128);
  problem.is_large = blocks > 2 * std::int64_t{hardware.sm_count} &&
                     (problem.rows != RowClass::prefill || mean_queries(call) >= kLongSequence);
  return problem;
}

StridedArray row_of(const Array& vector) { return vector ? strided(as_row(as_vector(vector))) : StridedArray{}; }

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

/// A stride of a dimension of one element may be anything, and a sequence that has no such dimension must add nothing.
HeadArray heads_in(const ConstTensor& tensor) {
  HeadArray array = head_array(tensor);
  if (tensor.shape[0] == 1) array.outer_stride = 0;
  return array;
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

void set_arrays(AttentionArguments& a, const Attention& call) {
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
  a.out = heads_in(call.out);
  if (call.return_lse) a.lse = lse_array(call.lse);
}

void set_scores(AttentionArguments& a, const Attention& call) {
  a.bottom_right = call.align == Alignment::bottom_right;
  a.left = static_cast<int>(call.left());
  a.right = static_cast<int>(call.right());
  a.scale = call.whole_scale();
  a.soft_cap = call.softcap.value_or(0);
  a.sinks = per_head(call.sinks, call.heads());
  a.slopes = per_head(call.alibi_slopes, call.heads());
  a.k_scales = per_head(call.k_scale, call.kv_heads());
  a.v_scales = per_head(call.v_scale, call.kv_heads());
  // Packed rows of no sequence have no biases.
  if (call.bias && !has_no_elements(call.bias.shape) && call.sequences() > 0) set_bias(a, call.bias);
}

/// Returns the most tiles that the call can have. TMA loads the queries of one head, and threads those of several.
std::int64_t set_tiles(AttentionArguments& a, const Attention& call, const AttentionConfig& config) {
  a.group = static_cast<int>(call.group());
  a.chunks_in_group = Divisor::of(config.tma ? a.group : ceil_div(a.group, config.rows));
  a.tile_heads = Divisor::of(ceil_div(a.group, a.chunks_in_group.value));
  a.tile_queries = Divisor::of(config.rows / a.tile_heads.value);
  a.chunks = Divisor::of(static_cast<int>(call.kv_heads()) * a.chunks_in_group.value);
  const std::int64_t rows = call.query_rows();
  const std::int64_t whole = ceil_div<std::int64_t>(rows, a.tile_queries.value);
  return a.chunks.value * (call.cu_seqlens_q ? std::min(rows, whole + call.sequences() + 1) : whole * call.sequences());
}

/// Has the kernel write its results as stacked parts in the scratch, if there is room for them.
std::optional<StackedParts> redirect_to_parts(AttentionArguments& a, const Attention& call, Launcher& launcher,
                                              int count) {
  const std::optional<StackedParts> parts = StackedParts::in_scratch(launcher, count, call.out);
  if (!parts) return std::nullopt;
  a.out = head_array(parts->first_out);
  a.lse = lse_array(parts->first_lse);
  a.out_step = parts->out_step;
  a.lse_step = parts->lse_step;
  return parts;
}

/// With `has_starts` it is the map of keys or values that MappedAttentionArguments describes.
TensorMap map_of(const Launcher& launcher, const Array& array, int lines, int swizzle_bytes, bool has_starts) {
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

void launch_kernel(Launcher& launcher, const Plan<AttentionKernels>& plan, const Attention& call,
                   MappedAttentionArguments& arguments, std::int64_t jobs) {
  const AttentionConfig& config = plan.config();
  const Hardware& hardware = launcher.hardware();
  const AttentionResources resources(config, hardware.arch);
  LaunchShape shape{jobs, resources.threads, arguments.call.cluster.value, resources.shared_bytes, /*overlap=*/true};
  if (!config.specialised) return launcher.launch(plan, shape, arguments.call);

  // The simulator is quickest with few blocks, and they then take several jobs each, as on a full GPU.
  shape.blocks = std::min<std::int64_t>(jobs, launcher.checks_accesses() ? 3 : hardware.sm_count);
  const bool is_triangular = call.right() < mean_keys(call) / 2 && call.left() > mean_keys(call) / 2;
  arguments.call.paired = config.pair_tiles && is_triangular && arguments.call.splits.value == 1 && jobs > shape.blocks;
  if (config.tma) {
    arguments.q = map_of(launcher, call.q, config.rows, config.swizzle_bytes, false);
    arguments.k = map_of(launcher, call.k, config.keys, config.swizzle_bytes, true);
    arguments.v = map_of(launcher, call.v, config.keys, config.swizzle_bytes, true);
  }
  launcher.launch(plan, shape, arguments);
}

}  // namespace

void Attention::launch(Launcher& launcher) const {
  const auto& plan =
      launcher.plan<AttentionKernels>(problem_of(*this, launcher.hardware(), launcher.batch_invariant()));
  const AttentionConfig& config = plan.config();
  MappedAttentionArguments arguments{};
  AttentionArguments& a = arguments.call;
  set_arrays(a, *this);
  set_scores(a, *this);
  const std::int64_t tiles = set_tiles(a, *this, config);
  if (tiles > kLargestDimension / 2) {
    throw BadCall(fmt::format("q has shape {}, which is {} tiles, and a call has fewer than 2^30. Split it",
                              shape_text(q.shape), tiles));
  }

  const std::int64_t seen = std::min(mean_keys(*this), left() + right() + a.tile_queries.value);
  const KeySplit split = split_keys(config, launcher.hardware(), tiles, ceil_div<std::int64_t>(seen, config.keys));
  // Parts in the scratch have only a log-sum-exp, in which a finite mask's huge value would drown their totals.
  const bool may_be_huge = bias && bias.type != Type::uint8;
  const bool may_split =
      split.parts > 1 && !may_be_huge && tiles * split.parts * split.cluster <= kLargestDimension / 2;
  const auto parts = may_split ? redirect_to_parts(a, *this, launcher, split.parts) : std::nullopt;
  a.cluster = Divisor::of(split.cluster);
  a.splits = Divisor::of(split.cluster * (parts ? split.parts : 1));
  launch_kernel(launcher, plan, *this, arguments, tiles * a.splits.value);
  if (parts) parts->merge(launcher, out, return_lse ? &lse : nullptr);
}

std::vector<KernelSource> Attention::kernels_for_other_sizes(const Hardware& hardware, std::string_view config) const {
  if (has_no_elements({heads(), kv_heads()})) return {};
  const Constraints<AttentionConfig> constraints(config);
  AttentionProblem problem = problem_of(*this, hardware, constraints.batch_invariant());
  std::vector<KernelSource> sources;
  if (constraints.pins_any() || constraints.batch_invariant()) return sources;
  const auto add = [&](RowClass rows, bool mappable) {
    problem.rows = rows;
    problem.mappable = mappable;
    for (const bool is_large : {false, true}) {
      problem.is_large = is_large;
      sources.push_back(Plan<AttentionKernels>(problem, hardware, constraints).source({}));
    }
  };
  for (const RowClass rows : {RowClass::decoding, RowClass::few, RowClass::prefill}) add(rows, false);
  if (may_be_mapped(*this, hardware)) add(RowClass::prefill, true);
  sources.push_back(StackedParts::kernel(out));
  return sources;
}

}  // namespace kachel::detail::op
