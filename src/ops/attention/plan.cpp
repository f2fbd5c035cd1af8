#include "ops/attention/plan.hpp"

#include <bit>
#include <numeric>

namespace kachel::detail::op {

KACHEL_VALUE_NAMES(RowClass, "decoding", "few", "prefill")
KACHEL_VALUE_NAMES(AttentionPass, "forward", "dq", "dk", "dv", "dkv")

KACHEL_FIELDS(AttentionProblem, KACHEL_FACT(head_size), KACHEL_FACT(value_size), KACHEL_FACT(type),
              KACHEL_FACT(cache_type), KACHEL_FACT(bias_type), KACHEL_FACT(has_bias), KACHEL_FACT(has_alibi),
              KACHEL_FACT(has_soft_cap), KACHEL_FACT(odd_scale), KACHEL_FACT(aligned), KACHEL_FACT(has_dropout),
              KACHEL_FACT(has_bias_gradient), KACHEL_FACT(pass), KACHEL_FACT(rows), KACHEL_FACT(mappable),
              KACHEL_FACT(is_large))

KACHEL_FIELDS(AttentionConfig, KACHEL_CHOICE(rows), KACHEL_CHOICE(keys), KACHEL_CHOICE(stages),
              KACHEL_CHOICE(key_warps), KACHEL_CHOICE(blocks_per_sm), KACHEL_CHOICE(query_stages),
              KACHEL_CHOICE(swizzle_bytes), KACHEL_LAUNCH_CHOICE(splits), KACHEL_LAUNCH_CHOICE(cluster),
              KACHEL_FACT(head_size), KACHEL_FACT(value_size), KACHEL_CHOICE(early_keys), KACHEL_CHOICE(specialised),
              KACHEL_CHOICE(tma), KACHEL_CHOICE(query_in_registers), KACHEL_CHOICE(staged_output),
              KACHEL_CHOICE(ping_pong), KACHEL_FACT(type), KACHEL_FACT(cache_type), KACHEL_FACT(bias_type),
              KACHEL_FACT(has_bias), KACHEL_FACT(has_alibi), KACHEL_FACT(has_soft_cap), KACHEL_FACT(odd_scale),
              KACHEL_FACT(aligned), KACHEL_FACT(invariant), KACHEL_LAUNCH_CHOICE(pair_tiles), KACHEL_FACT(pass),
              KACHEL_FACT(has_dropout), KACHEL_FACT(has_bias_gradient))

namespace {

constexpr int kMostSplits = 256;
constexpr int kStepsOfAMerge = 4;  // The second launch takes about as long as so many steps.

using Designs = std::vector<AttentionConfig>;

int warp_loop_size(int size) { return round_up(std::max(size, 1), size > 128 ? 64 : 32); }

/// Each tile comes with less and less shared memory, so that the first that fits is the best.
Designs specialised_designs(const AttentionProblem& problem, bool tma) {
  Designs designs;
  const auto add = [&](int rows, int keys, int stages, u16 early_keys) {
    const AttentionConfig tile{.rows = rows,
                               .keys = keys,
                               .stages = stages,
                               .early_keys = early_keys,
                               .specialised = true,
                               .tma = tma,
                               .staged_output = true};
    if (rows == 128 && problem.head_size <= 128 && tma && !problem.has_bias)
      designs.emplace_back(tile).query_in_registers = true;
    designs.emplace_back(tile).query_stages = 2;
    designs.push_back(tile);
    designs.emplace_back(tile).staged_output = false;
  };
  const int widest = std::max(problem.head_size, problem.value_size);
  if (problem.has_bias) add(128, widest > 128 ? 48 : 64, 2, 0);
  if (widest <= 64 && problem.is_large) add(192, 128, 3, 0);
  if (widest <= 64) add(128, 128, 3, 64);
  for (const int keys : {128, 96, 80, 64}) add(128, keys, 2, 32);
  return designs;
}

Designs warp_loop_designs(const AttentionProblem& problem, const Hardware& hardware) {
  Designs designs;
  const auto add = [&](int rows, int key_warps, int keys, int stages, int blocks_per_sm) {
    designs.push_back(
        {.rows = rows, .keys = keys, .stages = stages, .key_warps = key_warps, .blocks_per_sm = blocks_per_sm});
  };
  const bool is_wide = warp_loop_size(problem.head_size) + warp_loop_size(problem.value_size) > 256;
  const bool is_async = !is_amd(hardware.arch) && problem.aligned;
  const int fewest_keys = is_gfx9(hardware.arch) ? 32 : 16;
  if (problem.rows == RowClass::decoding) {
    // With room for two blocks, the next kernel starts while this one runs. A large call gains more from many blocks.
    if (is_async && !is_wide && !problem.is_large) add(16, 4, 128, 3, 2);
    if (is_async) add(16, 4, 64, 3, 2);
    if (is_async) add(16, 4, 64, 3, 1);
    add(16, 64 / fewest_keys, 64, 1, 1);
    add(16, 2, 2 * fewest_keys, 1, 1);
  }
  if (!is_wide && is_async && !problem.has_bias) add(64, 1, 64, 2, 2);
  if (is_wide && hardware.arch == Arch::gfx1201) add(64, 1, 16, 1, 1);
  add(64, 1, 32, is_async || !is_wide ? 2 : 1, 1);
  return designs;
}

/// The first that fits is the best. A step's operands serve two turns, so a third stage counts for more than long
/// steps.
Designs specialised_gradient_designs() {
  Designs designs;
  for (const auto& [query_stages, stages] : {std::pair(2, 3), {1, 3}, {1, 2}}) {
    for (const int keys : {128, 64, 48, 32}) {
      // Shorter steps are not worth a second stage of rows.
      if (query_stages > 1 && keys < 48) continue;
      for (const bool staged : {true, false}) {
        designs.push_back({.keys = keys,
                           .stages = stages,
                           .query_stages = query_stages,
                           .specialised = true,
                           .tma = true,
                           .staged_output = staged});
      }
    }
  }
  return designs;
}

/// Warps hold their rows' operands in registers, unless the heads are wide.
Designs warp_gradient_designs(const AttentionProblem& problem, const Hardware& hardware) {
  const int sizes = warp_loop_size(problem.head_size) + warp_loop_size(problem.value_size);
  const bool is_async = !is_amd(hardware.arch) && problem.aligned;
  const int most_held = is_gfx9(hardware.arch) ? 256 : hardware.arch == Arch::gfx1201 ? 64 : 128;
  const bool is_tight = hardware.arch == Arch::gfx1201 ? sizes > 64 : !is_gfx9(hardware.arch) && sizes > 256;
  return {{.rows = is_tight && !is_amd(hardware.arch) ? 32 : 64,
           .keys = is_tight ? 16 : 32,
           .stages = is_async ? 2 : 1,
           .query_in_registers = sizes <= most_held}};
}

Designs designs_for(const AttentionProblem& problem, const Hardware& hardware, bool is_pinned) {
  Designs designs;
  const auto add = [&](const Designs& more) { designs.insert(designs.end(), more.begin(), more.end()); };
  if (problem.pass != AttentionPass::forward) {
    if (problem.mappable) add(specialised_gradient_designs());
    add(warp_gradient_designs(problem, hardware));
    return designs;
  }
  if (problem.rows == RowClass::prefill) add(specialised_designs(problem, problem.mappable));
  add(warp_loop_designs(problem, hardware));
  if (is_pinned) add(specialised_designs(problem, false));
  return designs;
}

bool is_one_of(int value, std::initializer_list<int> allowed) { return std::ranges::count(allowed, value) > 0; }

bool is_valid_specialised(const AttentionConfig& c, const AttentionProblem& problem, const Hardware& hardware) {
  if (!traits_of(hardware.arch).warpgroups || !c.aligned || c.key_warps != 1 || c.blocks_per_sm != 1) return false;
  if (c.stages < 2 || c.cluster > 1 || !is_one_of(c.query_stages, {1, 2})) return false;
  if (c.tma ? !problem.mappable || c.invariant || !is_one_of(c.rows, {128, 192, 256}) ||
                  !is_one_of(c.swizzle_bytes, {32, 64, 128})
            : c.rows != 128 || c.swizzle_bytes != 128) {
    return false;
  }
  if (c.early_keys % 16 != 0 || c.early_keys > c.keys) return false;
  if (c.is_backward() && (!c.tma || c.query_in_registers)) return false;
  return c.fragment_registers() + (c.has_dropout || c.is_backward() ? 40 : 16) <=
         AttentionResources(c, hardware.arch).split.consumer_registers;
}

bool is_valid_warp_loop(const AttentionConfig& c, const Hardware& hardware) {
  if (c.tma || c.swizzle_bytes != 128 || !is_one_of(c.rows, {16, 32, 64, 128}) || !is_one_of(c.key_warps, {1, 2, 4, 8}))
    return false;
  const ArchTraits traits = traits_of(hardware.arch);
  const int warps = c.rows / kWarpRows * c.key_warps;
  const int fewest_keys = is_gfx9(hardware.arch) ? 32 : 16;
  return warps <= 8 && is_power_of_two(c.keys) &&
         c.keys >= std::max(fewest_keys * c.key_warps, (hardware.arch == Arch::gfx1201 ? 4 : 8) * warps) &&
         c.keys <= std::min(64 * c.key_warps, traits.lanes * warps) &&
         c.cluster <= (c.key_warps > 1 ? traits.max_cluster : 1);
}

bool is_valid(const AttentionConfig& c, const AttentionProblem& problem, const Hardware& hardware) {
  const auto is_within = [](int value, int least, int most) { return value >= least && value <= most; };
  if (!is_within(c.keys, 16, c.specialised ? 128 : 256) || c.keys % 16 != 0 || !is_within(c.stages, 1, 8) ||
      !is_within(c.blocks_per_sm, 1, 8) || !is_within(c.splits, 0, c.invariant ? 1 : kMostSplits) ||
      !is_within(c.cluster, 0, c.invariant ? 1 : kMostMergingBlocks) || c.splits % std::max(c.cluster, 1) != 0) {
    return false;
  }
  if (c.is_backward() && (c.key_warps > 1 || c.cluster > 1)) return false;
  if (!(c.specialised ? is_valid_specialised(c, problem, hardware) : is_valid_warp_loop(c, hardware))) return false;
  const int bytes = AttentionResources(c, hardware.arch).shared_bytes;
  const int reserved = is_amd(hardware.arch) ? 0 : 1024;
  return bytes <= hardware.shared_bytes_per_block &&
         (bytes + reserved) * c.blocks_per_sm <= hardware.shared_bytes_per_sm;
}

/// One block on each SM is fastest, if that leaves few of them idle.
std::int64_t splits_to_fill(const AttentionConfig& config, const Hardware& hardware, std::int64_t tiles) {
  const std::int64_t once = hardware.sm_count / tiles;
  return 5 * once * tiles >= 4 * std::int64_t{hardware.sm_count}
             ? once
             : std::int64_t{hardware.sm_count} * config.blocks_per_sm / tiles;
}

/// A cluster stays inside one GPC, so large ones leave some SMs out, and may then need a second wave.
int cluster_in_one_wave(const AttentionConfig& config, const Hardware& hardware, std::int64_t tiles, int cluster) {
  while (cluster > 1 && tiles * cluster > hardware.slots(cluster, config.blocks_per_sm)) --cluster;
  return cluster;
}

}  // namespace

AttentionConfig with_facts(AttentionConfig config, const AttentionProblem& problem) {
  const auto rounded = [&](int size) {
    return config.specialised ? round_up(std::max(size, 1), 16) : warp_loop_size(size);
  };
  config.head_size = rounded(problem.head_size);
  config.value_size = rounded(problem.value_size);
  config.type = problem.type;
  config.cache_type = problem.cache_type;
  config.bias_type = problem.bias_type;
  config.has_bias = problem.has_bias;
  config.has_alibi = problem.has_alibi;
  config.has_soft_cap = problem.has_soft_cap;
  config.odd_scale = problem.odd_scale;
  config.aligned = problem.aligned;
  config.pass = problem.pass;
  config.has_dropout = problem.has_dropout;
  config.has_bias_gradient = problem.has_bias_gradient;
  return config;
}

std::vector<AttentionConfig> AttentionKernels::candidates(const Problem& problem, const Hardware& hardware,
                                                          const Constraints<Config>& constraints) {
  const Designs designs = designs_for(problem, hardware, constraints.pins_any());
  std::vector<Config> configs;
  for (Config config : designs) {
    constraints.apply_to(config);
    config = with_facts(config, problem);
    config.invariant = constraints.batch_invariant();
    const auto is_same = [&](const Config& other) { return key_of(other) == key_of(config); };
    if (is_valid(config, problem, hardware) && std::ranges::none_of(configs, is_same)) configs.push_back(config);
  }
  if (configs.empty()) refuse_constraints(kName, choices_text(designs.back()));
  return configs;
}

KernelSource AttentionKernels::source(const Config& config) {
  static constexpr std::array<std::string_view, 5> kNames{kName, "attention_dq", "attention_dk", "attention_dv",
                                                          "attention_dkv"};
  const std::string_view name = kNames.at(static_cast<std::size_t>(config.pass));
  const std::array<KernelTemplate, 4> templates{{
      {name, "ops/attention/warp_loop.hpp", "WarpAttentionKernel<chosen()>"},
      {name, "ops/attention/specialised.hpp", "SpecialisedAttentionKernel<chosen()>"},
      {name, "ops/attention/backward/warp_loop.hpp", "WarpGradientKernel<chosen()>"},
      {name, "ops/attention/backward/specialised.hpp", "SpecialisedGradientKernel<chosen()>"},
  }};
  return kernel_source(templates.at((config.is_backward() ? 2 : 0) + (config.specialised ? 1 : 0)), config);
}

KeySplit split_keys(const AttentionConfig& config, const Hardware& hardware, std::int64_t tiles, std::int64_t steps) {
  if (config.invariant) return {};
  const int most_in_cluster =
      config.key_warps > 1 ? std::min(traits_of(hardware.arch).max_cluster, kMostMergingBlocks) : 1;
  if (config.splits > 0) {
    const int cluster = config.cluster > 0
                            ? config.cluster
                            : std::gcd(config.splits, config.splits > most_in_cluster ? most_in_cluster : 0);
    return {cluster, config.splits / cluster};
  }
  const auto splits = static_cast<int>(
      std::clamp<std::int64_t>(std::min(splits_to_fill(config, hardware, tiles), steps), 1, kMostSplits));
  if (config.cluster > 0) return {config.cluster, std::max(splits / config.cluster, 1)};
  if (ceil_div<std::int64_t>(steps, most_in_cluster) - ceil_div<std::int64_t>(steps, splits) < kStepsOfAMerge) {
    return {cluster_in_one_wave(config, hardware, tiles, std::min(splits, most_in_cluster))};
  }
  // Small clusters spread more evenly over the SMs, and few parts are quicker to merge.
  const int cluster = std::min(static_cast<int>(std::bit_floor<u32>(ceil_div(splits, 8))), most_in_cluster);
  return {cluster, splits / cluster};
}

bool fuses_dk_and_dv(const AttentionProblem& problem, const Hardware& hardware) {
  if (problem.mappable) return round_up(problem.head_size, 16) + round_up(problem.value_size, 16) <= 256;
  const int sizes = warp_loop_size(problem.head_size) + warp_loop_size(problem.value_size);
  return sizes * kWarpRows / traits_of(hardware.arch).lanes <= 64;
}

/// The times are an H100's, in microseconds. Other GPUs are slower in both, so their ratio is much the same.
int heads_in_job(const AttentionConfig& config, const Hardware& hardware, const GroupWorkload& work) {
  if (config.splits > 0) return ceil_div(work.group, config.splits);
  const double elements = config.rows * (config.head_size + config.value_size);
  const double of_step = elements * config.keys * 4 / 4.8e6;
  const double of_part = elements * 8 / 2.5e6;
  const auto time_with = [&](int heads) {
    const int parts = ceil_div(work.group, heads);
    const std::int64_t jobs = work.tiles * parts;
    const std::int64_t slots = std::int64_t{hardware.sm_count} * (config.specialised ? 1 : 2);
    // Under a causal mask a short job fills up a long one.
    const std::int64_t waves = ceil_div(jobs, work.is_triangular ? 2 * slots : slots);
    return static_cast<double>(waves * heads * work.steps) * of_step +
           (parts > 1 ? 4 + static_cast<double>(jobs) * of_part : 0);
  };
  int best = work.group;
  for (int heads = work.group; heads > 1;) {
    heads = ceil_div(heads, 2);
    if (time_with(heads) < time_with(best)) best = heads;
  }
  return best;
}

}  // namespace kachel::detail::op
