#include "ops/elementwise/map.hpp"

#include <fmt/format.h>

#include <bit>
#include <map>
#include <ranges>

#include "kachel/host/descriptor.hpp"
#include "kachel/ops/elementwise/arguments.hpp"

namespace kachel::detail::op {

KACHEL_VALUE_NAMES(Axis, "row", "col")
KACHEL_FIELDS(Coord, KACHEL_CHOICE(row), KACHEL_CHOICE(col))
KACHEL_FIELDS(DescriptorForm, KACHEL_FACT(batch_digits), KACHEL_FACT(row_digits), KACHEL_FACT(col_digits),
              KACHEL_FACT(guards), KACHEL_FACT(gathers), KACHEL_FACT(gathered_axis))
KACHEL_FIELDS(MapArray, KACHEL_FACT(type), KACHEL_FACT(vector_bytes), KACHEL_FACT(staged), KACHEL_FACT(form))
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
    const std::string instance =
        fmt::format("MapKernel<chosen(), {}, {}>", function.empty() ? "Unchanged" : "expression::Function",
                    fmt::join(std::views::iota(0, int{config.input_count}), ", "));
    const std::string definition = function.empty() ? ""
                                                    : fmt::format(R"(#include "kachel/ops/elementwise/functions.hpp"
namespace kachel::detail::expression {{
struct Function {{
  KACHEL_DEVICE float operator(){}
}};
}}
)",
                                                                  function);
    return kernel_source({kName, "ops/elementwise/kernel.hpp", instance, definition}, config);
  }
};

/// Orders walks by one array's strides. A dimension along which it is broadcast comes last.
auto by_strides_of(std::size_t array) {
  return [array](const Walk& walk) { return static_cast<std::uint64_t>(std::abs(walk.strides[array])) - 1; };
}

/// The walks, each with its fastest first, as the kernel's columns, rows and batch.
class Axes {
 public:
  Axes(Walks& walks, std::span<const Array> inputs) : walks_(walks) {
    std::ranges::sort(walks_, {}, by_strides_of(0));
    for (std::size_t array = 1; array <= inputs.size(); ++array) {
      if (!lies_otherwise(array, bytes_of(inputs[array - 1].type))) continue;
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

  TensorDescriptor describe(const Array& tensor, std::size_t array) const {
    ConstTensor slowest_first(tensor.data, tensor.type, tensor.device, {});
    const auto add = [&](std::size_t begin, std::size_t end) {
      for (std::size_t i = std::max(end, begin + 1); i-- > begin;) {
        slowest_first.shape.push_back(i < end ? walks_[i].extent : 1);
        slowest_first.strides.push_back(i < end ? walks_[i].strides[array] : 0);
      }
      return static_cast<int>(std::max(end, begin + 1) - begin);
    };
    const int of_batch = rows_end_ < walks_.size() ? add(rows_end_, walks_.size()) : 0;
    const int of_rows = add(cols_end_, rows_end_);
    const int of_cols = add(0, cols_end_);
    TensorDescriptor descriptor(slowest_first);
    descriptor.merge(of_batch + of_rows, of_cols).merge(of_batch, of_rows);
    if (of_batch > 1) descriptor.merge(0, of_batch);
    return descriptor;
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

/// Only a caller's function can fail to compile, and then the compiler's first error says why.
void compile_function(Launcher& launcher, const AnyPlan& plan, std::string_view function) {
  try {
    if (launcher.target() != nullptr) plan.kernel(*launcher.target(), function);
  } catch (const CompileError& error) {
    throw BadCall(fmt::format("expression does not compile: {}", error.first_error()));
  }
}

/// All that follows from the arrays' types, shapes, strides and alignments.
struct Arrangement {
  MapConfig problem;
  MapArguments<> arguments;
};

Arrangement arrange(Walks walks, const Array& out, std::span<const Array> inputs, bool copies) {
  int widest = bytes_of(out.type);
  for (const Array& input : inputs) widest = std::max(widest, bytes_of(input.type));
  const Axes axes(walks, inputs);
  Arrangement result{{.ragged_end = axes.rows() == 1 && axes.cols() % (16 / widest) != 0,
                      .input_count = static_cast<u8>(inputs.size())},
                     {}};
  auto& [problem, arguments] = result;
  for (std::size_t i = 0; i <= inputs.size(); ++i) {
    const Array& tensor = i == 0 ? out : inputs[i - 1];
    const TensorDescriptor descriptor = axes.describe(tensor, i);
    const int bytes = bytes_of(tensor.type);
    MapArray& array = i == 0 ? problem.out : problem.inputs[i - 1];
    array = {
        .type = copies ? type_of_size(bytes) : tensor.type, .staged = axes.is_staged(i), .form = descriptor.form()};
    array.vector_bytes =
        std::min(vector_bytes_of(descriptor, array, problem.ragged_end), array.staged ? 16 : 16 / widest * bytes);
    (i == 0 ? arguments.out : arguments.inputs[i - 1]) = descriptor.for_kernel(array.form);
  }
  problem.tile = tile_for(axes.rows(), axes.cols(), tile_elements(widest, inputs.size()),
                          problem.out.vector_bytes > bytes_of(out.type));
  return result;
}

/// Arranging takes as long as a launch, and a model repeats a few calls, so each thread remembers its latest. The
/// result has the arrays' addresses, and lasts until the thread's next call.
Arrangement& arrangement_for(const Walks& walks, const Array& out, std::span<const Array> inputs, bool copies) {
  constexpr std::size_t kMostRemembered = 128;
  thread_local std::map<std::vector<std::int64_t>, Arrangement> known;
  thread_local std::vector<std::int64_t> key;
  key = {std::ssize(inputs), copies ? 1 : 0};
  for (std::size_t i = 0; i <= inputs.size(); ++i) {
    const Array& tensor = i == 0 ? out : inputs[i - 1];
    key.insert(key.end(), {static_cast<std::int64_t>(tensor.type), std::bit_cast<std::intptr_t>(tensor.data) % 16});
    for (const Walk& walk : walks) key.insert(key.end(), {walk.extent, walk.strides[i]});
  }
  auto found = known.find(key);
  if (found == known.end()) {
    if (known.size() == kMostRemembered) known.clear();
    found = known.emplace(key, arrange(walks, out, inputs, copies)).first;
  }
  MapArguments<>& arguments = found->second.arguments;
  arguments.out.data = out.data;
  for (std::size_t i = 0; i < inputs.size(); ++i) arguments.inputs[i].data = inputs[i].data;
  return found->second;
}

}  // namespace

void launch_map(Launcher& launcher, const Walks& walks, const Array& out, std::span<const Array> inputs,
                std::string_view function) {
  auto& [problem, arguments] = arrangement_for(walks, out, inputs, function.empty());
  const auto& plan = launcher.plan<MapKernels>(problem);
  const MapConfig& config = plan.config();
  if (!function.empty()) compile_function(launcher, plan, function);
  arguments.tiles_across = Divisor::of(ceil_div(arguments.out.cols, config.tile.col));
  arguments.tiles_down = Divisor::of(ceil_div(arguments.out.rows, config.tile.row));
  launcher.launch(
      plan,
      {.blocks = count_elements({arguments.tiles_across.value, arguments.tiles_down.value, arguments.out.batches}),
       .threads = config.threads,
       .shared_bytes = plan.geometry().shared_bytes,
       .overlap = true},
      arguments, function);
}

}  // namespace kachel::detail::op
