#include "ops/gemm/grid.hpp"

#include <algorithm>
#include <cmath>

#include "kachel/gemm/geometry.hpp"

namespace kachel::detail {
namespace {

/// Jobs that run together cover a rectangle of C. It needs the fewest bytes from memory when its rows of A and its
/// columns of B weigh the same.
int band_for(const Config& config, const Schedule& schedule, int concurrent_jobs) {
  const double b_over_a =
      1.0 * config.tile.n * config.unstable.multicast * bits_of(config.b) / (config.tile.m * bits_of(config.a));
  const double square = concurrent_jobs * (schedule.along_n ? 1 / b_over_a : b_over_a);
  const int ideal = std::max(static_cast<int>(std::lround(std::sqrt(square))), 1);
  const int bands = std::max(schedule.jobs_along / ideal + (2 * (schedule.jobs_along % ideal) >= ideal ? 1 : 0), 1);
  return std::max(ceil_div(schedule.jobs_along, bands), 1);
}

/// The L2 has two halves, and what blocks on both sides want has to cross between them. Where few blocks share a tile
/// of the larger operand, that link limits the speed. A cluster lies on one side.
bool gains_by_pairs(const Config& config, const Problem& problem, const Grid& grid, const Hardware& hardware) {
  const int sharers = grid.schedule.jobs_along;
  return is_specialised(config) && grid.cluster == 1 && !config.unstable.stream_k && !problem.traits.experts &&
         (sharers == 2 || sharers == 4) && grid.schedule.band % 2 == 0 && grid.blocks % 2 == 0 &&
         hardware.slots(2, 1) == hardware.sm_count;
}

/// A memory-bound kernel prefetches about a microsecond's worth of weights. More would leave the L2 before its use.
int steps_to_prefetch(const Config& config, const Problem& problem, const Grid& grid, const Hardware& hardware) {
  constexpr double kSeconds = 1e-6;
  constexpr int kMostTokens = 256;  // This holds for operands of one width.
  if (!config.preshuffle || !is_specialised(config)) return 0;
  const Side weights = weight_side(config);
  const std::int64_t tokens = (weights == Side::a ? problem.n : problem.m) / problem.experts;
  const int bits = bits_of(type_of(config, weights));
  if (tokens * bits_of(type_of(config, token_side(config))) > std::int64_t{kMostTokens} * bits) return 0;
  const int sharers = std::max(ceil_div(static_cast<int>(tokens), rows_of(config, token_side(config))), 1);
  const std::int64_t blocks = std::min<std::int64_t>(grid.blocks, grid.slots);
  const double tiles = std::max(static_cast<double>(blocks) / sharers, 1.0);
  const double each_step = tiles * rows_of(config, weights) * config.tile.k * bits / (config.sparse ? 16 : 8);
  const double steps = kSeconds * hardware.bytes_per_second / each_step;
  return static_cast<int>(std::lround(std::clamp<double>(steps, 1, config.stages)));
}

/// A persistent kernel's clusters share the last, incomplete wave evenly. Otherwise each job has split_k of them.
void deal_out_steps(Grid& grid, const Config& config, std::int64_t jobs, std::int64_t concurrent_jobs) {
  const std::int64_t steps = std::max(grid.schedule.steps_each, 1);
  const std::int64_t clusters = config.persistent ? concurrent_jobs : jobs * config.split_k;
  const std::int64_t rest = config.persistent ? jobs % clusters : jobs;
  const std::int64_t share =
      config.persistent ? ceil_div(rest * steps, clusters) : ceil_div<std::int64_t>(steps, config.split_k);
  grid.stream = {.whole_jobs = static_cast<int>(jobs - rest),
                 .pitch = static_cast<int>(config.persistent ? steps : share * config.split_k),
                 .share = static_cast<int>(share)};
  grid.tiles = std::max(jobs, clusters) * grid.cluster;
  grid.blocks = clusters * grid.cluster;
  // One block would add a tile's many partial tiles one after another, while most SMs had nothing to do.
  if (can_sum_in_cluster(config)) {
    // Each further block of the cluster costs about as much as loading this many sums.
    constexpr double kSumsForABlock = 8192;
    const auto best =
        static_cast<int>(std::sqrt(1.0 * config.split_k * config.tile.m * config.tile.n / kSumsForABlock));
    const auto spare =
        static_cast<int>(concurrent_jobs / config.unstable.blocks_per_sm / std::max<std::int64_t>(rest, 1));
    const int most = traits_of(config.arch).max_cluster / grid.cluster;
    grid.finishing_split = std::max(std::min({best, spare, most, config.split_k / 2}), 1);
  }
  grid.finishing_blocks = rest * grid.cluster * grid.finishing_split;
  const std::size_t tile_bytes = sizeof(float) * config.tile.m * config.tile.n * config.unstable.k_groups;
  grid.part_bytes = rest == 0 ? 0 : tile_bytes * (grid.blocks + rest * grid.cluster);
}

int most_tiles_along_m(const Config& config, const Problem& problem) {
  if (!problem.traits.experts) return static_cast<int>(ceil_div<std::int64_t>(problem.m, config.tile.m));
  if (problem.traits.routing == Routing::by_id) return static_cast<int>(problem.m);
  // Each expert that has rows can leave one tile partly filled.
  return static_cast<int>(std::min(problem.m / config.tile.m + problem.experts, problem.m));
}

void cut_into_segments(Schedule& schedule, const Config& config, std::int64_t k, int steps) {
  schedule.segment_steps = static_cast<int>(segment_k(k, config.unstable.segments) / config.tile.k);
  if (config.unstable.serial_segments || config.unstable.segments == 1) return;
  schedule.steps_each = schedule.segment_steps;
  schedule.longer_parts = 0;
  schedule.missing_steps = schedule.split * schedule.segment_steps - steps;
}

}  // namespace

Grid grid_of(const Config& config, const Problem& problem, const Hardware& hardware) {
  if (!config.transpose_c) return grid_of(transposed(config), transposed(problem), hardware);
  const auto count = [](std::int64_t length, std::int64_t each) { return static_cast<int>(ceil_div(length, each)); };
  Grid grid;
  const int split = config.unstable.stream_k ? 1 : config.split_k;
  grid.cluster = split * config.unstable.multicast;
  grid.slots = hardware.slots(grid.cluster, config.unstable.blocks_per_sm);
  const int concurrent_jobs = std::max(grid.slots / grid.cluster, 1);
  const int jobs_m = most_tiles_along_m(config, problem);
  const int steps = count(problem.k, config.tile.k);
  const int jobs_n = count(problem.n, std::int64_t{config.tile.n} * config.unstable.multicast);
  // Neighbours share the larger operand, which is the less likely to be in the L2.
  const bool along_n = is_specialised(config) && !problem.traits.experts &&
                       problem.m * bits_of(problem.a) > problem.n * bits_of(problem.b);
  grid.schedule = {.jobs_along = along_n ? jobs_n : jobs_m,
                   .jobs_across = along_n ? jobs_m : jobs_n,
                   .along_n = along_n,
                   .batches = static_cast<int>(problem.batches),
                   .split = split,
                   .steps_each = steps / split,
                   .longer_parts = steps % split};
  cut_into_segments(grid.schedule, config, problem.k, steps);
  grid.schedule.band = band_for(config, grid.schedule, concurrent_jobs);
  // Only the tiles of one expert have a weight in common.
  const int of_one_expert = std::max(count(problem.m, problem.experts * config.tile.m), 1);
  if (problem.traits.experts) grid.schedule.band = std::min(grid.schedule.band, of_one_expert);
  // The counts are capped, so that a problem that is far too large is refused and does not overflow.
  const std::int64_t in_product = std::min(std::int64_t{jobs_m} * jobs_n, std::int64_t{1} << 31);
  const std::int64_t jobs = std::min(in_product * problem.batches, std::int64_t{1} << 31);
  grid.tiles = jobs * grid.cluster;
  const std::int64_t waves =
      problem.traits.experts ? ceil_div(jobs, std::int64_t{concurrent_jobs} * kMostExpertJobs) : 1;
  grid.blocks = config.persistent ? std::min(jobs, waves * concurrent_jobs) * grid.cluster : grid.tiles;
  if (config.unstable.stream_k) deal_out_steps(grid, config, jobs, concurrent_jobs);
  grid.paired = gains_by_pairs(config, problem, grid, hardware);
  grid.schedule.prefetched_steps = steps_to_prefetch(config, problem, grid, hardware);
  return grid;
}

}  // namespace kachel::detail
