#include "gemm/grid.hpp"

#include <algorithm>
#include <cmath>

namespace kachel::detail {
namespace {

/// Jobs that run together cover a rectangle of C. It needs the fewest bytes from memory when its rows of A and its
/// columns of B weigh the same.
int band_for(const Config& config, int jobs_m, int concurrent_jobs) {
  const double a_bytes = config.tile.m * bits_of(config.a);
  const double b_bytes = config.tile.n * config.unstable.multicast * bits_of(config.b);
  const int ideal = std::max(static_cast<int>(std::lround(std::sqrt(concurrent_jobs * b_bytes / a_bytes))), 1);
  const int bands = std::max((jobs_m + ideal / 2) / ideal, 1);
  return std::max(ceil_div(jobs_m, bands), 1);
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
  grid.finishing_blocks = rest * grid.cluster;
  const std::size_t tile_bytes = sizeof(float) * config.tile.m * config.tile.n * config.unstable.k_groups;
  grid.part_bytes = rest == 0 ? 0 : tile_bytes * (grid.blocks + grid.finishing_blocks);
}

}  // namespace

Grid grid_of(const Config& config, const Problem& problem, const Hardware& hardware) {
  if (!config.transpose_c) return grid_of(transposed(config), transposed(problem), hardware);
  const auto count = [](std::int64_t length, std::int64_t each) { return static_cast<int>(ceil_div(length, each)); };
  Grid grid;
  const int split = config.unstable.stream_k ? 1 : config.split_k;
  grid.cluster = split * config.unstable.multicast;
  grid.usable_sms = grid.cluster == 1 ? hardware.sm_count : hardware.sms_for_clusters.at(grid.cluster);
  const int concurrent_jobs = std::max(grid.usable_sms / grid.cluster, 1) * config.unstable.blocks_per_sm;
  // Each expert that has rows can leave one tile unfilled.
  const int jobs_m = problem.given.experts
                         ? static_cast<int>(std::min(problem.m / config.tile.m + problem.experts, problem.m))
                         : count(problem.m, config.tile.m);
  const int steps = count(problem.k, config.tile.k);
  grid.schedule = {.jobs_m = jobs_m,
                   .jobs_n = count(problem.n, std::int64_t{config.tile.n} * config.unstable.multicast),
                   .batches = static_cast<int>(problem.batches),
                   .band = band_for(config, jobs_m, concurrent_jobs),
                   .split = split,
                   .steps_each = steps / split,
                   .longer_parts = steps % split};
  // Capped, so that a problem that is far too large is refused and does not overflow.
  const std::int64_t in_product = std::min(std::int64_t{jobs_m} * grid.schedule.jobs_n, std::int64_t{1} << 31);
  const std::int64_t jobs = std::min(in_product * problem.batches, std::int64_t{1} << 31);
  grid.tiles = jobs * grid.cluster;
  grid.blocks = config.persistent ? std::min<std::int64_t>(jobs, concurrent_jobs) * grid.cluster : grid.tiles;
  if (config.unstable.stream_k) deal_out_steps(grid, config, jobs, concurrent_jobs);
  return grid;
}

}  // namespace kachel::detail
