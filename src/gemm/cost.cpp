// Times are in cycles of an SM's peak clock. The constants are fitted to bench/sweep's times on an H100, over the
// formats and over layers of several model families, with overlapped launches. They are what ranks the candidates best,
// and only roughly physical.
#include "gemm/cost.hpp"

#include <algorithm>
#include <cmath>
#include <initializer_list>

#include "kachel/gemm/resources.hpp"

namespace kachel::detail {
namespace {

/// A fragment is one warp's first operand of one instruction. It costs so much, and so much for each instruction that
/// widens it.
struct FragmentCycles {
  double plain;
  double per_instruction;

  double with(double instructions) const { return plain + per_instruction * instructions; }
};

struct LoopCycles {
  double tensor_cores;        ///< over their peak
  FragmentCycles issue;       ///< of one of an SM's four schedulers
  FragmentCycles one_by_one;  ///< of a warp that has a scheduler to itself
  double step;
};

constexpr LoopCycles kWarpLoop{2.05, {6.17, 0.959}, {14.3, 1.93}, 323};
constexpr LoopCycles kSpecialisedLoop{0.904, {5.36, 2.73}, {27.7, 1.74}, 150};
constexpr double kPeakProducts = 2048;  ///< of 16 bits, in an SM and a cycle
constexpr double kPartialSum = 1.51;    ///< for adding one register of each lane of a warp
constexpr double kColumnScale = 0.914;  ///< more, where the activations' scales go with the columns
constexpr double kWaitForPartialSum = 1.18;
constexpr double kWaitForDeferredSum = 0.745;
constexpr double kSharedBytesPerCycle = 135;
constexpr double kSmBytesPerCycle = 110;
constexpr double kLoadLatency = 1640;
constexpr double kMemoryEfficiency = 0.941;

constexpr double kLaunch = 340;
constexpr double kStartWithoutOverlap = 408;
constexpr double kMulticastSetUp = 5720;
constexpr double kBlockStart = 1990;
constexpr double kTmaStoredElement = 0.0864;
constexpr double kSplit = 721;
constexpr double kSplitPart = 265;

/// For each element of a tile, some of it shared among the block's threads.
struct ElementCycles {
  double of_block;
  double of_thread;

  double with(double threads) const { return of_block + of_thread / threads; }
};

constexpr ElementCycles kReducedElement{0.137, 12.2};
constexpr ElementCycles kSplitElement{0.132, 14.1};

constexpr double kSecondLaunch = 4790;
constexpr double kPartElement = 0.152;
/// Blocks that are at different places along K find little of each other's data in the L2.
constexpr double kMissesOutOfStep = 0.429;

/// The SMs that a last wave leaves idle give the others some of their power and bandwidth.
constexpr double kWeightOfBusiestSm = 0.695;
/// A launch that fills over half the slots gets those that the last one frees first, and so fills some SMs up.
constexpr double kCrowding = 0.395;

/// A maximum in which the lesser terms still count: limits that are close together do not hide each other fully.
double soft_max(double sharpness, std::initializer_list<double> terms) {
  double sum = 0;
  for (const double term : terms) sum += std::pow(term, sharpness);
  return std::pow(sum, 1 / sharpness);
}

constexpr double kSharpnessInSm = 2.66;
constexpr double kSharpnessAgainstMemory = 2;

constexpr double kExactWidening = 14;

/// About how many instructions make a fragment of B.
double widening(const Config& c) {
  if (!is_converted(c, Side::b)) return 0;
  if (is_fp8(multiplied_type(c, Side::b))) return 2 * kExactWidening;
  if (!is_half(c.a) || c.unstable.given.zeros) return kExactWidening;
  if (c.b == Type::fp4) return c.unstable.given.scale == Type::fp8 ? 23 : 20;
  return c.b == Type::int4 ? 10 : 18;
}

/// Against the tensor cores' products of 16 bits. Those of unpacked operands are estimates, which only need to rank the
/// two loops.
double product_cost(const Config& c) {
  constexpr double kWidenedFp8 = 1.5;
  constexpr double kWithoutTensorCores = 12;
  if (is_scalar(c)) return kWithoutTensorCores;
  if (is_fp8(multiplied_type(c, Side::a)) && !is_specialised(c)) return kWidenedFp8;
  return bits_of(multiplied_type(c, Side::a)) / (c.sparse ? 32.0 : 16.0);
}

/// Of one row of an operand and one value along K.
double bytes_each(const Config& c, Side side) {
  constexpr int kWholeGroups = 128;
  if (!is_packed(c, side)) return bits_of(type_of(c, side)) / 8.0;
  double bytes = 0;
  for (const Part part : {Part::codes, Part::scales, Part::annex}) bytes += packed_bytes(c, part, kWholeGroups);
  return bytes / (rows_of(c, side) * kWholeGroups);
}

/// One step of one block.
class Step {
 public:
  explicit Step(const Config& c) {
    const LoopCycles& loop = is_specialised(c) ? kSpecialisedLoop : kWarpLoop;
    const Given& given = c.unstable.given;
    const double products = 1.0 * c.tile.m * c.tile.n * c.tile.k;
    const double warps = sharing_groups(c) * c.unstable.k_groups * instruction_of(c).warps();
    const double fragments = 1.0 * c.tile.n * c.tile.k / (kSlabRows * instruction_of(c).shape.k);
    const double multiplying = products / kPeakProducts * product_cost(c) * loop.tensor_cores;
    const double each_sum = kPartialSum + (given.a_scale_group > 0 && !given.a_is_packed ? kColumnScale : 0);
    const double adding = partial_k(c) > 0 ? products / partial_k(c) / 128 * each_sum : 0;
    const double widening_a =
        is_converted(c, Side::a) ? c.wave_groups * c.tile.m * c.tile.k / 256.0 * kExactWidening : 0;
    const double issuing =
        (fragments * loop.issue.with(widening(c)) + widening_a * loop.issue.per_instruction) / 4 + adding;
    // wgmma runs beside the other instructions. mma.sync takes issue slots from them.
    arithmetic_ = is_specialised(c) ? soft_max(kSharpnessInSm, {multiplying, issuing}) : multiplying + issuing;
    const double waiting = adding == 0 ? 0 : defers_partial_sum(c) ? kWaitForDeferredSum : kWaitForPartialSum;
    alone_ = fragments / warps * loop.one_by_one.with(widening(c)) + loop.step +
             waiting * (multiplying + adding) * 4 / warps;
    count_bytes(c);
  }

