// Chains of transforms on a tensor in global memory, against a table of where each coordinate leads.
#include "kachel/host/descriptor.hpp"

#include <fmt/format.h>

#include <numeric>
#include <random>

#include "support/process.hpp"
#include "tile/harness.hpp"

namespace kachel::detail::test {
namespace {

constexpr const char* kText = R"(
constexpr Distribution kWalker = Distribution{}.repeat(kCol, 2).spread(kCol, 4).spread(kRow, 16).repeat(kRow, 2);
constexpr Distribution kRuns = coalesced({8, 32}, 4, 64);

/// One window snakes through each matrix from beyond its first corner, so that it moves forwards and backwards.
template <bool Gathers, Axis Gathered>
KACHEL_DEVICE void snake(const Arguments& a) {
  const Descriptor& from = a.descriptor;
  const DescriptorView<Type::int32, DescriptorForm{3, 4, 4, 3, Gathers, Gathered}> view(from, block_index());
  const auto out = Plain<Type::int32>(a.out).slice({block_index() * from.rows, 0}, view.shape());
  Coord corner{-3, -5};
  auto window = make_window<kWalker>(view, corner);
  for (int direction = 1; corner.row < from.rows; direction = -direction) {
    for (int i = 0; i <= from.cols / 8 + 1; ++i) {
      store_tile(make_window<kWalker>(out, corner), loaded<kWalker>(window));
      const Coord step = i <= from.cols / 8 ? Coord{0, 8 * direction} : Coord{32, 0};
      window.move(step);
      corner = corner + step;
    }
  }
}

/// Writes vectors to a part of the view.
KACHEL_DEVICE void scatter(const Arguments& a) {
  const DescriptorView<Type::int32, DescriptorForm{0, 1, 2, 0, true}, kVectors> view(a.descriptor);
  copy<kRuns>(view.slice(a.out_origin, a.step), {}, Plain<Type::int32>(a.in), {});
}
)";

const Kernels kKernels{.text = kText,
                       .functions = {"snake<false, kRow>", "snake<true, kRow>", "snake<true, kCol>", "scatter"},
                       .portable = true};

using Index = std::vector<std::int64_t>;

/// Holds, for every coordinate, the number of the element that it stands for, or 0 for padding. Each transform is
/// written from its definition.
struct Table {
  Index shape;
  std::vector<u32> numbers;

  /// `source` turns new coordinates into the old ones, which may be out of range.
  void transform(const Index& new_shape, const std::function<void(Index&)>& source) {
    std::vector<u32> result(std::reduce(new_shape.begin(), new_shape.end(), std::int64_t{1}, std::multiplies{}));
    for (std::size_t flat = 0; flat < result.size(); ++flat) {
      Index index(new_shape.size());
      auto rest = static_cast<std::int64_t>(flat);
      for (std::size_t dim = index.size(); dim-- > 0; rest /= new_shape[dim]) index[dim] = rest % new_shape[dim];
      source(index);
      result[flat] = at(index);
    }
    *this = {new_shape, result};
  }

  u32 at(const Index& index) const {
    std::int64_t flat = 0;
    for (std::size_t dim = 0; dim < shape.size(); ++dim) {
      if (index[dim] < 0 || index[dim] >= shape[dim]) return 0;
      flat = (flat * shape[dim]) + index[dim];
    }
    return numbers[flat];
  }
};

/// A random chain, as steps to apply to a descriptor and as their effect on a table.
class Chain {
 public:
  Chain(u32 seed, bool gathers) : random_(seed) {
    table.shape = {pick(1, 6), 2 * pick(1, 5), pick(2, 9)};
    tensor_shape_ = table.shape;
    table.numbers.resize(table.shape[0] * table.shape[1] * table.shape[2]);
    std::iota(table.numbers.begin(), table.numbers.end(), 1);
    elements = static_cast<int>(table.numbers.size());
    if (gathers) gather();
    for (int i = 0; i < 3; ++i) {
      const int dim = any_dim();
      const std::int64_t kind = pick(0, 4);
      if (kind <= 1) pad(dim);
      if (kind == 1 || kind == 2) embed(dim);
      if (kind == 3) slice(dim);
      if (kind == 4) replicate(dim);
    }
    permute();
  }

  /// Returns the descriptor with its dimensions merged into a batch, rows and columns.
  TensorDescriptor on(void* data, const void* entries) const {
    TensorDescriptor descriptor({data, Type::int32, {}, Extents::of(tensor_shape_.data(), 3)});
    for (const auto& step : steps_) step(descriptor, static_cast<const std::int32_t*>(entries));
    const int rank = descriptor.rank();
    return descriptor.merge(rank - (rank / 2), rank / 2).merge(1, rank - (rank / 2) - 1);
  }

  Table table;
  int elements = 0;
  std::vector<std::int64_t> entries = {0};

