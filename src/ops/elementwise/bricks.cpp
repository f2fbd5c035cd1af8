#include "ops/elementwise/bricks.hpp"

#include <bit>

#include "ops/elementwise/brick_shape.hpp"

namespace kachel::detail::op {

KACHEL_FIELDS(BrickInputConfig, KACHEL_FACT(type), KACHEL_FACT(digits), KACHEL_FACT(run_digits),
              KACHEL_FACT(stage_bytes), KACHEL_FACT(one_carry), KACHEL_FACT(contiguous))
KACHEL_FIELDS(BrickConfig, KACHEL_FACT(inputs), KACHEL_FACT(out), KACHEL_FACT(digits), KACHEL_FACT(vector),
              KACHEL_FACT(input_count), KACHEL_FACT(threads))

namespace {

/// Every target has room for this.
constexpr int kMostSharedBytes = 60 * 1024;
/// With shorter runs, most of each vector would be wasted.
constexpr int kShortestRunBytes = 24;
constexpr int kBanks = 32;

/// The inputs of a brick have about this many bytes for each thread.
constexpr int kBytesOfAThread = 80;
/// Shorter runs of the result are worth a larger brick, although fewer blocks then overlap their loads and stores.
constexpr int kLongRunBytes = 640;
constexpr std::int64_t kSmallCallBytes = 32 << 20;
/// From so many passes on, narrower vectors are tried. Beyond the most, the map kernel is faster.
constexpr double kManyPasses = 10;
constexpr double kMostPasses = 28;

struct BrickKernels {
  using Config = BrickConfig;

  static KernelSource source(const Config& config, std::string_view function) {
    return map_source({"brick", "ops/elementwise/brick_kernel.hpp", "BrickKernel"}, config, function);
  }
};

std::int64_t dot(const Extents& index, const Extents& strides) {
  std::int64_t sum = 0;
  for (std::size_t walk = 0; walk < index.size(); ++walk) sum += index[walk] * strides[walk];
  return sum;
}

/// Where an input's brick lies in shared memory.
struct Stage {
  Extents strides = {};  ///< They count bytes, for each walk.
  std::int64_t bytes = 0;
  int unit = 4;
};

class BrickPlanner {
 public:
  BrickPlanner(const BrickShape& shape, std::span<const Array* const> arrays, bool copies)
      : shape_(shape), arrays_(arrays), grid_(shape.grid()), copies_(copies) {
    for (std::size_t array = 0; array < arrays.size(); ++array) runs_.push_back(shape.runs_in(array));
  }

  /// Whether the result's runs are so short that the parts of sectors at their ends take much of the time.
  bool has_many_ragged_ends() const {
    const bool is_whole = alignment_of_runs(0) == kSectorBytes && runs_[0].length * bytes(0) % kSectorBytes == 0;
    return !is_whole && !grid_.empty() && runs_[0].length * bytes(0) < kLongRunBytes;
  }

  /// `vector_bytes` is what a thread gathers at once, in the widest type.
  std::optional<BrickMap> plan(int threads, int vector_bytes) {
    for (std::size_t array = 0; array < arrays_.size(); ++array) {
      if (!suits(array)) return std::nullopt;
    }
    map_ = BrickMap{};
    map_.config.input_count = static_cast<u8>(arrays_.size() - 1);
    map_.config.threads = threads;
    map_.shape = {.threads = threads, .overlap = true};
    plan_grid();
    plan_result(vector_bytes / widest_bytes(*arrays_[0], arrays_.subspan(1)));
    for (std::size_t array = 1; array < arrays_.size(); ++array) plan_input(array);
    return map_.shape.shared_bytes <= kMostSharedBytes ? std::optional(map_) : std::nullopt;
  }

 private:
  int bytes(std::size_t array) const { return bytes_of(arrays_[array]->type); }
  Type type(std::size_t array) const { return copies_ ? type_of_size(bytes(array)) : arrays_[array]->type; }
  std::int64_t stride(std::size_t array, std::size_t walk) const {
    return shape_.walks()[walk].strides[array] * bytes(array);
  }

