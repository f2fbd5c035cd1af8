#include "ops/gemm/plan.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>
#include <set>

#include "kachel/gemm/config_error.hpp"
#include "ops/gemm/cost.hpp"
#include "ops/gemm/menu.hpp"
#include "ops/gemm/shortlist.hpp"
#include "ops/gemm/spills.hpp"
#include "ops/gemm/sum_order.hpp"

namespace kachel::detail {
namespace {

constexpr std::int64_t kLargestPlannedM = 16384;
constexpr int kSystemSharedBytes = 1024;
constexpr int kFewestOverlappingStages = 3;

using Menu = std::vector<Config> (*)(const Problem&, Arch);

/// Whether its instructions, threads and grid can be worked out.
bool has_a_shape(const Config& c) {
  return !error_in_types(c).found() && !error_in_ranges(c).found() && !error_in_tile(c).found();
}

bool pins_a_size(const Constraints& constraints) {
  return std::ranges::any_of(
      std::array{"tile.m", "tile.n", "tile.k", "stages", "wave_groups", "unstable.k_groups", "unstable.blocks_per_sm"},
      [&](const char* field) { return constraints.pins(field); });
}

/// Turns the menu's designs into Configs, with transpose_c, for one problem. What the caller has pinned stays, and the
/// rest gives way.
class Planner {
 public:
  Planner(const Problem& problem, const Hardware& hardware, const Constraints& constraints,
          const std::optional<SumOrder>& order)
      : problem_(problem), hardware_(hardware), constraints_(constraints), order_(order) {}

  std::vector<Config> run(Menu designs) {
    for (const Config& design : designs(problem_, hardware_.arch)) {
      for (const Scaling scaling : scalings()) {
        for (const Config& shaped : shapes_for(design, scaling)) add_segments(shaped);
      }
    }
    return std::move(found_);
  }

  /// Returns a design that was fitted to other sizes with the guards that these need, if it is valid for them.
  std::optional<Config> refitted(const Config& design) const {
    const Config config = with_switches(design);
    return error_in(config).found() ? std::nullopt : std::optional(config);
  }

  /// Why run() found nothing.
  std::string refusal() const {
    if (!nearest_.found()) return "no design for these operands has that unstable.loop";
    return fmt::format("{} is {}, but {}", nearest_.subject, value_text(nearest_.subject, nearest_.value),
                       nearest_.rule);
  }

 private:
  bool open(std::string_view field) const { return !constraints_.pins(field); }

  /// The fine way's instructions grow with the weight and the late way's with the tokens too, so either may win. Most
  /// of AMD's GPUs are slow to round to bf16.
  std::vector<Scaling> scalings() const {
    if (order_) return {order_->scaling()};
    if (problem_.earliest_scaling != Scaling::fine) return {problem_.earliest_scaling};
    if (is_amd(hardware_.arch)) return {Scaling::late};
    return {Scaling::late, Scaling::fine};
  }

  /// The design with the pinned fields. A pinned tile may call for other groups, and pinned groups for another tile.
  std::vector<Config> shapes_for(const Config& design, Scaling scaling) const {
    Config config = design;
    config.arch = hardware_.arch;
    config.a = problem_.a;
    config.b = problem_.b;
    config.c = problem_.c;
    config.vector_bytes = problem_.vector_bytes;
    config.preshuffle = problem_.packed;
    config.sparse = problem_.sparse;
    config.traits = problem_.traits;
    config.unstable.scaling = scaling;
    config.unstable.buffers = is_amd(config.arch) && problem_.fits_buffers;
    if (order_) config.unstable.loop = order_->loop();
    if (order_) config.unstable.k_groups = 1;
    if (order_) config.unstable.segments = order_->segments();
    constraints_.apply_to(config);
    if (config.unstable.loop != design.unstable.loop && !is_amd(config.arch) && !is_scalar(config)) return {};
    if (open("tile.n")) config.tile.n = design.tile.n / sharing_groups(design) * sharing_groups(config);
    if (open("tile.k")) config.tile.k = group_k(design) * config.unstable.k_groups;
    if (open("tile.k") && order_ && config.unstable.k_groups == 1) config.tile.k = order_->tile_k_for(config);
    std::vector<Config> shapes{config};
    if (config.tile.n != design.tile.n && !open("tile.n") && open("wave_groups")) {
      shapes = varied(shapes, [](Config& c, int groups) { c.wave_groups = groups; });
    }
    if (config.tile.k != design.tile.k && !open("tile.k") && open("unstable.k_groups")) {
      shapes = varied(shapes, [](Config& c, int groups) { c.unstable.k_groups = groups; });
    }
    return shapes;
  }