  double loaded_bytes() const { return loaded_bytes_; }

  /// With so many blocks on the SM.
  double cycles(double resident) const {
    return soft_max(kSharpnessInSm, {resident * arithmetic_, alone_, resident * shared_bytes_ / kSharedBytesPerCycle,
                                     resident * loaded_bytes_ / kSmBytesPerCycle, latency_});
  }

 private:
  void count_bytes(const Config& c) {
    const auto bytes = [&](Side side) { return c.tile.k * rows_of(c, side) * bytes_each(c, side); };
    // Narrow loads take as many instructions as wide ones.
    const auto loaded = [&](Side side) { return bytes(side) * (is_packed(c, side) ? 1 : 16.0 / c.vector_bytes); };
    const double readers_of_a = is_specialised(c) ? c.tile.n / 64.0 : c.wave_groups;
    const bool b_is_staged = !c.preshuffle || c.unstable.shared_weights;
    loaded_bytes_ = loaded(Side::b) + loaded(Side::a) / c.unstable.multicast;
    shared_bytes_ = (b_is_staged ? 2 * bytes(Side::b) : 0) + (1 + readers_of_a) * bytes(Side::a);
    // Without async copies only one step's loads are in flight, however many stages there are.
    latency_ = kLoadLatency / (c.async ? std::max(c.stages - 1.0, 0.5) : 1);
  }