  bool suits(std::size_t array) const {
    const Runs& runs = runs_[array];
    std::int64_t reach = 0;
    for (const std::size_t walk : runs.across) reach += shape_.length(walk) * std::abs(stride(array, walk));
    const bool is_small = runs.count * kShortestRunBytes <= runs_[0].count * runs_[0].length;
    // The kernel's offsets in a brick have 32 bits.
    return reach < 1 << 29 && runs.along.size() <= kMostBrickDigits && runs.across.size() <= kMostBrickDigits &&
           (runs.length * bytes(array) >= kShortestRunBytes || (array > 0 && is_small));
  }

  void plan_grid() {
    map_.shape.blocks = 1;
    for (const std::size_t walk : grid_) {
      map_.arguments.grid[map_.arguments.grid_rank++] = Divisor::of(static_cast<int>(shape_.bricks_along(walk)));
      map_.shape.blocks = count_elements({map_.shape.blocks, shape_.bricks_along(walk)});
    }
  }

  /// Each step along the walk stands for `inner` elements.
  BrickLength length_along(std::size_t walk, std::int64_t inner) const {
    const std::int64_t last = shape_.walks()[walk].extent - (shape_.bricks_along(walk) - 1) * shape_.length(walk);
    return {static_cast<u16>(inner * shape_.length(walk)), static_cast<u16>(inner * last),
            1U << (std::ranges::find(grid_, walk) - grid_.begin())};
  }

  /// Returns the power of two, up to a sector, that divides the address of every run in every brick.
  int alignment_of_runs(std::size_t array) const {
    auto bits = std::bit_cast<std::intptr_t>(arrays_[array]->data) | kSectorBytes;
    for (const std::size_t walk : runs_[array].across) bits |= stride(array, walk);
    for (const std::size_t walk : grid_) bits |= stride(array, walk) * shape_.length(walk);
    return 1 << std::countr_zero(static_cast<std::uint64_t>(bits));
  }

  /// The vectors of a run start at a multiple of `alignment`, and end at one.
  BrickRuns describe_runs(std::size_t array, int vector_bytes, int alignment) const {
    const Runs& runs = runs_[array];
    const auto reach = static_cast<int>(runs.length * bytes(array)) + std::max(alignment - alignment_of_runs(array), 0);
    BrickRuns result{.vectors = SmallDivisor::of(round_up(reach, alignment) / vector_bytes),
                     .count = static_cast<int>(runs.count)};
    if (!runs.along.empty()) {
      result.length = length_along(runs.along.back(), runs.length / shape_.length(runs.along.back()));
    }
    for (std::size_t i = 0; i < grid_.size(); ++i) {
      result.grid_strides[i] = stride(array, grid_[i]) * shape_.length(grid_[i]);
    }
    for (std::size_t i = 0; i < runs.across.size(); ++i) {
      const std::size_t walk = runs.across[i];
      result.digits[i] = {SmallDivisor::of(static_cast<int>(shape_.length(walk))), length_along(walk, 1),
                          static_cast<int>(stride(array, walk))};
    }
    return result;
  }

  void plan_result(int vector) {
    BrickArguments<>& arguments = map_.arguments;
    arguments.out = describe_runs(0, vector * bytes(0), kSectorBytes);
    const BrickLength& length = arguments.out.length;
    const int sector = kSectorBytes / bytes(0);
    const int longest_head = sector - alignment_of_runs(0) / bytes(0);
    // The two ends of a run have its length modulo a sector, or one sector more.
    const auto ends_of = [&](int elements) {
      return elements % sector + (longest_head > elements % sector ? sector : 0);
    };
    const int ends = std::max(ends_of(length.usual), ends_of(length.last));
    arguments.ends = SmallDivisor::of(std::max(ends, 1));
    arguments.end_count = ends * arguments.out.count;
    map_.config.out = type(0);
    map_.config.digits = static_cast<u8>(runs_[0].across.size());
    map_.config.vector = static_cast<u8>(vector);
    sample_lanes();
  }