  static std::vector<Config> varied(const std::vector<Config>& configs, void (*set)(Config&, int)) {
    std::vector<Config> result;
    for (Config config : configs) {
      for (int groups = 1; groups <= 8; ++groups) {
        set(config, groups);
        result.push_back(config);
      }
    }
    return result;
  }

  /// Turns off what the problem, or a pinned field, rules out.
  Config with_switches(Config c) const {
    Config::Unstable& u = c.unstable;
    // Nothing aligns a view, and cp.async is its next best way.
    const bool can_copy = is_specialised(c) && !(has_descriptors(c) && c.vector_bytes == 8)
                              ? problem_.inputs_fit_tma && c.vector_bytes == 16 && tallest_box(c) <= kTallestBox
                              : c.vector_bytes >= 4;
    if (open("async")) c.async = can_copy && !is_reworked(c);
    if (open("async") && is_amd(c.arch)) c.async = c.async && overlaps_on_amd(c);
    if (open("unstable.stream_k") && c.split_k > traits_of(c.arch).max_cluster) u.stream_k = true;
    if (open("persistent") && outgrows_a_launch(c)) c.persistent = true;
    if (open("persistent") &&
        (c.split_k > 1 || c.traits.grouped || c.traits.routing == Routing::by_id || has_small_steps(c.traits)))
      c.persistent = false;
    if (open("unstable.multicast") && (!can_multicast(c) || (splits_in_cluster(c) && c.split_k * u.multicast > 8))) {
      u.multicast = 1;
    }
    if (open("unstable.store_buffers") && (!problem_.c_fits_tma || !can_buffer_stores(c))) {
      if (u.store_buffers > 0 && open("persistent")) c.persistent = false;
      u.store_buffers = 0;
    }
    // TMA guards edges for nothing, and one kernel then serves more layers. So does a guard along M.
    const bool guards_cost = !c.traits.grouped && !(is_specialised(c) && (c.preshuffle || c.async));
    if (open("pad_n")) c.pad_n = !guards_cost || !divides(c.tile.n * u.multicast, problem_.n);
    if (open("pad_k")) c.pad_k = !guards_cost || !divides(c.tile.k, problem_.k);
    return c;
  }

  /// Whether async copies are possible, and would leave loads in flight at every wait. That takes three stages, and no
  /// scales of the activations' groups, which pass through registers.
  bool overlaps_on_amd(Config c) const {
    if (open("stages") && c.stages < kFewestOverlappingStages) return false;
    if (open("stages")) c.stages = kFewestOverlappingStages;
    if (open("unstable.blocks_per_sm")) c.unstable.blocks_per_sm = 1;
    return c.traits.a_scale_group == 0 && !find_error(c).found();
  }

  /// AMD counts a launch's threads, not its blocks, in 32 bits.
  bool outgrows_a_launch(const Config& c) const {
    if (!is_amd(c.arch) || !has_a_shape(c)) return false;
    return grid_of(c, problem_, hardware_).blocks * threads_of(c).all > std::numeric_limits<u32>::max();
  }

  /// The plan for the largest M also serves every larger one, so its workspace must not grow with M.
  bool serves_larger_m() const {
    const std::int64_t tokens = problem_.traits.a_is_packed ? problem_.n : problem_.m;
    return problem_.packed && tokens >= kLargestPlannedM;
  }

  static bool divides(std::int64_t part, std::int64_t whole) { return part > 0 && whole % part == 0; }

  /// Segments of K go to the blocks of a cluster, or all to one block.
  void add_segments(const Config& shaped) {
    const int segments = shaped.unstable.segments;
    if (segments == 1) return add_splits(with_switches(shaped));
    for (const bool serial : {false, true}) {
      Config config = shaped;
      if (open("unstable.serial_segments")) config.unstable.serial_segments = serial;
      if (open("split_k")) config.split_k = config.unstable.serial_segments ? 1 : segments;
      add_splits(with_switches(config));
    }
  }