  double arithmetic_ = 0;
  double alone_ = 0;
  double shared_bytes_ = 0;
  double loaded_bytes_ = 0;
  double latency_ = 0;
};

double cycles_around_a_tile(const Config& c) {
  const double elements = c.tile.m * c.tile.n;
  const double threads =
      1.0 * traits_of(c.arch).lanes * sharing_groups(c) * c.unstable.k_groups * instruction_of(c).warps();
  const double store =
      c.unstable.store_buffers > 0 ? kTmaStoredElement : c.unstable.k_groups * kReducedElement.with(threads);
  const bool in_cluster = c.split_k > 1 && !c.unstable.stream_k;
  const double split = in_cluster ? kSplit + kSplitPart * c.split_k + kSplitElement.with(threads) * elements : 0;
  return store * elements + split + (c.persistent ? 0 : kBlockStart);
}

double busy_experts(const Problem& problem) {
  return static_cast<double>(std::clamp<std::int64_t>(problem.m, 1, problem.experts));
}

/// Experts get uneven numbers of rows, and the grid has idle blocks, which cost little.
double expected_tiles(const Config& c, const Problem& problem, const Grid& grid) {
  constexpr double kSpread = 0.25;
  if (!problem.given.experts) return static_cast<double>(grid.tiles);
  const double mean = static_cast<double>(problem.m) / busy_experts(problem);
  double each = 0;
  for (const double share : {1 - kSpread, 1 - kSpread / 3, 1 + kSpread / 3, 1 + kSpread}) {
    each += std::ceil(share * mean / c.tile.m) / 4;
  }
  return busy_experts(problem) * each * grid.schedule.jobs_n * grid.cluster;
}

/// The second launch, and the parts' way through the L2.
double stream_k_cycles(const Config& c, const Grid& grid) {
  if (!c.unstable.stream_k) return 0;
  const double parts = 2 + (grid.finishing_blocks == 0 ? 0 : 1.0 * grid.stream.pitch / grid.stream.share);
  return kSecondLaunch + parts * kPartElement * c.tile.m * c.tile.n * c.unstable.k_groups;
}

/// If each is moved once.
double memory_bytes(const Config& c, const Problem& problem) {
  const auto m = static_cast<double>(problem.m);
  const auto n = static_cast<double>(problem.n);
  const auto k = static_cast<double>(problem.k);
  return static_cast<double>(problem.batches) * (busy_experts(problem) * n * k * bytes_each(c, Side::b) +
                                                 m * k * bytes_each(c, Side::a) + m * n * bits_of(c.c) / 8);
}

/// Blocks that run together.
struct Wave {
  double blocks = 0;
  double steps = 0;
  bool in_step = true;
};

/// So many full waves, and a last one.
struct Waves {
  double count = 0;
  Wave full;
  Wave last;
};

Waves waves_of(const Config& c, const Grid& grid, double tiles, double slots) {
  double steps = grid.schedule.steps_each + (grid.schedule.longer_parts > 0 ? 1 : 0);
  if (c.unstable.stream_k && c.persistent) {
    const auto blocks = static_cast<double>(grid.blocks);
    const Wave shares{grid.finishing_blocks > 0 ? blocks : 0, static_cast<double>(grid.stream.share), false};
    return {1.0 * grid.stream.whole_jobs * grid.cluster / blocks, {blocks, steps}, shares};
  }
  if (c.unstable.stream_k) steps = grid.stream.share;
  return {std::floor(tiles / slots), {slots, steps}, {std::fmod(tiles, slots), steps}};
}

}  // namespace

double estimate_seconds(const Config& config, const Problem& problem, const Hardware& hardware) {
  if (!config.transpose_c) return estimate_seconds(transposed(config), transposed(problem), hardware);
  const Grid grid = grid_of(config, problem, hardware);
  const Step step(config);
  const double tiles = std::max(expected_tiles(config, problem, grid), 1.0);
  const double slots = grid.usable_sms * config.unstable.blocks_per_sm;
  const Waves waves = waves_of(config, grid, tiles, slots);
  const double bytes = memory_bytes(config, problem);
  const double all_steps =
      std::max(waves.count * waves.full.blocks * waves.full.steps + waves.last.blocks * waves.last.steps, 1.0);
  const double misses = kMissesOutOfStep * std::min(bytes / static_cast<double>(hardware.l2_bytes), 1.0);
  const auto cycles = [&](const Wave& wave) {
    if (wave.blocks == 0) return 0.0;
    const double mean = wave.blocks / grid.usable_sms;
    const double even = std::lerp(mean, std::ceil(mean), kWeightOfBusiestSm);
    const double resident = std::lerp(even, config.unstable.blocks_per_sm,
                                      2 * tiles > slots && config.unstable.blocks_per_sm > 1 ? kCrowding : 0);
    const double fetched =
        wave.blocks * wave.steps * std::max(bytes / all_steps, wave.in_step ? 0 : misses * step.loaded_bytes());
    return soft_max(kSharpnessAgainstMemory,
                    {wave.steps * step.cycles(resident) + cycles_around_a_tile(config),
                     fetched / (hardware.bytes_per_second * kMemoryEfficiency) * hardware.clock_hertz});
  };
  // The next launch can load its weights meanwhile only as far as this one leaves room on the SMs.
  const double room = !config.preshuffle || config.unstable.stream_k ? 0 : std::clamp(slots / tiles - 1, 0.0, 1.0);
  const double start =
      kLaunch + kStartWithoutOverlap * (1 - room) + (config.unstable.multicast > 1 ? kMulticastSetUp : 0);
  return (start + waves.count * cycles(waves.full) + cycles(waves.last) + stream_k_cycles(config, grid)) /
         hardware.clock_hertz;
}

}  // namespace kachel::detail