  /// Notes the first elements that the lanes of some warps gather.
  void sample_lanes() {
    const BrickRuns& out = map_.arguments.out;
    lanes_.clear();
    for (int item = 0; item < std::min(3 * kBanks, out.count * out.vectors.value); ++item) {
      Extents& index = lanes_.emplace_back();
      index.resize(shape_.walks().size());
      const auto spread = [&](std::int64_t number, const WalkOrder& order) {
        for (const std::size_t walk : order) {
          index[walk] = number % shape_.length(walk);
          number /= shape_.length(walk);
        }
      };
      spread(item / out.vectors.value, runs_[0].across);
      spread(std::min<std::int64_t>(item % out.vectors.value * map_.config.vector, runs_[0].length - 1),
             runs_[0].along);
    }
  }

  /// Returns how many passes a warp's load from the stage takes on average, for its bank conflicts.
  double passes(const Stage& stage) const {
    int sum = 0;
    for (std::size_t first = 0; first < lanes_.size(); first += kBanks) {
      std::array<int, kBanks> counts{};
      std::array<std::int64_t, kBanks> words{};
      for (std::size_t lane = first; lane < std::min(first + kBanks, lanes_.size()); ++lane) {
        const std::int64_t word = dot(lanes_[lane], stage.strides) / 4;
        auto* const end = words.begin() + (lane - first);
        if (std::find(words.begin(), end, word) == end) ++counts[word % kBanks];
        *end = word;
      }
      sum += std::ranges::max(counts);
    }
    return static_cast<double>(sum) / static_cast<double>(ceil_div<std::size_t>(lanes_.size(), kBanks));
  }

  /// A run has room for a vector on either side. `pads` has further units for each walk that counts the runs.
  Stage padded_stage(std::size_t array, int unit, const Extents& pads) const {
    const Runs& runs = runs_[array];
    Stage stage{.bytes = runs.length * bytes(array) + 2 * std::max(kBrickLoadBytes - bytes(array), 0), .unit = unit};
    stage.strides.resize(shape_.walks().size());
    for (const std::size_t walk : runs.along) stage.strides[walk] = stride(array, walk);
    for (std::size_t i = 0; i < runs.across.size(); ++i) {
      const std::size_t walk = runs.across[i];
      stage.strides[walk] = stage.bytes + ((stride(array, walk) - stage.bytes) & (unit - 1)) + pads[i] * unit;
      stage.bytes = stage.strides[walk] * shape_.length(walk);
    }
    return stage;
  }

  /// Finds for each walk in turn the padding with the fewest bank conflicts.
  Stage stage_for(std::size_t array, int unit) const {
    constexpr int kMostPadBytes = 32;
    Extents pads;
    pads.resize(runs_[array].across.size());
    double fewest = passes(padded_stage(array, unit, pads));
    for (std::size_t i = 0; i < pads.size(); ++i) {
      Extents trial = pads;
      for (trial[i] = 1; trial[i] * unit < kMostPadBytes; ++trial[i]) {
        const double count = passes(padded_stage(array, unit, trial));
        if (count < fewest) pads = trial;
        fewest = std::min(fewest, count);
      }
    }
    return padded_stage(array, unit, pads);
  }

  /// Words leave more freedom to avoid bank conflicts in the gather, and take three more passes to store.
  Stage best_stage(std::size_t array) const {
    const Stage words = stage_for(array, 4);
    const Stage vectors = stage_for(array, kBrickLoadBytes);
    return (passes(vectors) - passes(words)) * 4 / bytes(array) > 3 ? words : vectors;
  }

