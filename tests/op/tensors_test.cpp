// Overlap, the merging of dimensions and alignment, each against a count of the elements one by one.
#include <gmock/gmock.h>

#include <map>
#include <numeric>
#include <set>

#include "op/launcher.hpp"
#include "op/merge.hpp"
#include "op/overlap.hpp"
#include "op/reference.hpp"
#include "op/sampler.hpp"
#include "support/target.hpp"

namespace kachel::detail::op {
namespace {

alignas(256) char memory[1 << 12];

ConstTensor random_view(Sampler& draw) {
  ConstTensor view(nullptr, draw.pick({Type::uint8, Type::bf16, Type::fp32}), {}, {});
  view.data = advanced<const void>(memory + (1 << 11), draw.between(-12, 12), view.type);
  for (std::int64_t rank = draw.between(0, 4); rank > 0; --rank) {
    view.shape.push_back(draw.one_in(30) ? 0 : draw.between(1, 4));
    view.strides.push_back(draw.between(-20, 20));
  }
  return view;
}

std::int64_t offset_of(const Extents& shape, const Extents& strides, std::int64_t flat) {
  const Extents index = index_at(shape, flat);
  return std::inner_product(index.begin(), index.end(), strides.begin(), std::int64_t{0});
}

std::multiset<const void*> bytes_in(const ConstTensor& view) {
  std::multiset<const void*> bytes;
  for (std::int64_t flat = 0; flat < count_elements(view.shape); ++flat) {
    const void* element = advanced(view.data, offset_of(view.shape, view.strides, flat), view.type);
    for (int byte = 0; byte < bytes_of(view.type); ++byte) bytes.insert(static_cast<const char*>(element) + byte);
  }
  return bytes;
}

TEST(Overlap, IsExactForSmallViews) {
  Sampler draw(test::test_seed(), SampleSize::small);
  std::map<bool, int> answers;
  for (int round = 0; round < 3000; ++round) {
    const ConstTensor a = random_view(draw);
    const ConstTensor b = random_view(draw);
    const std::multiset<const void*> of_a = bytes_in(a);
    const bool shares = std::ranges::any_of(bytes_in(b), [&](const void* byte) { return of_a.contains(byte); });
    ASSERT_EQ(may_overlap(a, b), shares) << "round " << round;
    ASSERT_EQ(may_repeat_elements(a), std::set(of_a.begin(), of_a.end()).size() != of_a.size()) << "round " << round;
    ++answers[shares];
  }
  EXPECT_GT(std::min(answers[true], answers[false]), 500);
}

TEST(Overlap, IsExactForHugeSlicesOfOneBuffer) {
  constexpr std::int64_t kRows = 1 << 24;
  const auto columns = [](std::int64_t first, std::int64_t count, std::int64_t row_step) {
    return ConstTensor(advanced(imagined_address(0), first, Type::bf16), Type::bf16, {}, {8, kRows / row_step, count},
                       {kRows * 1000, row_step * 1000, 1});
  };
  for (const auto& [one, other] : {std::pair(1, 1), {1, 2}, {2, 3}, {7, 11}}) {
    EXPECT_FALSE(may_overlap(columns(0, 600, one), columns(600, 400, other)));
    EXPECT_TRUE(may_overlap(columns(0, 601, one), columns(600, 400, other)));
  }
}

TEST(Merge, VisitsTheSameElementsOfEveryArray) {
  Sampler draw(test::test_seed(), SampleSize::small);
  for (int round = 0; round < 1000; ++round) {
    const ConstTensor view = random_view(draw);
    const std::array strides{dense_strides(view.shape), round % 2 == 0 ? view.strides : dense_strides(view.shape)};
    std::multiset<std::pair<std::int64_t, std::int64_t>> expected;
    for (std::int64_t flat = 0; flat < count_elements(view.shape); ++flat) {
      expected.emplace(flat, offset_of(view.shape, strides[1], flat));
    }
    const Walks walks = merge_dimensions(view.shape, strides);
    decltype(expected) visited;
    for_each_step(walks, [&](const Steps& offsets) { visited.emplace(offsets[0], offsets[1]); });
    ASSERT_EQ(visited, expected) << "round " << round;
    ASSERT_TRUE(round % 2 == 0 || walks.size() <= 1) << "dense arrays merge whole";
  }
}

TEST(Merge, TakesDimensionsInAnyOrderAndStopsBelow2To31) {
  EXPECT_EQ(merge_dimensions({2, 5, 3}, std::array{Extents{1, 6, 2}}).size(), 1);
  EXPECT_EQ(merge_dimensions({1 << 16, 1 << 15}, std::array{Extents{1 << 15, 1}}).size(), 2);
  EXPECT_FALSE(as_one_matrix({memory, Type::uint8, {}, {2, 3, 4}, {4, 8, 1}})) << "its rows are out of order";
  EXPECT_EQ(as_one_matrix({memory, Type::uint8, {}, {2, 1, 3, 4}, {30, 7, 10, 2}}).value_or(Matrix{}).row_stride, 10);
}

TEST(Alignment, FollowsTheAddressTheStridesAndTheLength) {
  EXPECT_EQ(widest_access({memory, Type::bf16, {}, {3, 32}}), 64);
  EXPECT_EQ(widest_access({memory + 8, Type::bf16, {}, {3, 32}}), 8);
  EXPECT_EQ(widest_access({memory, Type::bf16, {}, {3, 32}, {-34, 1}}), 4);
  EXPECT_EQ(widest_access({memory, Type::bf16, {}, {1, 32}, {33, 1}}), 64);
  EXPECT_EQ(widest_access({memory, Type::bf16, {}, {3, 30}, {32, 1}}), 4);
  EXPECT_EQ(line_alignment({memory, Type::bf16, {}, {3, 30}, {32, 1}}), 64);
  EXPECT_EQ(widest_access({memory, Type::bf16, {}, {3, 32}, {64, 2}}), 2);
}

}  // namespace
}  // namespace kachel::detail::op
