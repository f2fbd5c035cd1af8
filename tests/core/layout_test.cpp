// Layout transforms against plainly written formulas, and the claims of their dimensions by brute force.
#include "kachel/core/layout.hpp"

#include <fmt/format.h>
#include <gtest/gtest.h>

#include <array>
#include <functional>
#include <set>
#include <utility>
#include <vector>

#include "kachel/core/instruction.hpp"

namespace kachel::detail::test {
namespace {

constexpr int kPadding = -1;

using Point = std::array<int, kMaxLayoutRank>;

/// A layout with its lowering, so that the checks need not be templates.
struct Lowered {
  Layout layout;
  Index (*lower)(Index) = nullptr;

  int offset(const Point& point) const {
    const Index index = lower({{point[0], point[1], point[2], point[3]}});
    return index.valid ? index.at[0] : kPadding;
  }

  std::vector<int> extents() const {
    std::vector<int> all(layout.rank);
    for (int dim = 0; dim < layout.rank; ++dim) all[dim] = layout.dims[dim].extent;
    return all;
  }

  std::vector<Point> points() const {
    std::vector<Point> all(1);
    for (int dim = 0; dim < layout.rank; ++dim) {
      for (Point point : std::exchange(all, {})) {
        for (point[dim] = 0; point[dim] < layout.dims[dim].extent; ++point[dim]) all.push_back(point);
      }
    }
    return all;
  }
};

template <Layout L>
constexpr Lowered kLowered{L, &lower<L>};

std::string text(const Point& point) { return fmt::format("({}, {}, {}, {})", point[0], point[1], point[2], point[3]); }

void expect_run_holds(const Lowered& lowered, int dim) {
  const int run = lowered.layout.dims[dim].run;
  ASSERT_TRUE(is_power_of_two(run));
  for (const Point& point : lowered.points()) {
    Point first = point;
    first[dim] -= point[dim] % run;
    const int start = lowered.offset(first);
    ASSERT_TRUE(start == kPadding || start % run == 0) << "run " << run << " at " << text(first);
    ASSERT_EQ(lowered.offset(point), start == kPadding ? kPadding : start + point[dim] % run)
        << "run " << run << " at " << text(point);
  }
}

void expect_period_holds(const Lowered& lowered, int dim) {
  const Dimension& claim = lowered.layout.dims[dim];
  ASSERT_GT(claim.period, 0);
  std::set<int> changes;
  for (const Point& from : lowered.points()) {
    Point to = from;
    to[dim] += claim.period;
    if (to[dim] >= claim.extent || lowered.offset(from) == kPadding || lowered.offset(to) == kPadding) continue;
    changes.insert(lowered.offset(to) - lowered.offset(from));
  }
  EXPECT_LE(changes.size(), 1U) << "period " << claim.period;
}

void expect_claims_hold(const Lowered& lowered) {
  for (const Point& point : lowered.points()) {
    const int offset = lowered.offset(point);
    ASSERT_TRUE(offset == kPadding ? lowered.layout.padded : offset >= 0 && offset < lowered.layout.size)
        << "offset " << offset << " at " << text(point);
  }
  for (int dim = 0; dim < lowered.layout.rank; ++dim) {
    SCOPED_TRACE(fmt::format("dimension {}", dim));
    expect_run_holds(lowered, dim);
    expect_period_holds(lowered, dim);
  }
}

template <Layout L>
void expect_layout(const std::vector<int>& extents, const std::function<int(Point)>& formula) {
  ASSERT_EQ(kLowered<L>.extents(), extents);
  for (const Point& point : kLowered<L>.points()) ASSERT_EQ(kLowered<L>.offset(point), formula(point)) << text(point);
  expect_claims_hold(kLowered<L>);
}

constexpr Layout kRows = Layout::linear(6 * 16).unmerge(0, 16);

TEST(Layout, Linear) {
  expect_layout<Layout::linear(24)>({24}, [](Point p) { return p[0]; });
}

TEST(Layout, Strided) {
  expect_layout<Layout::strided(5, 16, 24)>({5, 16}, [](Point p) { return 24 * p[0] + p[1]; });
  expect_layout<Layout::strided(8, 5, 1, 12)>({8, 5}, [](Point p) { return p[0] + 12 * p[1]; });
  EXPECT_EQ(Layout::strided(5, 16, 24).size, 4 * 24 + 16);
}

TEST(Layout, Embed) {
  expect_layout<Layout::linear(64).embed(0, 4, 2, 8, 1)>({4, 8}, [](Point p) { return 2 * p[0] + p[1]; });
  expect_layout<kRows.embed(0, 2, 1, 3, 2)>({2, 3, 16}, [](Point p) { return 16 * (p[0] + 2 * p[1]) + p[2]; });
}

TEST(Layout, Unmerge) {
  expect_layout<kRows>({6, 16}, [](Point p) { return 16 * p[0] + p[1]; });
  expect_layout<kRows.unmerge(1, 4).unmerge(0, 3)>({2, 3, 4, 4},
                                                   [](Point p) { return 48 * p[0] + 16 * p[1] + 4 * p[2] + p[3]; });
}

TEST(Layout, Merge) {
  expect_layout<Layout::strided(5, 12, 16).merge(0)>({60}, [](Point p) { return p[0] / 12 * 16 + p[0] % 12; });
  expect_layout<kRows.unmerge(1, 4).unmerge(0, 3).merge(1)>({2, 12, 4},
                                                            [](Point p) { return 48 * p[0] + 4 * p[1] + p[2]; });
}

TEST(Layout, Swap) {
  expect_layout<kRows.swap(0, 1)>({16, 6}, [](Point p) { return p[0] + 16 * p[1]; });
  expect_layout<kRows.unmerge(1, 8).swap(2, 0)>({8, 2, 6}, [](Point p) { return p[0] + 8 * p[1] + 16 * p[2]; });
  expect_layout<kRows.swap(0, 1).swap(0, 1)>({6, 16}, [](Point p) { return 16 * p[0] + p[1]; });
  EXPECT_TRUE(kRows.swap(0, 1).swap(0, 1) == kRows);
}

TEST(Layout, Pad) {
  expect_layout<kRows.pad(1, 4, 2).pad(0, 0, 1)>(
      {7, 22}, [](Point p) { return p[0] < 6 && p[1] >= 4 && p[1] < 20 ? 16 * p[0] + p[1] - 4 : kPadding; });
}

TEST(Layout, Slice) {
  expect_layout<kRows.slice(0, 1, 4).slice(1, 4, 10)>({4, 10}, [](Point p) { return 16 * (p[0] + 1) + p[1] + 4; });
}

TEST(Layout, Replicate) {
  expect_layout<kRows.replicate(0, 3)>({3, 6, 16}, [](Point p) { return 16 * p[1] + p[2]; });
  expect_layout<kRows.replicate(1, 3)>({6, 3, 16}, [](Point p) { return 16 * p[0] + p[2]; });
  expect_layout<kRows.replicate(2, 3)>({6, 16, 3}, [](Point p) { return 16 * p[0] + p[1]; });
}

TEST(Layout, Swizzle) {
  expect_layout<Layout::linear(16 * 32).swizzle(0, 2, 3, 3).unmerge(0, 32)>(
      {16, 32}, [](Point p) { return 32 * p[0] + 8 * ((p[1] / 8) ^ (p[0] / 2 % 4)) + p[1] % 8; });
  expect_layout<kRows.swizzle(1, 1, 1, 2)>({6, 16}, [](Point p) { return 16 * p[0] + (p[1] ^ (p[1] < 8 ? 0 : 2)); });
}

TEST(Layout, TransformsCompose) {
  constexpr Layout kBlocked = Layout::linear(8 * 24).unmerge(0, 8).unmerge(0, 8).swap(0, 1).merge(1);
  expect_layout<kBlocked>({8, 24}, [](Point p) { return p[1] / 8 * 64 + 8 * p[0] + p[1] % 8; });
  constexpr Layout kConvolution = Layout::linear(10).pad(0, 1, 1).embed(0, 10, 1, 3, 1);
  expect_layout<kConvolution>({10, 3}, [](Point p) {
    const int tap = p[0] + p[1] - 1;
    return tap >= 0 && tap < 10 ? tap : kPadding;
  });
  constexpr Layout kDoubledRows = kRows.slice(1, 8, 8).replicate(1, 2).merge(0).swap(0, 1);
  expect_layout<kDoubledRows>({8, 12}, [](Point p) { return 16 * (p[1] / 2) + 8 + p[0]; });
}

TEST(Layout, EqualsOnlyWhatWasBuiltAlike) {
  EXPECT_TRUE(kRows == Layout::strided(6, 16, 16));
  EXPECT_FALSE(kRows == Layout::strided(6, 16, 24));
  EXPECT_FALSE(kRows.slice(1, 0, 8) == kRows.slice(1, 8, 8));
  EXPECT_FALSE(kRows.slice(1, 0, 8) == kRows.slice(1, 0, 4));
}

// A run of 1 and a period of the whole extent are always true, and would make every kernel slow.
TEST(Layout, ClaimsAreAsStrongAsKernelsNeed) {
  EXPECT_EQ(Layout::strided(5, 64, 72).dims[1].run, 8);
  EXPECT_EQ(Layout::strided(5, 64, 72).dims[0].period, 1);
  constexpr Layout kSwizzled = swizzled_layout(Type::bf16, {64, 256});
  EXPECT_EQ(kSwizzled.dims[1].run, 8);
  EXPECT_EQ(kSwizzled.dims[0].period, 8);
  EXPECT_EQ(kSwizzled.dims[1].period, 64);
}

/// Builds valid layouts at compile time, which is where lower() needs them.
class RandomLayouts {
 public:
  constexpr explicit RandomLayouts(u64 seed) : state_(seed) {}

