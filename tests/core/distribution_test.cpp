// Distributions against plainly written formulas.
#include "kachel/core/distribution.hpp"

#include <gtest/gtest.h>

#include <functional>
#include <map>
#include <utility>
#include <vector>

#include "kachel/core/array.hpp"

namespace kachel::detail::test {
namespace {

using Place = std::pair<int, int>;

constexpr Axis kRow = Axis::row;
constexpr Axis kCol = Axis::col;

constexpr Distribution kPairs = Distribution{}.repeat(kCol, 2).spread(kCol, 4).spread(kRow, 8);
constexpr Distribution kFragment = kPairs.repeat(kRow, 2).repeat(kCol, 2);
/// The accumulator of AMD's 32 x 32 MFMA, over a wave of 64 lanes.
constexpr Distribution kWave = Distribution{}.repeat(kRow, 4).spread(kCol, 32).spread(kRow, 2).repeat(kRow, 4);
constexpr Distribution kOdd =
    Distribution{}.repeat(kCol, 6).spread(kRow, 3).replicate(2).spread(kCol, 5).repeat(kRow, 2);

std::vector<Distribution> samples() {
  return {Distribution{},
          kPairs,
          kFragment,
          kFragment.transposed(),
          kFragment.replicate(2).spread(kRow, 2).repeat(kCol, 3),
          kWave,
          kWave.spread(kCol, 4),
          kOdd,
          interleaved(kFragment),
          coalesced({64, 64}, 8, 128)};
}

Place pair_of(Coord where) { return {where.row, where.col}; }

Place place_of(const Distribution& d, int thread, int element) {
  return pair_of(d.thread.place(thread) + d.element.place(element));
}

/// For each place, the threads and elements that hold it, in ascending order.
std::map<Place, std::vector<std::pair<int, int>>> holders(const Distribution& d) {
  std::map<Place, std::vector<std::pair<int, int>>> all;
  for (int t = 0; t < d.threads(); ++t) {
    for (int e = 0; e < d.elements(); ++e) all[place_of(d, t, e)].emplace_back(t, e);
  }
  return all;
}

void expect_places(const Distribution& d, int threads, int elements, const std::function<Place(int, int)>& formula) {
  ASSERT_EQ(d.threads(), threads);
  ASSERT_EQ(d.elements(), elements);
  for (int t = 0; t < threads; ++t) {
    for (int e = 0; e < elements; ++e) ASSERT_EQ(place_of(d, t, e), formula(t, e)) << "thread " << t << ", " << e;
  }
}

void expect_covers(const Distribution& d, Coord shape, std::size_t copies) {
  ASSERT_EQ(pair_of(d.shape()), pair_of(shape));
  const auto all = holders(d);
  ASSERT_EQ(all.size(), static_cast<std::size_t>(shape.row * shape.col));
  for (const auto& [place, held] : all) {
    ASSERT_TRUE(place.first < shape.row && place.second < shape.col);
    ASSERT_EQ(held.size(), copies);
  }
}

TEST(Distribution, RepeatAddsElements) {
  expect_places(Distribution{}.repeat(kCol, 3).repeat(kRow, 2).repeat(kCol, 2), 1, 12,
                [](int, int e) { return Place{e / 3 % 2, e % 3 + 3 * (e / 6)}; });
}

TEST(Distribution, SpreadAddsThreads) {
  expect_places(kPairs, 32, 2, [](int t, int e) { return Place{t / 4, 2 * (t % 4) + e}; });
  expect_covers(kPairs, {8, 8}, 1);
}

TEST(Distribution, ReplicateGivesMoreThreadsTheSameElements) {
  const Distribution d = kPairs.replicate(3).spread(kRow, 2);
  expect_places(d, 192, 2, [](int t, int e) { return Place{t % 32 / 4 + 8 * (t / 96), 2 * (t % 4) + e}; });
  expect_covers(d, {16, 8}, 3);
}

TEST(Distribution, DescribesAWaveOf64Lanes) {
  expect_places(kWave, 64, 16, [](int lane, int e) { return Place{8 * (e / 4) + 4 * (lane / 32) + e % 4, lane % 32}; });
  expect_covers(kWave, {32, 32}, 1);
}

TEST(Distribution, FurtherThreadsWrapAround) {
  for (int t = 0; t < 32; ++t) EXPECT_EQ(place_of(kPairs, t + 96, 1), place_of(kPairs, t, 1));
}

TEST(Distribution, TransposedSwapsTheAxes) {
  for (const Distribution& d : samples()) {
    expect_places(d.transposed(), d.threads(), d.elements(), [&](int t, int e) {
      const auto [row, col] = place_of(d, t, e);
      return Place{col, row};
    });
  }
}

TEST(Distribution, OnePerRowKeepsEachThreadsRows) {
  expect_places(kFragment.one_per_row(), 32, 2, [](int t, int e) { return Place{t / 4 + 8 * e, 0}; });
  expect_places(kWave.one_per_row(), 64, 16, [](int t, int e) { return Place{place_of(kWave, t, e).first, 0}; });
  expect_places(kOdd.one_per_row(), 30, 2, [](int t, int e) { return Place{t % 3 + 3 * e, 0}; });
}

TEST(Distribution, OwnerIsTheFirstHolder) {
  for (const Distribution& d : samples()) {
    for (const int lanes : {32, 64}) {
      for (const auto& [place, held] : holders(d)) {
        const Owner owner = d.owner({place.first, place.second}, lanes);
        const auto [thread, element] = held.front();
        ASSERT_EQ(std::tuple(owner.warp, owner.lane, owner.element),
                  std::tuple(thread / lanes, thread % lanes, element));
      }
    }
  }
}

bool comes_in_runs(const Distribution& d, Axis axis, int length) {
  if (d.elements() % length != 0) return false;
  for (int t = 0; t < d.threads(); ++t) {
    for (int e = 0; e < d.elements(); ++e) {
      const Coord start = d.thread.place(t) + d.element.place(e - e % length);
      if (start.along(axis) % length != 0) return false;
      if (place_of(d, t, e) != pair_of(start + toward(axis, e % length))) return false;
    }
  }
  return true;
}

TEST(Distribution, RunIsTheLongestAlignedOne) {
  for (const Distribution& d : samples()) {
    for (const Axis axis : {kRow, kCol}) {
      EXPECT_TRUE(comes_in_runs(d, axis, d.run(axis)));
      EXPECT_FALSE(comes_in_runs(d, axis, 2 * d.run(axis)));
    }
  }
}

TEST(Distribution, EqualsWhatMapsAlike) {
  EXPECT_TRUE(kPairs.repeat(kCol, 2).repeat(kCol, 3) == kPairs.repeat(kCol, 6));
  EXPECT_TRUE(kPairs.spread(kRow, 1).replicate(2).replicate(2) == kPairs.replicate(4));
  const std::vector<Distribution> all = samples();
  for (const Distribution& a : all) {
    for (const Distribution& b : all) EXPECT_EQ(a == b, &a == &b);
  }
}

template <Digits D>
void expect_straight_line_forms_agree() {
  for (int i = 0; i < 2 * D.size(); ++i) ASSERT_EQ(pair_of(place<D>(i)), pair_of(D.place(i)));
  for (int i = 0; i < 40 * 40; ++i) ASSERT_EQ(index_at<D>({i / 40, i % 40}), D.index_at({i / 40, i % 40}));
}

TEST(Digits, StraightLineFormsAgreeWithTheLoops) {
  expect_straight_line_forms_agree<kFragment.element>();
  expect_straight_line_forms_agree<kWave.thread>();
  expect_straight_line_forms_agree<kOdd.thread>();
  expect_straight_line_forms_agree<storage_order(interleaved(kFragment))>();
}

TEST(Coalesced, CoversEachElementOnce) {
  for (const Coord shape : {Coord{1, 8}, {3, 24}, {8, 64}, {16, 512}, {24, 96}, {48, 64}, {128, 16}}) {
    for (const int run : {1, 2, 8}) {
      for (const int threads : {1, 32, 64, 96, 256}) {
        SCOPED_TRACE(testing::Message() << shape.row << " x " << shape.col << ", " << run << ", " << threads);
        const Distribution d = coalesced(shape, run, threads);
        expect_covers(d, shape, 1);
        EXPECT_TRUE(comes_in_runs(d, kCol, run));
        EXPECT_TRUE(d.threads() <= threads && is_power_of_two(d.threads()));
      }
    }
  }
}

TEST(Coalesced, PutsNeighbouringThreadsOnNeighbouringRuns) {
  expect_places(coalesced({16, 256}, 8, 128), 128, 32,
                [](int t, int e) { return Place{t / 16 + 8 * (e / 16), 128 * (e / 8 % 2) + 8 * (t % 16) + e % 8}; });
}

TEST(Interleaved, PutsTheEvenOfEachEightElementsFirst) {
  for (const Distribution& wide : {kFragment, kFragment.repeat(kCol, 3).repeat(kRow, 2), kPairs.repeat(kCol, 12), kWave,
                                   coalesced({8, 128}, 32, 32)}) {
    expect_places(interleaved(wide), wide.threads(), wide.elements(),
                  [&](int t, int e) { return place_of(wide, t, e / 8 * 8 + 2 * (e % 4) + e % 8 / 4); });
  }
}

TEST(OnePerBlock, KeepsTheBlocksThatEachThreadTouches) {
  // Two fragments below each other in each of two warps, in blocks of 16 rows by 8 columns.
  const Distribution blocks = kFragment.repeat(kRow, 2).spread(kRow, 2).one_per(Coord{16, 8});
  expect_places(blocks, 64, 4, [](int t, int e) { return Place{2 * (t / 32) + e / 2, e % 2}; });
}

TEST(AsStored, SortsAThreadsElementsByTheirPlaceInTheUnit) {
  const Distribution wanted = kFragment.repeat(kRow, 3).repeat(kCol, 2);
  EXPECT_TRUE(as_stored(wanted, interleaved(kFragment.repeat(kCol, 2))) ==
              interleaved(kFragment.repeat(kCol, 2)).repeat(kRow, 3));
}

TEST(StorageOrder, IsLaneAfterLane) {
  for (const Distribution& unit : {kFragment, interleaved(kFragment), kWave}) {
    const Digits order = storage_order(unit);
    ASSERT_EQ(order.size(), unit.threads() * unit.elements());
    for (int i = 0; i < order.size(); ++i) {
      ASSERT_EQ(pair_of(order.place(i)), place_of(unit, i / unit.elements(), i % unit.elements()));
    }
  }
  EXPECT_EQ(unit_bytes(Type::bf16, kFragment), 512);
  EXPECT_EQ(unit_bytes(Type::int4, kWave), 512);
}

TEST(StorageOrder, StoresOnceWhatLanesShare) {
  const Digits order = storage_order(kFragment.one_per_row());
  ASSERT_EQ(order.size(), 16);
  for (int i = 0; i < 16; ++i) EXPECT_EQ(pair_of(order.place(i)), Place(i / 2 + 8 * (i % 2), 0));
}

}  // namespace
}  // namespace kachel::detail::test