 private:
  std::int64_t pick(std::int64_t least, std::int64_t most) {
    return least + static_cast<std::int64_t>(random_() % (most - least + 1));
  }
  int any_dim() { return static_cast<int>(pick(0, std::ssize(table.shape) - 1)); }

  void resize(int dim, std::int64_t extent, const std::function<std::int64_t(std::int64_t)>& source) {
    Index shape = table.shape;
    shape[dim] = extent;
    table.transform(shape, [&](Index& index) { index[dim] = source(index[dim]); });
  }

  void gather() {
    const int dim = any_dim();
    entries.resize(pick(2, 9));
    for (std::int64_t& entry : entries) entry = pick(-1, table.shape[dim]);
    resize(dim, std::ssize(entries), [&](std::int64_t i) { return entries[i]; });
    steps_.emplace_back(
        [dim, size = std::ssize(entries)](auto& d, auto* on_device) { d.gather(dim, on_device, size); });
  }

  void pad(int dim) {
    const std::int64_t before = pick(0, 2);
    const std::int64_t after = pick(0, 2);
    resize(dim, before + table.shape[dim] + after, [&](std::int64_t i) { return i - before; });
    steps_.emplace_back([=](auto& d, auto*) { d.pad(dim, before, after); });
  }

  void slice(int dim) {
    const std::int64_t begin = pick(0, table.shape[dim] - 1);
    const std::int64_t extent = pick(1, table.shape[dim] - begin);
    resize(dim, extent, [&](std::int64_t i) { return i + begin; });
    steps_.emplace_back([=](auto& d, auto*) { d.slice(dim, begin, extent); });
  }

  /// As a convolution's filter slides along a dimension.
  void embed(int dim) {
    const std::int64_t stride = pick(1, 3);
    const std::int64_t dilation = pick(1, 2);
    const std::int64_t taps = pick(1, std::min<std::int64_t>(((table.shape[dim] - 1) / dilation) + 1, 3));
    const std::int64_t places = ((table.shape[dim] - 1 - ((taps - 1) * dilation)) / stride) + 1;
    Index shape = table.shape;
    shape[dim] = taps;
    shape.insert(shape.begin() + dim, places);
    table.transform(shape, [&](Index& index) {
      index[dim] = (index[dim] * stride) + (index[dim + 1] * dilation);
      index.erase(index.begin() + dim + 1);
    });
    steps_.emplace_back([=](auto& d, auto*) { d.embed(dim, places, stride, taps, dilation); });
  }

  void replicate(int dim) {
    Index shape = table.shape;
    shape.insert(shape.begin() + dim, 2);
    table.transform(shape, [&](Index& index) { index.erase(index.begin() + dim); });
    steps_.emplace_back([=](auto& d, auto*) { d.replicate(dim, 2); });
  }

