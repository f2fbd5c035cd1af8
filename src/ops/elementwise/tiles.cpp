#include "ops/elementwise/tiles.hpp"

#include <cstring>

namespace kachel::detail::op {

KACHEL_FIELDS(Coord, KACHEL_CHOICE(row), KACHEL_CHOICE(col))
KACHEL_FIELDS(MapArray, KACHEL_FACT(type), KACHEL_FACT(vector_bytes), KACHEL_FACT(staged), KACHEL_FACT(stepwise),
              KACHEL_FACT(form))
KACHEL_FIELDS(MapConfig, KACHEL_FACT(out), KACHEL_FACT(inputs), KACHEL_FACT(ragged_end), KACHEL_FACT(input_count),
              KACHEL_CHOICE(threads), KACHEL_TUPLE_CHOICE(tile))

namespace {

/// Memory is as fast as it gets in stretches of so many bytes.
constexpr std::int64_t kLongRunBytes = 128;
/// An axis of so many elements leaves little of its last tile empty.
constexpr std::int64_t kLongAxis = 512;

struct MapKernels {
  /// It is the config with the tile that suits the arrays.
  using Problem = MapConfig;
  using Config = MapConfig;
  static constexpr std::string_view kName = "map";
  static constexpr bool kKeepsBatchInvariance = true;

  struct Geometry {
    explicit Geometry(const Config& config) : shared_bytes(config.shared_bytes()) {}
    int shared_bytes;
  };

  static std::vector<Config> candidates(const Problem& problem, const Hardware& hardware) {
    std::vector<Config> configs;
    for (const int threads : {128, 256}) {
      for (const auto& [down, across] : {std::pair{2, 2}, {2, 4}, {4, 2}, {4, 4}, {2, 1}, {1, 2}, {4, 1}, {1, 4}}) {
        Config config = problem;
        config.threads = threads;
        config.tile = {problem.tile.row * down / 2, problem.tile.col * across / 2};
        const int each = config.tile.row * config.tile.col / threads;
        if (each > 0 && each <= 64 && config.shared_bytes() <= hardware.shared_bytes_per_block)
          configs.push_back(config);
      }
    }
    return configs;
  }

  static KernelSource source(const Config& config, std::string_view function) {
    return map_source({kName, "ops/elementwise/kernel.hpp", "MapKernel"}, config, function);
  }
};

/// The walks, each with its fastest first, as the kernel's columns, rows and batch.
class Axes {
 public:
  Axes(Walks& walks, MapInputs inputs) : walks_(walks) {
    std::ranges::sort(walks_, {}, by_strides_of(0));
    for (std::size_t array = 1; array <= inputs.size(); ++array) {
      if (!lies_otherwise(array, bytes_of(inputs[array - 1]->type))) continue;
      split_for(array);
      return;
    }
    // A descriptor needs room for one more dimension if there are no rows.
    cols_end_ = end_of_axis(0, std::min(walks_.size(), kMaxTensorRank - 1));
    rows_end_ = end_of_axis(cols_end_, walks_.size());
  }

  std::int64_t rows() const { return extent(cols_end_, rows_end_); }
  std::int64_t cols() const { return extent(0, cols_end_); }

  /// Whether the array's shortest stride is one of the rows'.
  bool is_staged(std::size_t array) const {
    const auto* shortest = std::ranges::min_element(walks_, {}, by_strides_of(array));
    const auto place = static_cast<std::size_t>(shortest - walks_.begin());
    return place >= cols_end_ && place < rows_end_ && walks_[0].strides[array] != 0;
  }

  /// Returns how many of the first columns in a row have the same element of the array.
  std::int64_t repeats_of(std::size_t array) const {
    std::size_t end = 0;
    while (end < cols_end_ && walks_[end].strides[array] == 0) ++end;
    return extent(0, end);
  }

  TensorDescriptor describe(const Array& tensor, std::size_t array) const {
    const AxisWalks all(walks_.begin(), walks_.end());
    return describe_axes(tensor, array, all.first(rows_end_).subspan(cols_end_), all.first(cols_end_),
                         all.subspan(rows_end_));
  }

