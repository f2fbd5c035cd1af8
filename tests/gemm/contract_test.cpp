// The promises about shapes, strides, sums and scales, with the planner's own choices.
#include <gtest/gtest.h>

#include <cmath>
#include <limits>
#include <thread>

#include "harness.hpp"
#include "ops/gemm/linear.hpp"

namespace kachel::detail::test {
namespace {

void check_on_main_targets(const Case& c) {
  for (Target* target : main_targets()) check(*target, c);
}

TEST(Shapes, OneWeightRunsAtEveryMFrom0To300) {
  for (Target* target : main_targets()) {
    for (int m = 0; m <= 300; ++m) check(*target, {.m = m, .n = 32, .k = 72, .bias = Type::bf16});
  }
}

TEST(Shapes, AwkwardN) {
  for (const int n : {0, 1, 32, 576, 13653, 50257}) {
    check_on_main_targets({.m = 3, .n = n, .k = 72});
    check_on_main_targets({.m = 3, .n = n, .k = 72, .format = Format::bf16});
  }
}

TEST(Shapes, AwkwardK) {
  for (const int k : {0, 1, 3, 133, 2880, 7392}) {
    check_on_all_targets({.m = 3, .n = 24, .k = k, .bias = Type::fp32});
    check_on_main_targets({.m = 70, .n = 24, .k = k, .format = Format::fp16, .a = Type::fp16, .c = Type::fp16});
  }
}

TEST(Shapes, ADimensionOf2To31IsRefusedAtOnce) {
  const u16 element = 0;
  const ConstMatrix endless{&element, Type::bf16, Device::cpu(), std::int64_t{1} << 31, 1, 0, 0};
  EXPECT_THROW(pack(endless, Format::bf16), BadCall);
}

const std::vector<Placement> kPlacements{
    {.offset = 1},  {.row_gap = 8}, {.row_gap = 4},      {.offset = 2, .row_gap = 2},
    {.row_gap = 1}, {.spacing = 3}, {.backwards = true}, {.column_major = true},
};

TEST(Strides, OfTheActivations) {
  for (const Placement& placement : kPlacements) {
    for (const int m : {5, 70}) check_on_main_targets({.m = m, .x = placement});
  }
}

TEST(Strides, OfTheOutput) {
  for (const Placement& placement : kPlacements) {
    check_on_all_targets({.m = 5, .out = placement});
    check_on_main_targets({.m = 5, .c = Type::fp32, .out = placement});
    for (Target* target : hopper_targets()) {
      check(*target, {.m = 130, .out = placement, .config = "persistent=1,unstable.loop=specialised,tile.m=128"});
    }
  }
}

TEST(Strides, OfTheWeightTheScalesAndTheBias) {
  for (const Placement& placement : kPlacements) {
    check_on_main_targets({.bias = Type::fp16, .others = placement});
    check_on_main_targets({.format = Format::bf16, .others = placement});
  }
}

TEST(Strides, RowsOf3420) {
  for (Target* target : main_targets()) {
    check(*target, {.m = 9, .n = is_thorough(*target) ? 3420 : 220, .k = 3420, .data = Data::random});
  }
}

TEST(Strides, ARowOfActivationsMayStandForAllRows) {
  for (Target* target : main_targets()) {
    std::mt19937 random(1);
    const Case c{.m = 40};
    const TestWeight weight = make_weight(*target, c, random);
    const PoisonedMatrix row(*target, c.a, 1, c.k, make_values(c.k, c.a, Data::exact, random));
    const PoisonedMatrix one(*target, c.c, 1, c.n);
    const PoisonedMatrix all(*target, c.c, c.m, c.n);
    linear(row.view(), weight.packed, one.view());
    linear({row.view().data, c.a, target->device(), c.m, c.k, 0, 1}, weight.packed, all.view());
    const std::vector<float> expected = one.values();
    const std::vector<float> result = all.values();
    for (std::size_t i = 0; i < result.size(); ++i) ASSERT_EQ(result[i], expected[i % c.n]);
  }
}

TEST(Isolation, ANanRowSpoilsOnlyItsOwnOutputRow) {
  for (Target* target : main_targets()) {
    for (const int m : {5, 70}) {
      std::mt19937 random(m);
      const Case c{.m = m};
      const TestWeight weight = make_weight(*target, c, random);
      std::vector<float> values = make_values(c.m * c.k, c.a, Data::random, random);
      std::fill_n(values.begin() + 2 * c.k, c.k, std::numeric_limits<float>::quiet_NaN());
      const PoisonedMatrix x(*target, c.a, c.m, c.k, values);
      const PoisonedMatrix out(*target, c.c, c.m, c.n);
      linear(x.view(), weight.packed, out.view());
      const std::vector<float> result = out.values();
      for (std::size_t i = 0; i < result.size(); ++i) ASSERT_EQ(std::isnan(result[i]), i / c.n == 2) << i;
    }
  }
}

TEST(Sums, StayInFp32OverALongK) {
  for (const Data data : {Data::exact, Data::random}) {
    for (Target* target : hopper_targets()) {
      for (const char* config : {"split_k=1", "split_k=8"}) {
        check(*target, {.m = 4, .n = 32, .k = 29568, .a = Type::fp16, .c = Type::fp16, .data = data, .config = config});
      }
    }
  }
}

TEST(Scales, OfEveryGroupSizeAndType) {
  for (const std::int64_t group : {16, 32, 64, 96, 256, -1}) {
    for (const int m : {3, 40}) check_on_main_targets({.m = m, .k = 600, .group_size = group});
  }
  for (const Type scale : {Type::fp16, Type::fp32}) {
    for (const int m : {3, 40}) {
      for (const Data data : {Data::exact, Data::random}) {
        check_on_main_targets({.m = m, .k = 600, .group_size = 32, .scale = scale, .data = data});
      }
    }
  }
}

TEST(Scales, From2ToMinus100To2To100) {
  for (const int exponent : {-100, -30, -22, 9, 10, 12, 14, 100}) {
    for (const Type a : {Type::bf16, Type::fp16}) {
      for (const int m : {3, 40}) check_on_main_targets({.m = m, .a = a, .c = Type::fp32, .scale_exponent = exponent});
    }
  }
}

TEST(Scales, AreMultipliedIntoTheWeightOnlyWhereThatRoundsOnce) {
  const auto earliest = [](const Case& c) {
    Target& target = *test_targets().front();
    std::mt19937 random(1);
    const TestWeight weight = make_weight(target, c, random);
    const PoisonedMatrix x(target, c.a, c.m, c.k);
    const PoisonedMatrix out(target, c.c, c.m, c.n);
    const CallPlan plan = plan_linear(x.view(), weight.packed, out.view(), {});
    EXPECT_GE(plan.config.unstable.scaling, plan.problem.earliest_scaling);
    return plan.problem.earliest_scaling;
  };
  EXPECT_EQ(earliest({.data = Data::random}), Scaling::early);
  EXPECT_EQ(earliest({.a = Type::fp16, .data = Data::random}), Scaling::early);
  EXPECT_EQ(earliest({.a = Type::fp16, .scale = Type::fp16, .data = Data::random}), Scaling::early);
  EXPECT_EQ(earliest({.scale = Type::fp16, .data = Data::random}), Scaling::fine);
  EXPECT_EQ(earliest({.scale = Type::fp32, .data = Data::random}), Scaling::fine);
  EXPECT_EQ(earliest({.scale_exponent = 14}), Scaling::fine);
  EXPECT_EQ(earliest({.scale_exponent = -111}), Scaling::late);
  EXPECT_EQ(earliest({.format = Format::bf8, .scale_exponent = -100}), Scaling::late);
  EXPECT_EQ(earliest({.a = Type::fp16, .scale = Type::fp32, .data = Data::random}), Scaling::late);
  EXPECT_EQ(earliest({.a = Type::fp16, .scale_exponent = 14}), Scaling::late);
}

TEST(Determinism, ThreadsGetTheSameBitsFromOneWeight) {
  for (Target* target : hopper_targets()) {
    std::mt19937 random(1);
    const Case c{.m = 7, .n = 100, .k = 2048, .data = Data::random};
    const TestWeight weight = make_weight(*target, c, random);
    const PoisonedMatrix x(*target, c.a, c.m, c.k, make_values(c.m * c.k, c.a, c.data, random));
    std::vector<std::vector<float>> results(4);
    std::vector<std::thread> threads;
    threads.reserve(results.size());
    for (auto& result : results) {
      threads.emplace_back([&] {
        const PoisonedMatrix out(*target, Type::fp32, c.m, c.n);
        linear(x.view(), weight.packed, out.view(), {.config = "split_k=3"});
        result = out.values();
      });
    }
    for (std::thread& thread : threads) thread.join();
    for (const auto& result : results) EXPECT_EQ(result, results.front());
  }
}

}  // namespace
}  // namespace kachel::detail::test
