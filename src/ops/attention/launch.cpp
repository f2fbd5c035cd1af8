// Poses the problem of attention's forward pass, fills in the kernel's arguments and launches it.
#include "ops/attention/arguments.hpp"
#include "ops/attention/entry.hpp"
#include "ops/kv_cache/heads.hpp"
#include "ops/kv_cache/stacked_parts.hpp"

namespace kachel::detail::op {
namespace {

/// TMA is slower than threads where rows start inside a sector, as heads of 72 do.
constexpr int kSectorBytes = 32;
constexpr std::int64_t kLongSequence = 768;

bool may_be_mapped(const Attention& call, const Hardware& hardware) {
  return traits_of(hardware.arch).warpgroups && !call.block_table && call.k.type == call.q.type;
}

AttentionProblem problem_of(const Attention& call, const Hardware& hardware, bool invariant) {
  AttentionProblem problem = facts_of(call);
  problem.aligned &= has_aligned_heads(call.out);
  if (invariant) return problem;
  const std::int64_t rows = call.mean_queries() * call.group();
  // Packed sequences with a low mean may still have a long one among them.
  problem.rows = rows <= kWarpRows                  ? RowClass::decoding
                 : rows <= 64 && !call.cu_seqlens_q ? RowClass::few
                                                    : RowClass::prefill;
  problem.mappable = problem.rows == RowClass::prefill && problem.aligned &&
                     (call.group() == 1 || call.mean_queries() > 96) && may_be_mapped(call, hardware) &&
                     is_mappable(call.q, kSectorBytes) && is_mappable(call.k, kSectorBytes) &&
                     is_mappable(call.v, kSectorBytes);
  const std::int64_t blocks = call.sequences() * call.kv_heads() * ceil_div<std::int64_t>(rows, 128);
  problem.is_large = blocks > 2 * std::int64_t{hardware.sm_count} &&
                     (problem.rows != RowClass::prefill || call.mean_queries() >= kLongSequence);
  return problem;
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

/// More than this share of the L2 would be evicted before its use.
PrefetchArguments prefetch_of(const Array& bytes, std::int64_t blocks, const Hardware& hardware) {
  constexpr double kShareOfTheL2 = 0.28;
  constexpr int kAlignment = 128;
  if (!bytes || bytes.strides[0] != 1) return {};
  const auto skipped = static_cast<std::int64_t>((0 - std::bit_cast<std::uintptr_t>(bytes.data)) % kAlignment);
  const auto most = static_cast<std::int64_t>(kShareOfTheL2 * static_cast<double>(hardware.l2_bytes));
  const std::int64_t pieces = std::min(bytes.shape[0] - skipped, most) / PrefetchArguments::kPieceBytes;
  if (pieces <= 0) return {};
  const std::int64_t sharers = std::min<std::int64_t>(blocks, hardware.sm_count);
  return {static_cast<const char*>(bytes.data) + skipped, static_cast<int>(pieces), static_cast<int>(blocks - sharers),
          static_cast<int>(sharers)};
}

void launch_kernel(Launcher& launcher, const Plan<AttentionKernels>& plan, const Attention& call,
                   MappedAttentionArguments& arguments, std::int64_t jobs) {
  const AttentionConfig& config = plan.config();
  const LaunchShape shape = shape_for_jobs(launcher, config, arguments.call, jobs, call.mean_keys());
  arguments.call.prefetch = prefetch_of(call.prefetch, shape.blocks, launcher.hardware());
  if (!config.specialised) return launcher.launch(plan, shape, arguments.call);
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
  a = arguments_of(*this);
  a.out = heads_in(out);
  if (return_lse) a.lse = lse_array(lse);
  // TMA loads the queries of one head, and threads those of several.
  const std::int64_t tiles = set_tiles(a, kv_heads(), config.rows, config.tma ? 1 : config.rows, true);

  const std::int64_t seen = std::min(mean_keys(), left() + right() + a.tile_queries.value);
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