  void plan_input(std::size_t array) {
    const Stage stage = best_stage(array);
    map_.passes += passes(stage) * 4 / bytes(0);
    const Region region = region_of(*arrays_[array]);
    BrickInput& input = map_.arguments.inputs[array - 1];
    input.runs = describe_runs(array, kBrickLoadBytes, kBrickLoadBytes);
    input.lowest = static_cast<const char*>(region.begin) - static_cast<const char*>(arrays_[array]->data);
    input.end = input.lowest + static_cast<i64>(region.bytes);
    input.stage = map_.shape.shared_bytes;
    map_.shape.shared_bytes += round_up(static_cast<int>(stage.bytes), kBrickLoadBytes) + kBrickLoadBytes;
    const auto stride_of = [&](std::size_t walk) { return static_cast<int>(stage.strides[walk]); };
    std::ranges::transform(runs_[array].across, input.own_strides, stride_of);
    std::ranges::transform(runs_[0].across, input.out_strides, stride_of);
    u8 digits = 0;
    int period = 1;
    int expected = 0;  // This would be the walk's stride if it went on where the one before it ends.
    for (const std::size_t walk : runs_[0].along) {
      if (digits == 0 || stride_of(walk) != expected) {
        input.carries[digits++] = {SmallDivisor::of(period), stride_of(walk) - expected};
      }
      period *= static_cast<int>(shape_.length(walk));
      expected = stride_of(walk) * static_cast<int>(shape_.length(walk));
    }
    map_.config.inputs[array - 1] = {
        type(array),
        static_cast<u8>(runs_[array].across.size()),
        digits,
        static_cast<u8>(stage.unit),
        digits > 1 && map_.config.vector > 2 && input.carries[1].period.value >= map_.config.vector,
        input.carries[0].stride == bytes(array)};
  }

  BrickShape shape_;
  std::span<const Array* const> arrays_;  ///< The result comes first.
  WalkOrder grid_;
  bool copies_;
  std::vector<Runs> runs_;
  std::vector<Extents> lanes_;
  BrickMap map_;
};

}  // namespace

std::optional<BrickMap> BrickMap::arrange(const Walks& walks, const Array& out, MapInputs inputs, bool copies) {
  std::vector<const Array*> arrays{&out};
  arrays.insert(arrays.end(), inputs.begin(), inputs.end());
  std::vector<int> bytes;
  int staged_bytes = 0;
  for (const Array* array : arrays) {
    const auto moves = [index = bytes.size()](const Walk& walk) { return walk.strides[index] != 0; };
    if (array != &out && std::ranges::all_of(walks, moves)) staged_bytes += bytes_of(array->type);
    bytes.push_back(bytes_of(array->type));
  }
  const auto shape_for = [&](int threads) {
    return BrickShape(walks, bytes, threads * kBytesOfAThread / std::max(staged_bytes, bytes[0]));
  };
  // A small call wants small bricks, as its last wave of blocks leaves much of the GPU idle.
  const bool is_small = count_elements(out.shape) * bytes[0] < kSmallCallBytes;
  int threads = is_small ? 128 : 256;
  BrickPlanner planner(shape_for(threads), arrays, copies);
  while (threads < 512 && planner.has_many_ragged_ends()) {
    threads *= 2;
    planner = BrickPlanner(shape_for(threads), arrays, copies);
  }
  std::optional<BrickMap> best = planner.plan(threads, 16);
  if (best && best->passes >= kManyPasses) {
    const std::optional<BrickMap> narrow = planner.plan(threads, 8);
    if (narrow && narrow->passes < 0.8 * best->passes) best = narrow;
  }
  return best && best->passes <= kMostPasses ? best : std::nullopt;
}

void BrickMap::launch(Launcher& launcher, const MapCall& call) {
  arguments.numbers = call.numbers;
  arguments.out.data = static_cast<char*>(call.out->data);
  for (std::size_t i = 0; i < call.inputs.size(); ++i) {
    arguments.inputs[i].runs.data = static_cast<char*>(call.inputs[i]->data);
  }
  launch_with_function(launcher, launcher.plan<BrickKernels>(config), shape, arguments, call.function);
}

}  // namespace kachel::detail::op