 private:
  std::int64_t extent(std::size_t begin, std::size_t end) const {
    std::int64_t product = 1;
    for (std::size_t i = begin; i < end; ++i) product *= walks_[i].extent;
    return product;
  }

  /// Takes walks from `begin` on until the axis would have too many elements.
  std::size_t end_of_axis(std::size_t begin, std::size_t limit) const {
    std::size_t end = begin;
    while (end < limit && extent(begin, end + 1) <= kLargestDimension) ++end;
    return end;
  }

  /// Whether reading the array in the result's order would jump before it has read a long run.
  bool lies_otherwise(std::size_t array, int bytes) const {
    std::int64_t run = bytes;
    for (const Walk* walk = walks_.begin(); walk != walks_.end() && run < kLongRunBytes; run *= walk++->extent) {
      if (walk->strides[array] != 0 && std::ranges::min_element(walk, walks_.end(), {}, by_strides_of(array)) != walk)
        return true;
    }
    return false;
  }

  /// Returns the walk along which an array goes on, of those that no axis has yet.
  Walk* next_of(std::size_t array) const {
    return std::ranges::min_element(walks_.begin() + rows_end_, walks_.end(), {}, by_strides_of(array));
  }

  void add_to_rows(Walk* walk) { std::rotate(walks_.begin() + rows_end_++, walk, walk + 1); }

  void add_to_cols(Walk* walk) {
    std::rotate(walks_.begin() + cols_end_++, walk, walk + 1);
    ++rows_end_;
  }

  /// Whether an axis should take the array's next walk. A very short axis stays so if the array goes on along the other
  /// axis instead: so do the lanes then, in a flat tile.
  bool wants_more(std::size_t array, std::int64_t length, const Walk& first_of_other) const {
    constexpr std::int64_t kVeryShort = 16;
    const Walk& next = *next_of(array);
    if (length >= kLongAxis || next.extent > kLargestDimension / length) return false;
    return length > kVeryShort || by_strides_of(array)(next) < by_strides_of(array)(first_of_other);
  }

  /// The columns get the result's fastest dimensions and the rows that array's, the shorter axis first.
  void split_for(std::size_t array) {
    add_to_cols(next_of(0));
    // The two arrays may share their fastest dimensions.
    while (rows_end_ + 1 < walks_.size() && by_strides_of(array)(walks_[0]) < by_strides_of(array)(*next_of(array)) &&
           next_of(array) == next_of(0) && next_of(0)->extent < kLongRunBytes / cols()) {
      add_to_cols(next_of(0));
    }
    add_to_rows(next_of(array));
    while (rows_end_ < walks_.size()) {
      const bool more_cols = wants_more(0, cols(), walks_[cols_end_]);
      const bool fills_no_tile =
          !more_cols && rows() * cols() < 4 * kLongAxis && next_of(array)->extent <= kLargestDimension / rows();
      const bool more_rows = wants_more(array, rows(), walks_[0]) || fills_no_tile;
      if (!more_rows && !more_cols) return;
      more_cols && (!more_rows || cols() <= rows()) ? add_to_cols(next_of(0)) : add_to_rows(next_of(array));
    }
  }