  void permute() {
    Index order(table.shape.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::shuffle(order, random_);
    Index shape;
    for (const std::int64_t dim : order) shape.push_back(table.shape[dim]);
    table.transform(shape, [&](Index& index) {
      const Index permuted = index;
      for (std::size_t i = 0; i < order.size(); ++i) index[order[i]] = permuted[i];
    });
    steps_.emplace_back([=](auto& d, auto*) { d.permute(Extents::of(order.data(), order.size())); });
  }

  std::mt19937 random_;
  Index tensor_shape_;
  std::vector<std::function<void(TensorDescriptor&, const std::int32_t*)>> steps_;
};

Matrix row_of(const std::vector<std::int64_t>& values) {
  return make_matrix(Type::int32, {1, static_cast<int>(values.size())},
                     [&](int, int col) { return static_cast<u32>(values[col]); });
}

/// Returns whether the chain could be lowered, which it cannot if its gather runs along both axes.
bool check_chain(u32 seed) {
  SCOPED_TRACE(fmt::format("chain {}", seed));
  const Chain chain(seed, seed % 2 == 1);
  const TensorDescriptor imagined = chain.on(nullptr, &seed);
  DescriptorForm form;
  try {
    form = imagined.form();
  } catch (const BadCall& refusal) {
    EXPECT_THAT(refusal.what(), testing::HasSubstr("a gather along both"));
    return false;
  }
  form = {3, 4, 4, 3, form.gathers, form.gathered_axis};
  const auto cols = static_cast<int>(imagined.extent(2));
  const Call call{.function = kKernels.functions[!form.gathers                     ? 0
                                                 : form.gathered_axis == Axis::row ? 1
                                                                                   : 2],
                  .blocks = static_cast<int>(imagined.extent(0)),
                  .threads = 64,
                  .in = make_matrix(Type::int32, {1, chain.elements}, [](int, int col) { return col + 1; }),
                  .other = row_of(chain.entries),
                  .describe = [&](const auto& in, const auto& other, const auto&) {
                    return chain.on(in.data, other.data).for_kernel(form);
                  }};
  const Coord shape{static_cast<int>(chain.table.numbers.size()) / cols, cols};
  expect_output(kKernels, call, make_matrix(Type::int32, shape, [&](int row, int col) {
                  return chain.table.numbers[(row * cols) + col];
                }));
  return true;
}

TEST(Descriptor, AWindowFollowsRandomChainsOfTransforms) {
  int checked = 0;
  for (u32 seed = 0; seed < 120; ++seed) checked += check_chain(seed) ? 1 : 0;
  EXPECT_GT(checked, 100);
}

TEST(Descriptor, ScattersVectorsToASliceAndDropsRowsOutOfRange) {
  const std::vector<std::int64_t> rows{0, 4, -1, 2, 6, 5, 1};
  const Matrix in = random_codes(Type::int32, {8, 32});
  // Each row of the view is the first 8 of each 12 columns of a row of the output.
  const Call call{.function = "scatter",
                  .in = in,
                  .other = row_of(rows),
                  .out_origin = {1, 4},
                  .step = {5, 16},
                  .describe = [](const auto&, const auto& other, const auto& out) {
                    TensorDescriptor descriptor({out.data, Type::int32, {}, {6, 36}});
                    descriptor.unmerge(1, 12).slice(2, 0, 8).merge(1).gather(0, static_cast<const int*>(other.data), 7);
                    EXPECT_EQ(descriptor.vector_bytes(Axis::col), 16);
                    EXPECT_EQ(descriptor.vector_bytes(Axis::row), 0);
                    return descriptor.for_kernel(descriptor.form());
                  }};
  expect_output(kKernels, call, make_matrix(Type::int32, {6, 36}, [&](int row, int col) {
                  const auto source = static_cast<int>(std::ranges::find(rows, row) - rows.begin()) - 1;
                  const int in_view = (col / 12 * 8) + (col % 12) - 4;
                  const bool written = source >= 0 && source < 5 && col % 12 < 8 && in_view >= 0 && in_view < 16;
                  return written ? in.code(source, in_view) : unwritten(Type::int32);
                }));
}

TEST(Descriptor, DividesEveryIntExactly) {
  constexpr int kLargest = std::numeric_limits<int>::max();
  for (const int value : {1, 2, 3, 7, 641, 65535, 65537, (1 << 30) + 1, kLargest}) {
    const int last_multiple = kLargest / value * value;
    for (const int number :
         {0, 1, -1, value - 1, value, -value, last_multiple - 1, last_multiple, kLargest, -kLargest - 1}) {
      EXPECT_EQ(Divisor::of(value).quotient(number), std::floor(1.0L * number / value)) << number << " / " << value;
    }
  }
}

TEST(Descriptor, JoinsEvenlySpacedDimensionsAndFindsTheWidestVector) {
  alignas(16) static char memory[16];
  TensorDescriptor dense({&memory, Type::bf16, {}, {3, 1, 5, 6, 4}});
  EXPECT_EQ(dense.merge(0, 3).merge(1).form(), DescriptorForm{});
  EXPECT_EQ(dense.vector_bytes(Axis::col), 16);
  EXPECT_EQ(dense.slice(1, 2, 20).vector_bytes(Axis::col), 4);
  EXPECT_EQ(dense.pad(1, 8, 0).vector_bytes(Axis::col), 0);
}

TEST(Descriptor, RefusesABadTransformAndStaysAsItWas) {
  const std::int32_t table = 0;
  TensorDescriptor d({nullptr, Type::bf16, {}, {1 << 16, 1 << 15, 6, 4}, {1, 1 << 16, 0, 7}});
  const auto expect_refusal = [](const auto& transform, const char* text) {
    EXPECT_THAT(transform, throws_with<BadCall>(text));
  };
  expect_refusal([&] { d.merge(0); }, "the merged extent is 2147483648");
  expect_refusal([&] { d.merge(3); }, "count is 2");
  expect_refusal([&] { d.unmerge(2, 4); }, "must divide 6");
  expect_refusal([&] { d.embed(2, 3, 2, 3, 1); }, "the last coordinate is 6");
  expect_refusal([&] { d.slice(4, 0, 1); }, "dim is 4");
  expect_refusal([&] { d.permute({0, 1, 2, 2}); }, "each of the 4 dimensions once");
  expect_refusal([&] { d.form(); }, "the rank is 4");
  d.merge(2).pad(0, 1, 1);
  expect_refusal([&] { d.pad(2, 1, 1); }, "not evenly spaced");
  expect_refusal([&] { d.gather(0, &table, 1); }, "has padding");
  expect_refusal([&] { d.for_kernel({1, 1, 1, 1}); }, "form.col_digits is 1");
  EXPECT_EQ(d.form(), (DescriptorForm{1, 1, 2, 1}));
}

TEST(Descriptor, CompilesForGpus) { expect_compiles_for_gpus(kKernels); }

}  // namespace
}  // namespace kachel::detail::test