  constexpr Layout next() {
    Layout layout = Layout::linear(32 * (2 + below(7)));
    const int depth = 2 + below(Layout::kMaxTransforms - 1);
    while (layout.depth < depth) layout = transformed(layout, below(layout.rank));
    return layout;
  }

 private:
  constexpr int below(int limit) {
    state_ = state_ * 6364136223846793005ULL + 1442695040888963407ULL;
    return static_cast<int>((state_ >> 33) % limit);
  }

  /// Mostly with several factors of two, which leaves the claims something to say.
  constexpr int size() { return (1 << below(5)) * (below(4) == 0 ? 3 : 1); }

  /// Returns the layout itself where the transform that it draws does not fit.
  constexpr Layout transformed(const Layout& layout, int dim) {
    const int extent = layout.dims[dim].extent;
    const bool has_room = layout.rank < kMaxLayoutRank;
    const int first = size();
    const int second = size();
    switch (below(10)) {
      case 0:
      case 1: return has_room && extent % first == 0 ? layout.unmerge(dim, first) : layout;
      case 2: return has_room && first <= extent ? embedded(layout, dim, first, second) : layout;
      case 3: return dim + 1 < layout.rank ? layout.merge(dim) : layout;
      case 4: return layout.rank > 1 ? layout.swap(dim, (dim + 1) % layout.rank) : layout;
      case 5: return first < extent ? layout.slice(dim, first * below(2), extent - first) : layout;
      case 6: return has_room && below(2) == 0 ? layout.replicate(below(layout.rank + 1), 2) : layout;
      case 7: return first + second <= extent ? layout.pad(dim, first * below(2), second) : layout;
      default: return swizzled(layout, dim);
    }
  }