  void add_splits(Config config) {
    if (!fit(config) || !seen_.insert(op::key_of(config)).second) return;
    found_.push_back(config);
    if (order_ || config.unstable.segments > 1) return;
    const std::int64_t steps = ceil_div<std::int64_t>(problem_.k, config.tile.k);
    const auto add = [&](const Config& split) {
      const bool valid = split.split_k <= steps && !error_in(split).found();
      if (valid) found_.push_back(split);
      return valid;
    };
    if (open("split_k") && !config.unstable.stream_k) {
      for (config.split_k = 2; add(config);) ++config.split_k;
      config.split_k = 1;
    }
    const bool pinned_on = config.unstable.stream_k;
    config.unstable.stream_k = pinned_on || open("unstable.stream_k");
    if (!config.unstable.stream_k) return;
    if (config.persistent && !pinned_on) add(config);
    if (config.persistent || !open("split_k")) return;
    // Through the workspace go as many splits as there are SMs to spare. A packed weight takes only those that no
    // cluster can, as a second launch would keep it from loading early.
    const std::int64_t spare = hardware_.sm_count * config.unstable.blocks_per_sm /
                               std::max<std::int64_t>(grid_of(config, problem_, hardware_).tiles, 1);
    const int fewest = pinned_on || !problem_.packed ? 2 : traits_of(config.arch).max_cluster + 1;
    for (auto most = static_cast<int>(std::min(spare, steps)); most >= fewest; most /= 2) {
      config.split_k = most;
      add(config);
      config.split_k = most - most / 4;
      if (config.split_k != most && config.split_k >= fewest) add(config);
    }
  }

  /// Takes as many stages as there is room for, and fewer blocks an SM if even two do not fit.
  bool fit(Config& config) {
    const int most_stages = config.stages;
    const bool must_overlap = is_amd(config.arch) && config.async && open("async");
    const int fewest_stages = !open("stages") ? most_stages
                              : must_overlap  ? kFewestOverlappingStages
                                              : std::min(most_stages, 2);
    const int fewest_blocks = open("unstable.blocks_per_sm") ? 1 : config.unstable.blocks_per_sm;
    ConfigError error;
    for (int blocks = config.unstable.blocks_per_sm; blocks >= fewest_blocks; --blocks) {
      for (int stages = most_stages; stages >= fewest_stages; --stages) {
        config.unstable.blocks_per_sm = blocks;
        config.stages = stages;
        error = error_in(config);
        if (!error.found()) return true;
        if (!error.of_resources) return refuse(config, error);
      }
    }
    return refuse(config, error);
  }

  /// Of all refusals, the error tells of the design that got furthest.
  bool refuse(const Config& config, const ConfigError& error) {
    const int progress = error.of_resources ? 4 : !has_a_shape(config) ? 1 : error_in_switches(config).found() ? 2 : 3;
    if (progress > nearest_progress_) {
      nearest_ = error;
      nearest_progress_ = progress;
    }
    return false;
  }

  ConfigError error_in(const Config& c) const {
    if (c.preshuffle != problem_.packed) {
      return {"preshuffle", c.preshuffle ? 1 : 0, "it is 1 for a packed weight, and 0 for matmul"};
    }
    if (c.sparse != problem_.sparse)
      return {"sparse", c.sparse ? 1 : 0, "it is 1 for a weight that was packed so, else 0"};
    const ConfigError own = find_error(c);
    if (own.found() && !own.of_resources) return own;
    if (const ConfigError error = error_with_problem(c); error.found()) return error;
    if (const ConfigError error = order_ ? order_->error_in(c) : ConfigError{}; error.found()) return error;
    if (own.found()) return own;
    if (is_known_to_spill(c) && !pins_a_size(constraints_)) return {"tile.m", c.tile.m, "that kernel spills", true};
    const int bytes = shared_plan_of(c).bytes;
    if (bytes > hardware_.shared_bytes_per_block ||
        (bytes + (is_amd(c.arch) ? 0 : kSystemSharedBytes)) * c.unstable.blocks_per_sm >
            hardware_.shared_bytes_per_sm) {
      return {"the shared memory in bytes", bytes, "this GPU has less: use a smaller tile or fewer stages", true};
    }
    const Grid grid = grid_of(c, problem_, hardware_);
    if (grid.slots == 0) return {"split_k", c.split_k, "this GPU cannot run a cluster that large"};
    if (grid.tiles > std::numeric_limits<int>::max()) return {"tile.n", c.tile.n, "that makes over 2^31 tiles"};
    const bool grows_with_m = c.unstable.stream_k && !c.persistent && serves_larger_m();
    if ((grid.part_bytes > kMostScratch || grows_with_m) && open("split_k") && open("unstable.stream_k")) {
      return {"unstable.stream_k", 1, "its parts would take over 64 MiB"};
    }
    // The kernel numbers steps, and rows of parts, in 31 bits.
    if (grid.finishing_blocks * grid.stream.pitch > 1 << 30 || grid.part_bytes > std::size_t{1} << 38) {
      return {"split_k", c.split_k, "this problem is too large to go through the workspace: split K less"};
    }
    return {};
  }

