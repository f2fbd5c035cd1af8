// The instructions' distributions against the fragment formulas of NVIDIA's tensor cores.
#include "kachel/core/instruction.hpp"

#include <gtest/gtest.h>

#include <functional>
#include <utility>

namespace kachel::detail::test {
namespace {

int first_row(int thread) { return 16 * (thread / 32) + thread % 32 / 4; }

Coord accumulator(int thread, int i) {
  return {first_row(thread) + 8 * (i / 2 % 2), 8 * (i / 4) + 2 * (thread % 4) + i % 2};
}

Coord a_operand(int thread, int element) {
  const int word = element / 2;
  return {first_row(thread) + 8 * (word % 2), 8 * (word / 2) + 2 * (thread % 4) + element % 2};
}

Coord b_operand(int lane, int element) { return {lane / 4, 8 * (element / 2) + 2 * (lane % 4) + element % 2}; }

void expect_fragments(const Distribution& d, int threads, Coord shape, const std::function<Coord(int, int)>& formula) {
  ASSERT_EQ(d.threads(), threads);
  ASSERT_EQ(std::pair(d.shape().row, d.shape().col), std::pair(shape.row, shape.col));
  for (int t = 0; t < threads; ++t) {
    for (int e = 0; e < d.elements(); ++e) {
      ASSERT_TRUE(d.thread.place(t) + d.element.place(e) == formula(t, e)) << "thread " << t << ", element " << e;
    }
  }
}

TEST(Instruction, MmaSyncHasTheHardwaresFragments) {
  for (const Type type : {Type::bf16, Type::fp16}) {
    expect_fragments(mma_sync(type).a(), 32, {16, 16}, a_operand);
    expect_fragments(mma_sync(type).b(), 32, {8, 16}, b_operand);
    expect_fragments(mma_sync(type).c(), 32, {16, 8}, accumulator);
  }
}

TEST(Instruction, WgmmaHasTheHardwaresFragments) {
  for (const int n : {8, 16, 32, 48, 64, 80, 96, 112, 128, 144, 192, 240, 256}) {
    EXPECT_TRUE(is_wgmma_width(n));
    expect_fragments(wgmma(Type::bf16, n).a(), 128, {64, 16}, a_operand);
    expect_fragments(wgmma(Type::bf16, n).c(), 128, {64, n}, accumulator);
  }
  for (const int n : {0, 4, 24, 136, 512}) EXPECT_FALSE(is_wgmma_width(n));
}

TEST(TiledMma, RepeatsInAWarpAndPutsWarpsAlongMFirst) {
  constexpr TiledMma kMma{.instruction = mma_sync(Type::bf16), .repeats = {2, 3, 4}, .groups_m = 3, .groups_n = 2};
  expect_fragments(kMma.a(), 192, {96, 64}, [](int t, int e) {
    return a_operand(t % 32, e % 8) + Coord{32 * (t / 32 % 3) + 16 * (e / 32), 16 * (e / 8 % 4)};
  });
  expect_fragments(kMma.b(), 192, {48, 64}, [](int t, int e) {
    return b_operand(t % 32, e % 4) + Coord{24 * (t / 96) + 8 * (e / 16), 16 * (e / 4 % 4)};
  });
  expect_fragments(kMma.c(), 192, {96, 48}, [](int t, int e) {
    return accumulator(t % 32, e % 12) + Coord{32 * (t / 32 % 3) + 16 * (e / 12), 24 * (t / 96)};
  });
}

TEST(TiledMma, RepeatsInAWarpgroupAndPutsWarpgroupsAlongMFirst) {
  constexpr TiledMma kMma{.instruction = wgmma(Type::fp16, 48), .repeats = {2, 2, 3}, .groups_m = 2, .groups_n = 2};
  expect_fragments(kMma.a(), 512, {256, 48}, [](int t, int e) {
    return a_operand(t % 128, e % 24) + Coord{128 * (t / 128 % 2) + 64 * (e / 24), 0};
  });
  expect_fragments(kMma.c(), 512, {256, 192}, [](int t, int e) {
    return accumulator(t % 128, e % 48) + Coord{128 * (t / 128 % 2) + 64 * (e / 48), 96 * (t / 256)};
  });
}

}  // namespace
}  // namespace kachel::detail::test