  constexpr Layout embedded(const Layout& layout, int dim, int inner, int stride) {
    const int outer = lesser((layout.dims[dim].extent - inner) / stride + 1, 8);
    return below(2) == 0 ? layout.embed(dim, outer, stride, inner, 1) : layout.embed(dim, inner, 1, outer, stride);
  }

  constexpr Layout swizzled(const Layout& layout, int dim) {
    const int bits = 1 + below(2);
    const int base = below(3);
    return layout.dims[dim].extent % (1 << (base + bits)) == 0 ? layout.swizzle(dim, bits, base, bits + below(2))
                                                               : layout;
  }

  u64 state_;
};

template <u64... Seeds>
std::vector<Lowered> random_layouts(std::integer_sequence<u64, Seeds...> /*seeds*/) {
  return {kLowered<RandomLayouts(Seeds).next()>...};
}

TEST(Layout, ClaimsHoldForRandomChainsOfTransforms) {
  int seed = 0;
  for (const Lowered& lowered : random_layouts(std::make_integer_sequence<u64, 150>())) {
    SCOPED_TRACE(fmt::format("seed {}", seed++));
    expect_claims_hold(lowered);
  }
}

/// The hardware XORs bits 4 to 6 of a byte's address with bits 7 to 9.
template <Type T, int Rows, int Cols>
void expect_hardware_swizzle() {
  SCOPED_TRACE(name_of(T));
  expect_layout<swizzled_layout(T, {Rows, Cols})>({Rows, Cols}, [](Point p) {
    const int bit = p[1] * bits_of(T);
    const int plain = (bit / 1024 * Rows + p[0]) * 128 + bit / 8 % 128;
    const int byte = plain ^ (plain >> 7 & 7) << 4;
    return (8 * byte + bit % 8) / bits_of(T);
  });
}

TEST(SwizzledLayout, IsTheHardwareSwizzleOf128Bytes) {
  expect_hardware_swizzle<Type::bf16, 8, 64>();
  expect_hardware_swizzle<Type::fp16, 24, 192>();
  expect_hardware_swizzle<Type::fp32, 16, 64>();
  expect_hardware_swizzle<Type::fp8, 16, 256>();
  expect_hardware_swizzle<Type::int4, 16, 512>();
}

// ldmatrix reads one matrix at a time: 16 bytes from each of eight rows.
TEST(SwizzledLayout, HasNoBankConflictsForLdmatrix) {
  const Lowered& lowered = kLowered<swizzled_layout(Type::bf16, {24, 192})>;
  for (int top = 0; top + 8 <= 24; ++top) {
    for (int left = 0; left < 192; left += 8) {
      std::set<int> banks;
      for (int i = 0; i < 64; ++i) banks.insert(lowered.offset({top + i / 8, left + i % 8}) / 2 % 32);
      ASSERT_EQ(banks.size(), 32U) << top << ", " << left;
    }
  }
}

}  // namespace
}  // namespace kachel::detail::test
