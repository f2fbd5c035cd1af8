// A product whose gather would need too much scratch runs in slices of rows.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "harness.hpp"
#include "ops/gemm/linear.hpp"
#include "ops/gemm/reference.hpp"

namespace kachel::detail::test {
namespace {

Case act_order(Type a) {
  return {.m = 530, .n = 24, .k = 256, .a = a, .grouping = Grouping::shuffled, .workspace = true};
}

/// The groups are padded, so a gathered row is somewhat longer than K.
std::size_t room_for_256_rows(const Case& c) { return 300 * (c.k + 64) * detail::bytes_of(c.a); }

TEST(Slices, GiveTheRightAnswerInASmallWorkspace) {
  for (Target* target : main_targets()) {
    for (const Type a : {Type::bf16, Type::fp8}) {
      Case c = act_order(a);
      c.most_workspace = room_for_256_rows(c);
      c.bias = Type::fp32;
      c.x = {.row_gap = 3};
      c.out = {.backwards = a == Type::fp8};
      check(*target, c);
    }
  }
}

TEST(Slices, TakeTheirOwnRowsOfAnEpiloguesInput) {
  const Case c = act_order(Type::bf16);
  for (Target* target : hopper_targets()) {
    std::mt19937 random(1);
    const TestWeight weight = make_weight(*target, c, random);
    const std::vector<float> x_values = make_values(c.m * c.k, c.a, Data::exact, random);
    const std::vector<float> added = make_values(c.m * c.n, c.a, Data::exact, random);
    const PoisonedMatrix x(*target, c.a, c.m, c.k, x_values);
    const PoisonedMatrix residual(*target, c.a, c.m, c.n, added, {.column_major = true});
    const PoisonedMatrix out(*target, Type::fp32, c.m, c.n);
    const DeviceArray<char> scratch(*target, room_for_256_rows(c));
    linear(x.view(), weight.packed, out.view(),
           {.epilogue = {KACHEL_FUNCTION([](float sum, float r) { return sum + r; }), {residual.view()}},
            .workspace = scratch.data(),
            .workspace_bytes = scratch.bytes()});
    const std::vector<double> sums = reference_linear(x_values, weight.values, {}, c.m, c.n, c.k);
    const std::vector<float> result = out.values();
    for (std::size_t i = 0; i < sums.size(); ++i) ASSERT_EQ(result[i], sums[i] + added[i]) << i;
  }
}

TEST(Slices, WriteNothingIfTheWorkspaceIsTooSmallOrOverALaterOne) {
  const Case c = act_order(Type::bf16);
  Target& target = *main_targets().front();
  std::mt19937 random(1);
  const PackedWeight weight = make_weight(target, c, random).packed;
  const std::size_t room = room_for_256_rows(c);
  const std::size_t first_slice = 256 * c.k * sizeof(u16);
  const DeviceArray<char> memory(target, first_slice + room);
  const ConstMatrix x{memory.data(), c.a, target.device(), c.m, c.k};
  const PoisonedMatrix out(target, c.c, c.m, c.n);
  const auto call_with = [&](std::size_t bytes) {
    return [&, bytes] {
      linear(x, weight, out.view(), {.workspace = memory.data() + first_slice, .workspace_bytes = bytes});
    };
  };
  expect_error<BadCall>(call_with(room / 2), "workspace is missing or too small");
  expect_error<BadCall>(call_with(room), "workspace (at", "overlaps x");
  EXPECT_TRUE(std::ranges::all_of(out.values(), [](float value) { return std::isnan(value); }));
}

TEST(Slices, KeepTheScratchUnderItsLimitAndThePlanTheSameWithJustThatMuch) {
  Target& target = *main_targets().front();
  const Case c{.n = 16, .k = 14336, .grouping = Grouping::shuffled};
  std::mt19937 random(1);
  const PackedWeight weight = make_weight(target, c, random).packed;
  const DeviceArray<char> anywhere(target, 16);
  for (const std::int64_t m : {1, 2200, 2305, 4096, 100001, 1 << 30}) {
    const ConstMatrix x{anywhere.data(), c.a, target.device(), m, c.k};
    const Matrix out{anywhere.data(), c.c, target.device(), m, c.n};
    const std::size_t bytes = linear_workspace_bytes(x, weight, out);
    EXPECT_LE(bytes, std::size_t{64} << 20) << m;
    const auto plan = plan_linear(x, weight, out, {.workspace = anywhere.data(), .workspace_bytes = bytes});
    EXPECT_GE(plan.problem.m, std::min<std::int64_t>(m, 1024)) << m;
    EXPECT_EQ(plan.problem, plan_linear(x, weight, out, with_endless_workspace(LinearOptions{})).problem) << m;
  }
}

}  // namespace
}  // namespace kachel::detail::test
