#include "ops/gemm/workload.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "kachel/core/scaling.hpp"
#include "kachel/gemm/resources.hpp"

namespace kachel::detail {
namespace {

constexpr double kExactWidening = 14;

/// Returns about how many instructions widen a fragment of B.
double widening(const Config& c) {
  if (!is_converted(c, Side::b)) return 0;
  const ProblemTraits& traits = c.traits;
  // The warp loop's loads of such codes are half as wide.
  if (expands_to_bytes(c)) return c.b == Type::fp4 || !is_specialised(c) ? 34 : c.a == Type::int8 ? 16 : 20;
  const double of_bytes = c.b == Type::int8 ? 16 : 20;  // This includes their loads, which bring only a pair each.
  const double early = c.b == Type::fp4 ? (traits.scale == Type::fp8 ? 17 : 15) : c.b == Type::int4 ? 10 : of_bytes;
  if (c.unstable.scaling == Scaling::fine) return early + (scales_in_two_parts(c.b, traits.scale) ? 8 : 20);
  return !is_half(c.a) || traits.zeros ? kExactWidening : early;
}

/// Returns a product's cost, relative to one of 16 bits on the tensor cores. The costs for unpacked operands are
/// estimates, which only need to rank the two loops.
double product_cost(const Config& c) {
  constexpr double kWidenedFp8 = 1.5;
  constexpr double kWithoutTensorCores = 9;
  constexpr double kLoadBesideIt = 8;
  if (is_scalar(c)) {
    // A lane loads each of its rows and columns once for all its sums. On an H100 that fits within 5%.
    const Shape repeats = mma_of(c).repeats;
    return kWithoutTensorCores + kLoadBesideIt * (1.0 / repeats.m + 1.0 / repeats.n) / 2;
  }
  if (is_fp8(multiplied_type(c, Side::a)) && !is_specialised(c)) return kWidenedFp8;
  return bits_of(multiplied_type(c, Side::a)) / (c.sparse ? 32.0 : 16.0);
}

/// Returns an operand's bytes for one row and one value along K.
double bytes_each(const Config& c, Side side) {
  constexpr int kWholeGroups = 128;
  if (!is_packed(c, side)) return bits_of(type_of(c, side)) / 8.0;
  double bytes = 0;
  for (const Part part : {Part::codes, Part::scales, Part::annex}) bytes += packed_bytes(c, part, kWholeGroups);
  return bytes / (rows_of(c, side) * kWholeGroups);
}

StepCounts step_of(const Config& c, const Problem& problem) {
  const ProblemTraits& traits = c.traits;
  const Instruction instruction = instruction_of(c);
  const double products = 1.0 * c.tile.m * c.tile.n * c.tile.k;
  const auto bytes = [&](Side side) { return c.tile.k * rows_of(c, side) * bytes_each(c, side); };
  const auto unpacked = [&](Side side) { return is_packed(c, side) ? 0 : bytes(side); };
  const double readers_of_a = is_specialised(c) ? c.tile.n / 64.0 : c.wave_groups;
  const bool b_is_staged = !c.preshuffle || stages_weights(c);
  const bool gathers = c.arch == Arch::sm90 && (traits.a_has_descriptor || traits.b_has_descriptor);
  const auto lines = [&](Side side, bool counts) {
    return counts && !c.preshuffle && !is_amd(c.arch)
               ? bytes(side) / kSwizzleBytes / (side == Side::a ? c.unstable.multicast : 1)
               : 0;
  };
  return {.products = products * product_cost(c),
          .fragments = 1.0 * c.tile.n * c.tile.k / (kSlabRows * instruction.shape.k),
          .widening = widening(c),
          .widening_of_a = is_converted(c, Side::a) ? c.wave_groups * c.tile.m * c.tile.k / 256.0 * kExactWidening : 0,
          .partial_sums = partial_k(c) > 0 ? products / partial_k(c) / 128 : 0,
          .shared_bytes = (b_is_staged ? 2 * bytes(Side::b) : 0) + (1 + readers_of_a) * bytes(Side::a),
          .loaded_bytes = bytes(Side::b) + bytes(Side::a) / c.unstable.multicast,
          .lines = lines(Side::a, true) + lines(Side::b, true),
          .straddling_lines = lines(Side::a, problem.a_straddles) + lines(Side::b, problem.b_straddles),
          .gathered_copies = gathers ? (unpacked(Side::a) + unpacked(Side::b)) / c.vector_bytes / 128 : 0,
          .narrow_bytes = (unpacked(Side::a) + unpacked(Side::b)) * (16.0 / c.vector_bytes - 1),
          // Without async copies only one step's loads are in flight, however many stages there are.
          .in_flight = c.async ? std::max(c.stages - 1.0, 0.5) : 1,
          .warps = 1.0 * sharing_groups(c) * c.unstable.k_groups * instruction.warps(),
          .scales_columns = !traits.a_is_packed && traits.a_scale_group > 0,
          .defers_sums = defers_partial_sum(c)};
}

double busy_experts(const Problem& problem) {
  return static_cast<double>(std::clamp<std::int64_t>(problem.m, 1, problem.experts));
}

/// Experts get uneven numbers of rows, and the grid has idle blocks, which cost little.
double expected_tiles(const Config& c, const Problem& problem, const Grid& grid) {
  if (!problem.traits.experts || problem.traits.routing == Routing::by_id) return static_cast<double>(grid.tiles);
  constexpr double kUnevenRouting = 0.05;  // This imbalance comes on top of what chance gives.
  const double mean = static_cast<double>(problem.m) / busy_experts(problem);
  const double deviation = std::hypot(std::sqrt(mean), kUnevenRouting * mean);
  // An expert has some tiles for sure, and each further one by the chance that its rows overflow the tiles before it.
  const double sure = std::max(std::floor((mean - 4 * deviation) / c.tile.m), 1.0);
  double each = sure;
  for (int more = 0; more < 16; ++more) {
    each += std::erfc(((sure + more) * c.tile.m + 0.5 - mean) / (deviation * std::numbers::sqrt2)) / 2;
  }
  return busy_experts(problem) * std::max(each, mean / c.tile.m) * grid.schedule.jobs_across * grid.cluster;
}

void count_waves(Workload& load) {
  const Config& c = load.config;
  const Grid& grid = load.grid;
  double steps = grid.schedule.steps_each + (grid.schedule.longer_parts > 0 ? 1 : 0);
  if (c.unstable.stream_k && c.persistent) {
    const auto blocks = static_cast<double>(grid.blocks);
    load.full_waves = 1.0 * grid.stream.whole_jobs * grid.cluster / blocks;
    load.full = {blocks, steps};
    load.last = {grid.finishing_blocks > 0 ? blocks : 0, static_cast<double>(grid.stream.share), false};
    return;
  }
  if (c.unstable.stream_k) steps = grid.stream.share;
  load.full_waves = std::floor(load.tiles / load.slots);
  load.full = {load.slots, steps};
  load.last = {std::fmod(load.tiles, load.slots), steps};
}

double empty_lines_of(const Config& c, const Problem& problem) {
  if (!all_by_tma(c)) return 0;
  const std::int64_t past_the_end = round_up<std::int64_t>(problem.k, c.tile.k) - problem.k;
  double lines = 0;
  for (const Side side : {Side::a, Side::b}) {
    const Operand operand = operand_of(c, side);
    const std::int64_t panels = past_the_end / swizzle_width(operand.type);
    lines += static_cast<double>(panels *
                                 std::min<std::int64_t>(operand.shape.row, side == Side::a ? problem.m : problem.n));
  }
  return lines;
}

void count_memory(Workload& load, const Problem& problem) {
  const Config& c = load.config;
  const auto size = [&](std::int64_t rows, std::int64_t cols) {
    return static_cast<double>(problem.batches) * static_cast<double>(rows) * static_cast<double>(cols);
  };
  const double of_a = size(problem.m, problem.k) * bytes_each(c, Side::a) / problem.a_repeats;
  const double of_b = busy_experts(problem) * size(problem.n, problem.k) * bytes_each(c, Side::b) / problem.b_repeats;
  load.memory_bytes = of_a + of_b + size(problem.m, problem.n) * bits_of(c.c) / 8;
  const Side larger = of_a > of_b ? Side::a : Side::b;
  load.larger_operand_bytes = c.tile.k * rows_of(c, larger) * bytes_each(c, larger);
  const Schedule& schedule = load.grid.schedule;
  const double sharers = problem.traits.experts
                             ? load.tiles / (busy_experts(problem) * schedule.jobs_across * load.grid.cluster)
                             : schedule.jobs_along / (load.grid.paired ? 2.0 : 1.0);
  // Where the workspace splits every tile, the blocks that share bytes are few and neighbours.
  if (c.unstable.stream_k && !c.persistent && !c.preshuffle) return;
  load.crossing_bytes = (1 - std::exp2(1 - std::max(sharers, 1.0))) * (schedule.along_n ? of_a : of_b);
}

}  // namespace

Workload::Workload(const Config& chosen, const Problem& problem, const Hardware& hardware)
    : config(oriented(chosen)), grid(grid_of(chosen, problem, hardware)) {
  const Problem oriented_problem = chosen.transpose_c ? problem : transposed(problem);
  step = step_of(config, oriented_problem);
  tiles = std::max(expected_tiles(config, oriented_problem, grid), 1.0);
  slots = grid.slots;
  empty_lines = empty_lines_of(config, oriented_problem);
  is_in_decoding_step = has_small_steps(config.traits) && bits_of(config.b) == 4 && problem.m > 8 && problem.m <= 16;
  count_waves(*this);
  count_memory(*this, oriented_problem);
  if (config.unstable.stream_k) {
    parts = 2 + (grid.finishing_blocks == 0 ? 0 : 1.0 * grid.stream.pitch / grid.stream.share / grid.finishing_split);
  }
}

}  // namespace kachel::detail