  ConfigError error_with_problem(const Config& c) const {
    const Config::Unstable& u = c.unstable;
    if (!c.pad_m && !divides(c.tile.m, problem_.m)) return {"pad_m", 0, "tile.m does not divide M: use pad_m=1"};
    if (!c.pad_n && !divides(c.tile.n * u.multicast, problem_.n)) {
      return {"pad_n", 0, "tile.n does not divide N: use pad_n=1"};
    }
    if (!c.pad_k && !divides(c.tile.k, problem_.k)) return {"pad_k", 0, "tile.k does not divide K: use pad_k=1"};
    if (c.vector_bytes > problem_.vector_bytes) {
      return {"vector_bytes", c.vector_bytes, "an input's address, strides or length are not multiples of it"};
    }
    if (is_specialised(c) && c.async && c.vector_bytes == 16 && !problem_.inputs_fit_tma) {
      return {"async", 1, "TMA cannot read an input whose rows overlap or run backwards: use async=0"};
    }
    if (u.buffers && (!problem_.fits_buffers || std::max(c.tile.n, c.tile.k) > 1024)) {
      return {"unstable.buffers", 1, "it needs strides from 0 to 1 MiB, and a tile's sides up to 1024"};
    }
    if (u.store_buffers > 0 && !problem_.c_fits_tma) {
      return {"unstable.store_buffers", u.store_buffers,
              "it needs a 16-bit out whose rows are aligned to 16 bytes, and beta = 0"};
    }
    if (u.stream_k && !problem_.has_workspace) {
      return {c.split_k > 1 ? "split_k" : "unstable.stream_k", c.split_k,
              "that needs a workspace, as large as the call asks for"};
    }
    if (stages_weights(c) && !is_specialised(c) && problem_.k >= 1 << 28) {
      return {"unstable.loop", 0, "the warp loop copies an 8-bit weight only for a K under 2^28"};
    }
    if (u.segments > 1 && (u.segments - 1) * segment_k(problem_.k, u.segments) >= problem_.k) {
      return {"unstable.segments", u.segments, "each is a multiple of 256 along K, so the last would be empty"};
    }
    if (u.scaling < problem_.earliest_scaling) {
      return {"unstable.scaling", static_cast<int>(u.scaling), "this weight's values need a later way"};
    }
    return {};
  }

