#include "ops/gemm/sum_order.hpp"

#include <algorithm>

namespace kachel::detail {
namespace {

/// Few tokens need segments, which a cluster's blocks share, to fill the SMs. Many pay for them with a second
/// accumulator, and so with smaller tiles. The GPU at hand has no say, so that every Hopper gives the same bits.
int segments_for(const Problem& problem) {
  constexpr std::int64_t kRowsOfABlock = 64;
  constexpr std::int64_t kShortestSegment = 1024;
  constexpr std::int64_t kUsualBusyExperts = 4;
  constexpr std::int64_t kSms = 132;
  // A warpgroup that widens its codes takes them at under half the rate of one that does not.
  const std::int64_t enough = bits_of(problem.b) < bits_of(problem.a) ? 200 : 90;
  const std::int64_t blocks =
      std::max<std::int64_t>(ceil_div(problem.n, kRowsOfABlock), 1) * std::min(problem.experts, kUsualBusyExperts);
  // A grouped launch knows only the typical N and K of its products, which depend on each other's sizes.
  if (blocks >= enough || problem.traits.grouped) return 1;
  const std::int64_t most = std::min<std::int64_t>(problem.k / kShortestSegment, traits_of(Arch::sm90).max_cluster);
  if (most < 2) return 1;
  const auto count = static_cast<int>(std::clamp<std::int64_t>(kSms / blocks, 2, most));
  return static_cast<int>(ceil_div<std::int64_t>(problem.k, segment_k(problem.k, count)));
}

/// The fastest instructions take the most of K at once, which may be more than a group of scales has.
bool fits_groups(const Config& c) { return scaled_k(c) % instruction_of(c).shape.k == 0; }

}  // namespace

std::optional<SumOrder> SumOrder::of(const Problem& problem, Arch arch, const Constraints& constraints) {
  if (!constraints.batch_invariant()) return std::nullopt;
  Config pinned;
  constraints.apply_to(pinned);
  Config model{.arch = arch, .a = problem.a, .b = problem.b, .traits = problem.traits, .preshuffle = problem.packed};
  model.sparse = problem.sparse;
  Config::Unstable& u = model.unstable;
  u.scaling = is_amd(arch) && problem.earliest_scaling == Scaling::fine ? Scaling::late : problem.earliest_scaling;
  if (constraints.pins("unstable.scaling")) u.scaling = pinned.unstable.scaling;
  u.loop = Loop::specialised;
  model.tile.k = 128;
  if (!traits_of(arch).warpgroups || is_scalar(model) || !fits_groups(model)) u.loop = Loop::warp;
  if (constraints.pins("unstable.loop")) u.loop = pinned.unstable.loop;
  // The warp loop may have to fall back on designs whose steps are this short.
  if (!is_specialised(model)) model.tile.k = std::max(swizzle_width(problem.a), kSliceK);
  if (instruction_of(model).sum_type() == Type::int32 && partial_k(model) == 0) return std::nullopt;
  if (is_gfx9(arch) && !fits_groups(model)) u.wave_tile = 32;
  if (constraints.pins("unstable.wave_tile")) u.wave_tile = pinned.unstable.wave_tile;
  u.segments = is_specialised(model) ? segments_for(problem) : 1;
  if (constraints.pins("unstable.segments")) u.segments = pinned.unstable.segments;
  return SumOrder(model);
}

int SumOrder::tile_k_for(const Config& config) const {
  return partial_k(config) == partial_k(model_) ? config.tile.k : model_.tile.k;
}

ConfigError SumOrder::error_in(const Config& config) const {
  const Config::Unstable& u = config.unstable;
  if (u.k_groups != 1) return {"unstable.k_groups", u.k_groups, "batch_invariant needs 1"};
  if (u.stream_k) return {"unstable.stream_k", 1, "batch_invariant needs 0, and a split_k of at most 8"};
  if (config.split_k != 1 && config.split_k != segments()) {
    return {"split_k", config.split_k, "batch_invariant fixes how K is split: leave it out"};
  }
  if (partial_k(config) != partial_k(model_)) {
    return {"tile.k", config.tile.k, "batch_invariant needs partial sums of another length: leave it out"};
  }
  if (u.wave_tile != model_.unstable.wave_tile) {
    return {"unstable.wave_tile", u.wave_tile, "batch_invariant has fixed the other one"};
  }
  return {};
}

}  // namespace kachel::detail