  Walks& walks_;
  std::size_t cols_end_ = 0;
  std::size_t rows_end_ = 0;
};

/// Returns the tile that is nearest to a square among those that waste little of themselves at the edges. A result
/// that is written element by element wants a wider one.
Coord tile_for(std::int64_t rows, std::int64_t cols, int elements, bool writes_vectors) {
  const double per_width = writes_vectors ? 7.5 : 24;
  Coord best;
  double least = 0;
  for (int height = 1; height <= elements; height *= 2) {
    const int width = elements / height;
    const double padded = static_cast<double>(round_up<std::int64_t>(rows, height)) *
                          static_cast<double>(round_up<std::int64_t>(cols, width));
    const double cost = padded * (1 + (height < rows ? 8.0 / height : 0) + (width < cols ? per_width / width : 0));
    if (height > 1 && cost >= least) continue;
    best = {height, width};
    least = cost;
  }
  return best;
}

/// A thread has 16 elements, and at least two vectors. With many inputs it has half as many.
int tile_elements(int widest, std::size_t inputs) {
  return MapConfig{}.threads * (widest == 1 ? 32 : 16) / (inputs > 3 ? 2 : 1);
}

/// A matrix of one row can end anywhere, as its last tile alone can do without vectors.
int vector_bytes_of(TensorDescriptor descriptor, const MapArray& array, bool ragged_end) {
  const int last = descriptor.rank() - 1;
  if (ragged_end && array.form.col_digits == 1) descriptor.slice(last, 0, descriptor.extent(last) / 16 * 16);
  return descriptor.vector_bytes(array.staged ? Axis::row : Axis::col);
}

}  // namespace

TileMap::TileMap(Walks walks, const Array& out, MapInputs inputs, bool copies) {
  const int widest = widest_bytes(out, inputs);
  const Axes axes(walks, inputs);
  problem_ = MapConfig{.ragged_end = axes.rows() == 1 && axes.cols() % (16 / widest) != 0,
                       .input_count = static_cast<u8>(inputs.size())};
  for (std::size_t i = 0; i <= inputs.size(); ++i) {
    const Array& tensor = i == 0 ? out : *inputs[i - 1];
    const TensorDescriptor descriptor = axes.describe(tensor, i);
    const int bytes = bytes_of(tensor.type);
    MapArray& array = i == 0 ? problem_.out : problem_.inputs[i - 1];
    const std::int64_t run = problem_.out.vector_bytes / bytes_of(out.type);
    array = {.type = copies ? type_of_size(bytes) : tensor.type,
             .staged = axes.is_staged(i),
             .stepwise = i > 0 && run > 2 && axes.repeats_of(i) >= run && descriptor.form().col_digits > 1,
             .form = descriptor.form()};
    array.vector_bytes =
        std::min(vector_bytes_of(descriptor, array, problem_.ragged_end), array.staged ? 16 : 16 / widest * bytes);
    const Descriptor whole = descriptor.for_kernel(array.form);
    offsets_.at(i) = problem_.descriptor_offset(static_cast<int>(i));
    std::memcpy(descriptor_of(i), &whole, descriptor_bytes(array.form));
    // Several inputs of 16 bits or more are so many bytes for each element that narrow accesses keep up.
    const bool may_be_narrow = array.stepwise || axes.repeats_of(i) > 1 || (inputs.size() > 1 && widest > 1);
    is_fast_ = is_fast_ && (may_be_narrow || array.vector_bytes * widest >= 16 * bytes);
  }
  // A batch of transposes gets here only if its sides are short or its result's rows go on along the batch.
  if (copies && walks.size() == 3 && problem_.inputs[0].staged && walks[0].strides[1] != 1) is_fast_ = false;
  problem_.tile = tile_for(axes.rows(), axes.cols(), tile_elements(widest, inputs.size()),
                           problem_.out.vector_bytes > bytes_of(out.type));
}

void TileMap::launch(Launcher& launcher, const MapCall& call) {
  Descriptor& out = *static_cast<Descriptor*>(descriptor_of(0));
  // Only a plan for a target and without constraints is known to be the next call's too.
  Target* const target = launcher.constraints().empty() ? launcher.target() : nullptr;
  if (target == nullptr || target != planned_for_) {
    const auto& plan = launcher.plan<MapKernels>(problem_);
    const MapConfig& config = plan.config();
    arguments_.tiles_across = Divisor::of(ceil_div(out.cols, config.tile.col));
    arguments_.tiles_down = Divisor::of(ceil_div(out.rows, config.tile.row));
    shape_ = {.blocks = count_elements({arguments_.tiles_across.value, arguments_.tiles_down.value, out.batches}),
              .threads = config.threads,
              .shared_bytes = plan.geometry().shared_bytes,
              .overlap = true};
    plan_ = &plan;
    planned_for_ = target;
  }
  arguments_.numbers = call.numbers;
  out.data = call.out->data;
  for (std::size_t i = 0; i < call.inputs.size(); ++i) {
    static_cast<Descriptor*>(descriptor_of(1 + i))->data = call.inputs[i]->data;
  }
  launch_with_function(launcher, *plan_, shape_, arguments_, call.function);
}

}  // namespace kachel::detail::op
