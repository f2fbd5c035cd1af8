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
constexpr double kSharp = 8;            ///< With this sharpness a soft maximum only rounds the corner.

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
    const double full = load_.full_waves > 0 ? load_.full_waves * wave(load_.full) : 0;
    return (launching() + full + wave(load_.last) + stream_k()) * (1 + (fits_ill() ? prices_.ill_fitting : 0));
  }

 private:
  friend class detail::RoughCost;

  /// In a chain of short kernels, each starts while the one before still holds some slots. Grids that need nearly
  /// all of them then wait, and a grid that takes only half loads too little in the meantime.
  bool fits_ill() const {
    constexpr double kLeastFill = 0.55;
    constexpr double kMostFill = 0.87;
    const double fill = load_.tiles / load_.slots;
    return load_.is_in_decoding_step && (fill < kLeastFill || fill > kMostFill);
  }

  double launching() const { return prices_.launch + setting_up_cluster() + (c_.persistent ? searching() : 0); }

  /// A packed weight's loads could have started meanwhile. No price has been fitted for a convolution.
  double setting_up_cluster() const {
    if (c_.unstable.multicast == 1 || has_patches(c_)) return 0;
    return c_.preshuffle ? prices_.multicast_set_up : prices_.unpacked_multicast_set_up;
  }

  double wave(const Wave& wave) const {
    if (wave.blocks == 0) return 0;
    const double blocks = resident(wave);
    const double working = wave.steps * step(blocks) + starting() + adding_segments() + writing();
    const double both = soft_max(prices_.sharpness_against_memory, {working, memory(wave, blocks)});
    return std::max(both * (1 + prices_.exposed_widening * exposure(wave)), loading(wave));
  }

  /// A warpgroup widens 4-bit codes more slowly than its SM loads them, so only three or four on each SM keep up with
  /// the memory. Returns the share of those that are missing. The warp loop keeps up only with the narrowest tile.
  double exposure(const Wave& wave) const {
    constexpr double kEnoughGroups = 3.5;
    constexpr int kMostTokenBits = 512;
    const bool is_narrow_tile = c_.tile.m * bits_of(c_.a) <= kMostTokenBits;
    if (c_.arch != Arch::sm90 || bits_of(c_.b) != 4 || !is_narrow_tile || c_.traits.experts) return 0;
    if (!is_specialised(c_)) return c_.tile.m > 8 ? 1 : 0;
    const double groups =
        (load_.full_waves > 0 ? load_.slots : wave.blocks) * load_.step.warps / 4 / hardware_.sm_count;
    return std::max(1 - groups / kEnoughGroups, 0.0);
  }

  /// SMs load faster when their neighbours want the same bytes at the same time. The blocks of a cluster that splits K
  /// never do, and blocks that share an SM drift apart. Where an operand has few tiles, all want the same anyway.
  double loading(const Wave& wave) const {
    constexpr int kFewTiles = 3;
    const Schedule& schedule = load_.grid.schedule;
    if (std::min(schedule.jobs_along, schedule.jobs_across) <= kFewTiles) return 0;
    const double each_sm = wave.blocks * wave.steps * load_.step.loaded_bytes / hardware_.sm_count;
    if (schedule.split > 1) return each_sm / prices_.split_bytes_per_cycle;
    // An unpacked product pays for each line instead.
    if (!c_.preshuffle || !is_specialised(c_) || c_.traits.experts) return 0;
    return each_sm / (c_.unstable.blocks_per_sm > 1 ? prices_.split_bytes_per_cycle : prices_.loaded_bytes_per_cycle);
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
    // A scheduler needs two warps to start a plain multiply-add in every cycle.
    const double sharing =
        is_scalar(c_) ? std::max(resident, std::sqrt(resident * 2 * kSchedulers / s.warps)) : resident;
    const double waiting = adding == 0 ? 0 : s.defers_sums ? prices_.wait_for_deferred_sum : prices_.wait_for_sum;
    const double of_all_warps =
        s.fragments * loop_.alone + widening * loop_.alone_widening + waiting * (multiplying + adding) * kSchedulers;
    const double gathering =
        s.gathered_copies > 0 ? prices_.gathered_step + s.gathered_copies * prices_.gathered_copy : 0;
    const double requesting =
        std::max(resident * (s.lines * prices_.line + s.straddling_lines * prices_.straddling_line),
                 gathering * (is_specialised(c_) ? 1 : resident));
    const double without_requests =
        soft_max(prices_.sharpness_in_sm,
                 {sharing * arithmetic, of_all_warps / s.warps + loop_.step,
                  resident * s.shared_bytes / prices_.shared_bytes_per_cycle,
                  resident * s.narrow_bytes / prices_.narrow_bytes_per_cycle, loop_.load_latency / s.in_flight});
    return requesting == 0 ? without_requests : soft_max(kSharp, {without_requests, requesting});
  }

  double starting() const {
    return (c_.persistent ? 0 : loop_.block_start + searching()) + prices_.empty_line * load_.empty_lines;
  }

  double searching() const { return c_.traits.experts ? prices_.expert_search : 0; }

  /// The tensor cores run dry at the end of each serial segment, and stay so while its sums are added.
  double adding_segments() const {
    if (!c_.unstable.serial_segments) return 0;
    return c_.unstable.segments * (loop_.step + prices_.partial_sum * c_.tile.m * c_.tile.n / 128);
  }

  /// Returns the time of a tile's epilogue.
  double writing() const {
    const double elements = c_.tile.m * c_.tile.n;
    if (c_.unstable.store_buffers > 0) {
      // Pieces that overlap are stored twice, and with a single buffer each waits for the one before it.
      const int piece = store_piece(c_).col;
      const double more = prices_.stored_twice * (round_up(c_.tile.m, piece) - c_.tile.m) * c_.tile.n;
      return (prices_.stored_element * elements + more) *
             (c_.unstable.store_buffers == 1 ? 1 + prices_.single_buffer : 1);
    }
    const double reducing = c_.unstable.k_groups * prices_.reduced_element * elements;
    if (c_.split_k == 1 || c_.unstable.stream_k) return reducing;
    return reducing + prices_.split + prices_.split_part * c_.split_k + prices_.split_element * elements;
  }

  double memory(const Wave& wave, double resident) const {
    const double crossing = prices_.crossing * load_.crossing_bytes;
    const double all_steps =
        load_.full_waves * load_.full.blocks * load_.full.steps + load_.last.blocks * load_.last.steps;
    const double in_step = (load_.memory_bytes + crossing) / std::max(all_steps, 1.0);
    // Blocks that are at different places along K each fetch their own copy of the larger operand.
    const double beyond_the_l2 = std::min(load_.memory_bytes / static_cast<double>(hardware_.l2_bytes), 1.0);
    const double out_of_step =
        std::max(prices_.misses_out_of_step * load_.step.loaded_bytes, load_.larger_operand_bytes);
    // The blocks that want the same bytes lie in different clusters, if those split K, and so all over the GPU.
    const bool is_scattered = !c_.preshuffle && load_.grid.schedule.split > 1;
    const double scattered =
        is_scattered ? prices_.misses_in_splits * std::max(load_.step.loaded_bytes - in_step, 0.0) : 0;
    const double each_step = std::max(in_step + scattered, wave.in_step ? 0 : beyond_the_l2 * out_of_step);
    // A last wave runs into the one before it, which keeps the memory busy.
    const double busiest = load_.full_waves > 0 && wave.blocks < load_.slots ? 0 : resident * hardware_.sm_count;
    const double blocks = soft_max(kSharp, {wave.blocks, prices_.fewest_sms * busiest});
    return blocks * wave.steps * each_step / (hardware_.bytes_per_second * loop_.memory_rate) * hardware_.clock_hertz;
  }

  /// Returns the time of the second launch, and of the partial tiles' trip through the L2.
  double stream_k() const {
    if (!c_.unstable.stream_k) return 0;
    const double traffic = c_.persistent ? 0 : prices_.part_byte * static_cast<double>(load_.grid.part_bytes);
    const int cluster = load_.grid.finishing_split;
    const double in_cluster = cluster > 1 ? prices_.split + prices_.split_part * cluster : 0;
    return (c_.preshuffle || c_.persistent ? prices_.second_launch : prices_.finishing_splits) + traffic + in_cluster +
           load_.parts * prices_.part_element * c_.tile.m * c_.tile.n * c_.unstable.k_groups;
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

RoughCost::RoughCost(const Config& config, const Problem& kind, const Hardware& hardware)
    : config_(config), sms_(hardware.sm_count), cycles_a_byte_(hardware.clock_hertz / hardware.bytes_per_second) {
  Workload load(config, kind, hardware);
  load.empty_lines = 0;
  const Estimate whole(load, hardware, kPrices);
  const Config::Unstable& u = load.config.unstable;
  launch_ = whole.launching();
  each_tile_ = whole.starting() + whole.writing();
  for (int blocks = 1; blocks <= u.blocks_per_sm; ++blocks) step_.push_back(whole.step(blocks));
  for (int split = 1; split * u.multicast <= traits_of(hardware.arch).max_cluster; ++split) {
    slots_.at(split - 1) = hardware.slots(split * u.multicast, u.blocks_per_sm);
  }
}

RoughCost::Work RoughCost::work_of(const Problem& problem) const {
  const auto count = [](std::int64_t length, int each) {
    return static_cast<double>(ceil_div(static_cast<std::uint32_t>(length), static_cast<std::uint32_t>(each)));
  };
  const int along_m = config_.transpose_c ? 1 : config_.unstable.multicast;
  const int along_n = config_.transpose_c ? config_.unstable.multicast : 1;
  const auto m = static_cast<double>(problem.m);
  const auto n = static_cast<double>(problem.n);
  const auto k = static_cast<double>(problem.k);
  const auto batches = static_cast<double>(problem.batches);
  const double bits = m * k * bits_of(problem.a) / problem.a_repeats + n * k * bits_of(problem.b) / problem.b_repeats +
                      m * n * bits_of(problem.c);
  return {batches * count(problem.m, config_.tile.m * along_m) * count(problem.n, config_.tile.n * along_n) *
              config_.unstable.multicast,
          count(problem.k, config_.tile.k), batches * bits / 8 * cycles_a_byte_};
}

double RoughCost::cycles(const Work& work, Split split) const {
  const int cluster = split.in_workspace ? 1 : split.parts;
  const double blocks = work.tiles * split.parts;
  const double waves = blocks / slots_.at(cluster - 1);
  const double full_waves = std::floor(waves);
  const double splitting = cluster > 1 ? kPrices.split + kPrices.split_part * cluster : 0;
  const auto wave = [&](double step) { return work.steps / split.parts * step + each_tile_ + splitting; };
  const double resident = std::ceil((waves - full_waves) * static_cast<double>(step_.size()));
  const double last = resident > 0 ? wave(step_.at(static_cast<std::size_t>(resident) - 1)) : 0;
  const double working = full_waves * wave(step_.back()) + last;
  const double memory = work.memory_cycles * std::max(kPrices.fewest_sms * sms_ / blocks, 1.0);
  const double each_element = 4 * (kPrices.part_element + kPrices.part_byte * blocks);
  const double finishing =
      split.in_workspace ? kPrices.finishing_splits + each_element * config_.tile.m * config_.tile.n : 0;
  return launch_ + std::sqrt(working * working + memory * memory) + finishing;
}

}  // namespace kachel::detail
