// Times are in cycles of an SM's peak clock. The constants are fitted to bench/sweep's times on an H100, over layers of
// several model families, with overlapped launches. They are what ranks the candidates best, and only roughly physical.
#include "gemm/cost.hpp"

#include <algorithm>
#include <cmath>
#include <initializer_list>

#include "kachel/gemm/resources.hpp"

namespace kachel::detail {
namespace {

/// For one fragment of B: 16 rows by 32 bytes of K, once widened.
struct FragmentCycles {
  double per_token;   ///< in the tensor cores, of one of an SM's four schedulers
  double widening;    ///< of narrow codes, likewise
  double one_by_one;  ///< of a warp that has a scheduler to itself
};

constexpr FragmentCycles kWarpLoop{0.95, 15.6, 23.7};
constexpr FragmentCycles kSpecialisedLoop{0.565, 34.7, 56.8};
constexpr double kPlainFragmentCycles = 3;  ///< in place of the widening
constexpr double kSmBytesPerCycle = 77;
constexpr double kLoadLatency = 1700;
constexpr double kMemoryEfficiency = 0.937;

constexpr double kLaunch = 380;
constexpr double kStartWithoutOverlap = 1130;
constexpr double kMulticastSetUp = 4130;
constexpr double kBlockStart = 2360;
constexpr double kReducedElement = 0.113;
constexpr double kTmaStoredElement = 0.085;
constexpr double kSplit = 563;
constexpr double kSplitPart = 211;
constexpr double kSplitElement = 0.077;

/// The SMs that a last wave leaves idle give the others some of their power and bandwidth.
constexpr double kWeightOfBusiestSm = 0.76;

/// A maximum in which the lesser terms still count: limits that are close together do not hide each other fully.
double soft_max(double sharpness, std::initializer_list<double> terms) {
  double sum = 0;
  for (const double term : terms) sum += std::pow(term, sharpness);
  return std::pow(sum, 1 / sharpness);
}

constexpr double kSharpnessInSm = 2.5;
constexpr double kSharpnessAgainstMemory = 1.5;

double bits_per_weight(const Config& c) {
  if (!c.preshuffle) return bits_of(c.b);
  double bytes = 0;
  for (const Part part : {Part::codes, Part::scales, Part::annex}) bytes += packed_bytes(c, part, 128);
  return 8 * bytes / (c.tile.n * 128);
}

/// Against plain 16-bit products of as many bytes. These are estimates, which only need to rank the two loops.
double slowdown(const Config& c) {
  constexpr double kPartialSums = 1.3;
  constexpr double kWidenedFp8 = 3;
  constexpr double kWithoutTensorCores = 6;
  if (is_true_fp32(c)) return kWithoutTensorCores;
  if (is_fp8(c.a) && !is_specialised(c)) return kWidenedFp8;
  return partial_k(c) > 0 ? kPartialSums : 1;
}

/// One step of each of the `resident` blocks of an SM.
double step_cycles(const Config& c, double resident) {
  const FragmentCycles& each = is_specialised(c) ? kSpecialisedLoop : kWarpLoop;
  const bool scaled = is_converted(c, Side::b);
  const double fragments = c.tile.n * c.tile.k / 256.0 * bits_of(multiplied_type(c, Side::a)) / 16 / (c.sparse ? 2 : 1);
  const double multiplying = each.per_token * c.tile.m * slowdown(c);
  const double widening = scaled ? each.widening : kPlainFragmentCycles;
  // wgmma runs beside the widening. mma.sync takes issue slots from it.
  const double fragment =
      is_specialised(c) ? soft_max(kSharpnessInSm, {multiplying, widening}) : multiplying + widening;
  const double warps = sharing_groups(c) * c.unstable.k_groups * instruction_of(c).warps();
  // Narrow loads take as many instructions as wide ones.
  const double narrowness = 16.0 / c.vector_bytes;
  const double a_bits = narrowness * c.tile.m * bits_of(c.a) / c.unstable.multicast;
  const double bytes = c.tile.k * (c.tile.n * bits_per_weight(c) * (c.preshuffle ? 1 : narrowness) + a_bits) / 8;
  // Without async copies only one step's loads are in flight, however many stages there are.
  const double steps_in_flight = c.async ? std::max(c.stages - 1.0, 0.5) : 1;
  return soft_max(kSharpnessInSm, {resident * fragments / 4 * fragment, fragments / warps * each.one_by_one,
                                   resident * bytes / kSmBytesPerCycle, kLoadLatency / steps_in_flight});
}

double cycles_around_a_tile(const Config& c) {
  const double elements = c.tile.m * c.tile.n;
  const double store =
      elements * (c.unstable.store_buffers > 0 ? kTmaStoredElement : c.unstable.k_groups * kReducedElement);
  const double split =
      c.split_k > 1 && !c.unstable.stream_k ? kSplit + kSplitPart * c.split_k + kSplitElement * elements : 0;
  return store + split + (c.persistent ? 0 : kBlockStart);
}

double busy_experts(const Problem& problem) { return static_cast<double>(std::min(problem.experts, problem.m)); }

/// Experts get uneven numbers of rows, and the grid has idle blocks, which cost little.
double expected_tiles(const Config& c, const Problem& problem, const Grid& grid) {
  constexpr double kUnfilledTile = 0.25;
  if (!problem.given.experts) return static_cast<double>(grid.tiles);
  const double each = static_cast<double>(problem.m) / busy_experts(problem) / c.tile.m;
  return busy_experts(problem) * std::max(each + kUnfilledTile, 1.0) * grid.schedule.jobs_n * grid.cluster;
}

/// The second launch, and the parts' way through the L2.
double stream_k_cycles(const Config& c, const Grid& grid) {
  constexpr double kSecondLaunch = 6000;
  constexpr double kPartElement = 0.15;
  if (grid.finishing_blocks == 0) return c.unstable.stream_k ? kSecondLaunch : 0;  // nothing to gain
  const double parts = 2 + 1.0 * grid.stream.pitch / grid.stream.share;
  return kSecondLaunch + parts * kPartElement * c.tile.m * c.tile.n * c.unstable.k_groups;
}

double memory_cycles(const Config& c, const Problem& problem, const Hardware& hardware) {
  const auto m = static_cast<double>(problem.m);
  const auto n = static_cast<double>(problem.n);
  const auto k = static_cast<double>(problem.k);
  const double bits = busy_experts(problem) * n * k * bits_per_weight(c) + m * k * bits_of(c.a) + m * n * bits_of(c.c);
  return static_cast<double>(problem.batches) * bits / 8 / (hardware.bytes_per_second * kMemoryEfficiency) *
         hardware.clock_hertz;
}

}  // namespace

double estimate_seconds(const Config& config, const Problem& problem, const Hardware& hardware) {
  if (!config.transpose_c) return estimate_seconds(transposed(config), transposed(problem), hardware);
  const Grid grid = grid_of(config, problem, hardware);
  const bool streams = config.unstable.stream_k;
  const double tiles = std::max(expected_tiles(config, problem, grid), 1.0);
  double steps = grid.schedule.steps_each + (grid.schedule.longer_parts > 0 ? 1 : 0);
  if (streams && !config.persistent) steps = grid.stream.share;
  const auto wave = [&](double blocks) {
    if (blocks == 0) return 0.0;
    const double mean = blocks / grid.usable_sms;
    const double resident = std::lerp(mean, std::ceil(mean), kWeightOfBusiestSm);
    return soft_max(kSharpnessAgainstMemory, {steps * step_cycles(config, resident) + cycles_around_a_tile(config),
                                              memory_cycles(config, problem, hardware) * blocks / tiles});
  };
  const double slots = grid.usable_sms * config.unstable.blocks_per_sm;
  const double last_wave = streams && config.persistent ? wave(slots) * grid.stream.share / grid.stream.pitch
                                                        : wave(std::fmod(tiles, slots));
  const double whole_waves =
      streams && config.persistent ? grid.stream.whole_jobs * grid.cluster / slots : tiles / slots;
  const double waves = std::floor(whole_waves) * wave(slots) + last_wave + stream_k_cycles(config, grid);
  // The next launch can load its weights meanwhile only as far as this one leaves room on the SMs.
  const double room = !config.preshuffle ? 0 : std::clamp(slots / tiles - 1, 0.0, 1.0);
  const double start =
      kLaunch + kStartWithoutOverlap * (1 - room) + (config.unstable.multicast > 1 ? kMulticastSetUp : 0);
  return (start + waves) / hardware.clock_hertz;
}

}  // namespace kachel::detail
