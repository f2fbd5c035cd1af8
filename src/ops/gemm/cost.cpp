// Times are in cycles of an SM's peak clock.
#include "ops/gemm/cost.hpp"

#include <algorithm>
#include <cmath>
#include <initializer_list>

#include "kachel/gemm/resources.hpp"

namespace kachel::detail {
namespace {

constexpr double kPeakProducts = 2048;  ///< An SM makes this many 16-bit products a cycle.
constexpr double kSchedulers = 4;       ///< An SM has this many warp schedulers.

/// In this maximum the lesser terms still count, since limits that are close together do not hide each other fully.
double soft_max(double sharpness, std::initializer_list<double> terms) {
  double sum = 0;
  for (const double term : terms) sum += std::pow(term, sharpness);
  return std::pow(sum, 1 / sharpness);
}

class Estimate {
 public:
  Estimate(const Workload& load, const Hardware& hardware, const Prices& prices)
      : load_(load),
        c_(load.config),
        hardware_(hardware),
        prices_(prices),
        loop_(is_specialised(c_) ? prices.specialised : prices.warp) {}

  double cycles() const {
    const double start =
        prices_.launch + (c_.unstable.multicast > 1 ? prices_.multicast_set_up : 0) + (c_.persistent ? searching() : 0);
    const double full = load_.full_waves > 0 ? load_.full_waves * wave(load_.full) : 0;
    return start + full + wave(load_.last) + stream_k();
  }

 private:
  double wave(const Wave& wave) const {
    if (wave.blocks == 0) return 0;
    const double blocks = resident(wave);
    const double working = wave.steps * step(blocks) + starting() + writing();
    return std::max(soft_max(prices_.sharpness_against_memory, {working, memory(wave, blocks)}), split_loads(wave));
  }

  /// SMs load faster when their neighbours want the same bytes. The blocks of a cluster that splits K never do, and
  /// other clusters only where an operand has few tiles.
  double split_loads(const Wave& wave) const {
    constexpr int kFewTiles = 3;
    const Schedule& schedule = load_.grid.schedule;
    if (schedule.split == 1 || std::min(schedule.jobs_along, schedule.jobs_across) <= kFewTiles) return 0;
    return wave.blocks * wave.steps * load_.step.loaded_bytes / (hardware_.sm_count * prices_.split_bytes_per_cycle);
  }

  /// Returns how many blocks share the SM that decides the wave's time.
  double resident(const Wave& wave) const {
    const int most = c_.unstable.blocks_per_sm;
    const double mean = wave.blocks * most / load_.slots;
    const double even = std::lerp(mean, std::ceil(mean), prices_.busiest_sm);
    return most > 1 && 2 * load_.tiles > load_.slots ? std::lerp(even, most, loop_.crowding) : even;
  }

  /// Returns the time of a block's step, with `resident` blocks on its SM.
  double step(double resident) const {
    const StepCounts& s = load_.step;
    const double multiplying = s.products / kPeakProducts * loop_.tensor_cores;
    const double adding = s.partial_sums * (prices_.partial_sum + (s.scales_columns ? prices_.column_scale : 0));
    const double widening = s.fragments * s.widening;
    const double issuing =
        (s.fragments * loop_.issue + (widening + s.widening_of_a) * loop_.issue_widening) / kSchedulers + adding;
    // wgmma runs beside the other instructions. mma.sync takes issue slots from them.
    const double arithmetic =
        is_specialised(c_) ? soft_max(prices_.sharpness_in_sm, {multiplying, issuing}) : multiplying + issuing;
    const double waiting = adding == 0 ? 0 : s.defers_sums ? prices_.wait_for_deferred_sum : prices_.wait_for_sum;
    const double of_all_warps =
        s.fragments * loop_.alone + widening * loop_.alone_widening + waiting * (multiplying + adding) * kSchedulers;
    return soft_max(prices_.sharpness_in_sm,
                    {resident * arithmetic, of_all_warps / s.warps + loop_.step,
                     resident * s.shared_bytes / prices_.shared_bytes_per_cycle,
                     resident * s.narrow_bytes / prices_.narrow_bytes_per_cycle, loop_.load_latency / s.in_flight});
  }

  double starting() const {
    return (c_.persistent ? 0 : loop_.block_start + searching()) + prices_.empty_line * load_.empty_lines;
  }

  double searching() const { return c_.traits.experts ? prices_.expert_search : 0; }

  /// Returns the time of a tile's epilogue.
  double writing() const {
    const double elements = c_.tile.m * c_.tile.n;
    if (c_.unstable.store_buffers > 0) return prices_.stored_element * elements;
    const double reducing = c_.unstable.k_groups * prices_.reduced_element * elements;
    if (c_.split_k == 1 || c_.unstable.stream_k) return reducing;
    return reducing + prices_.split + prices_.split_part * c_.split_k + prices_.split_element * elements;
  }

  double memory(const Wave& wave, double resident) const {
    constexpr double kSharpness = 8;
    const double crossing = prices_.crossing * load_.crossing_bytes;
    const double all_steps =
        load_.full_waves * load_.full.blocks * load_.full.steps + load_.last.blocks * load_.last.steps;
    const double in_step = (load_.memory_bytes + crossing) / std::max(all_steps, 1.0);
    // Blocks that are at different places along K each fetch their own copy of the larger operand.
    const double beyond_the_l2 = std::min(load_.memory_bytes / static_cast<double>(hardware_.l2_bytes), 1.0);
    const double out_of_step =
        std::max(prices_.misses_out_of_step * load_.step.loaded_bytes, load_.larger_operand_bytes);
    const double each_step = std::max(in_step, wave.in_step ? 0 : beyond_the_l2 * out_of_step);
    // A last wave runs into the one before it, which keeps the memory busy.
    const double busiest = load_.full_waves > 0 && wave.blocks < load_.slots ? 0 : resident * hardware_.sm_count;
    const double blocks = soft_max(kSharpness, {wave.blocks, prices_.fewest_sms * busiest});
    return blocks * wave.steps * each_step / (hardware_.bytes_per_second * loop_.memory_rate) * hardware_.clock_hertz;
  }

  /// Returns the time of the second launch, and of the partial tiles' trip through the L2.
  double stream_k() const {
    if (!c_.unstable.stream_k) return 0;
    return prices_.second_launch + load_.parts * prices_.part_element * c_.tile.m * c_.tile.n * c_.unstable.k_groups;
  }

  const Workload& load_;
  const Config& c_;
  const Hardware& hardware_;
  const Prices& prices_;
  const LoopPrices& loop_;
};

}  // namespace

double estimate_seconds(const Workload& load, const Hardware& hardware, const Prices& prices) {
  return Estimate(load, hardware, prices).cycles() / hardware.clock_hertz;
}

}  // namespace kachel::detail