  const Problem& problem_;
  const Hardware& hardware_;
  const Constraints& constraints_;
  const std::optional<SumOrder>& order_;
  std::vector<Config> found_;
  std::set<op::FieldKey<Config>> seen_;
  ConfigError nearest_;
  int nearest_progress_ = 0;
};

struct Found {
  std::vector<Config> configs;
  std::string refusal;  ///< if there are none
};

/// Rounds up to one of so many sizes in each doubling, which are `least_step` or more apart.
std::int64_t rounded_m(std::int64_t m, std::int64_t sizes, std::int64_t least_step) {
  m = std::clamp<std::int64_t>(m, 1, kLargestPlannedM);
  return round_up(
      m, std::max(static_cast<std::int64_t>(std::bit_floor(static_cast<std::uint64_t>(m))) / sizes, least_step));
}

/// With either operand as the instruction's first.
Found found_in(Menu designs, const Problem& problem, const Hardware& hardware, const Constraints& constraints) {
  Config pinned;
  constraints.apply_to(pinned);
  const bool can_exchange = !problem.packed || (!is_amd(hardware.arch) &&
                                                can_be_second(problem.a, problem.b, problem.sparse, problem.traits));
  const bool may_exchange = can_exchange && !(constraints.pins("transpose_c") && pinned.transpose_c);
  const std::optional<SumOrder> order = SumOrder::of(problem, hardware.arch, constraints);
  Found found;
  if (pinned.transpose_c || !can_exchange) {
    Planner planner(problem, hardware, constraints, order);
    found.configs = planner.run(designs);
    if (found.configs.empty()) found.refusal = planner.refusal();
  }
  if (may_exchange) {
    const Problem other = transposed(problem);
    const Constraints exchanged = transposed(constraints);
    Planner planner(other, hardware, exchanged, order);
    for (const Config& config : planner.run(designs)) found.configs.push_back(transposed(config));
    if (found.configs.empty() && found.refusal.empty()) {
      found.refusal = planner.refusal() + " (with transpose_c=0, read N for M and M for N)";
    }
  }
  return found;
}

std::optional<Config> from_shortlist(const Problem& problem, const Hardware& hardware, const Constraints& constraints) {
  return problem.packed || !constraints.empty() ? std::nullopt : best_of_shortlist(problem, hardware);
}

}  // namespace

std::vector<Config> candidates(const Problem& problem, const Hardware& hardware, const Constraints& constraints) {
  Found found = found_in(menu, problem, hardware, constraints);
  // A caller who has asked for too large a kernel should hear of it, and not get one that spills.
  const bool is_sized = pins_a_size(constraints);
  for (const Menu designs : {menu_of_last_resort, menu_that_may_spill, specialised_menu_of_last_resort}) {
    if (found.configs.empty() && !is_sized) found.configs = found_in(designs, problem, hardware, constraints).configs;
  }
  if (!found.configs.empty()) return std::move(found.configs);
  throw BadCall(fmt::format("{} for N={}, K={} on {}: {}",
                            constraints.empty() ? "there is no kernel" : "config fits no kernel", problem.n, problem.k,
                            traits_of(hardware.arch).name, found.refusal));
}

std::optional<Config> fitted_to(const Problem& problem, const Hardware& hardware, const Config& design) {
  const Problem oriented_problem = design.transpose_c ? problem : transposed(problem);
  const std::optional<Config> config = Planner(oriented_problem, hardware, {}, std::nullopt).refitted(oriented(design));
  return config && !design.transpose_c ? transposed(*config) : config;
}

Config plan(const Problem& problem, const Hardware& hardware, const Constraints& constraints) {
  if (const std::optional<Config> config = from_shortlist(problem, hardware, constraints)) return *config;
  return ranked_candidates(problem, hardware, constraints).front();
}

std::vector<Config> ranked_candidates(const Problem& problem, const Hardware& hardware,
                                      const Constraints& constraints) {
  const std::vector<Config> configs = candidates(problem, hardware, constraints);
  std::vector<std::pair<double, std::size_t>> timed;
  std::size_t best = 0;
  for (const Config& config : configs) {
    timed.emplace_back(estimate_seconds(config, problem, hardware), timed.size());
    // Of two whose times differ only by rounding, the earlier wins.
    if (timed.back().first < timed[best].first * (1 - 1e-9)) best = timed.size() - 1;
  }
  timed[best].first = -1;
  std::ranges::sort(timed);
  std::vector<Config> ranked;
  ranked.reserve(timed.size());
  for (const auto& [seconds, place] : timed) ranked.push_back(configs[place]);
  if (const std::optional<Config> first = from_shortlist(problem, hardware, constraints)) {
    std::erase_if(ranked, [&](const Config& config) { return op::key_of(config) == op::key_of(*first); });
    ranked.insert(ranked.begin(), *first);
  }
  return ranked;
}

Problem as_planned(Problem problem) {
  if (!problem.packed || problem.traits.routing == Routing::by_id) return problem;
  const std::int64_t sharing = coarse_m(problem.m) < problem.experts ? 1 : problem.experts;
  const std::int64_t each = ceil_div(problem.m, sharing);
  problem.m =
      std::min((problem.traits.experts ? coarse_m(each) : planned_m(each)) * sharing, (std::int64_t{1} << 31) - 1);
  return problem;
}

std::int64_t coarse_m(std::int64_t m) { return rounded_m(m, 4, 8); }

std::int64_t planned_m(std::int64_t m) { return m > 128 && m <= 4096 ? rounded_m(m, 32, 16) : coarse_m(m); }

std::vector<std::int64_t> all_planned_m() {
  std::vector<std::int64_t> sizes{planned_m(1)};
  while (sizes.back() < kLargestPlannedM) sizes.push_back(planned_m(sizes.back() + 1));
  return sizes;
}

}  // namespace kachel::detail
