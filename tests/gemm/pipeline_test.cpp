// Each switch of the two main loops, at 1 to 5 steps along K and at the edges of its tile.
#include <fmt/format.h>
#include <gtest/gtest.h>

#include "harness.hpp"
#include "ops/gemm/config_text.hpp"

namespace kachel::detail::test {
namespace {

struct Pipeline {
  std::string name;
  Format format;
  Type a;
  std::string config;
  bool needs_hopper = true;
};

std::string warp(const std::string& rest) { return "unstable.loop=warp," + rest; }

std::string specialised(const std::string& rest) { return "unstable.loop=specialised," + rest; }

std::vector<Pipeline> pipelines() {
  constexpr Format kInt4 = Format::int4;
  constexpr Type kBf16 = Type::bf16;
  constexpr Type kFp16 = Type::fp16;
  return {
      {"WarpAsync", kInt4, kBf16, warp("tile=8x32x256,async=1,stages=3,wave_groups=1"), false},
      {"WarpThroughRegisters", kInt4, kFp16, warp("tile=16x48x128,async=0,stages=2,wave_groups=3"), false},
      {"WarpLateScale", kInt4, kBf16, warp("tile=24x32x128,stages=4,unstable.k_groups=2,unstable.scaling=late"), false},
      {"WarpDense", Format::bf16, kBf16, warp("tile=32x64x64,stages=3,wave_groups=2"), false},
      {"WarpPersistent", Format::fp16, kFp16, warp("tile=8x16x64,stages=2,persistent=1,unstable.blocks_per_sm=1"),
       false},
      {"WarpOneStage", kInt4, kBf16, warp("tile=8x32x128,stages=1,wave_groups=2"), false},
      {"OneStage", kInt4, kBf16, specialised("tile=16x64x128,stages=1,persistent=1,unstable.store_buffers=0")},
      {"TwoSlabs", kInt4, kBf16, specialised("tile=16x128x128,stages=2,wave_groups=1")},
      {"OneSlice", kInt4, kFp16, specialised("tile=48x64x64,stages=3")},
      {"ThroughRegisters", kInt4, kBf16, specialised("tile=32x64x128,async=0,stages=2")},
      {"CpAsyncProducers", kInt4, kBf16, specialised("tile=32x64x128,async=1,vector_bytes=8,stages=2")},
      {"KGroups", kInt4, kBf16, specialised("tile=8x64x256,stages=2,unstable.k_groups=2")},
      {"LateScale", kInt4, kFp16, specialised("tile=16x64x128,stages=3,unstable.scaling=late")},
      {"Dense", Format::bf16, kBf16, specialised("tile=16x64x64,stages=3")},
      {"DenseMulticast", Format::fp16, kFp16, specialised("tile=32x64x64,stages=2,unstable.multicast=2")},
      {"PersistentReducing", kInt4, kBf16, specialised("tile=8x64x128,stages=2,persistent=1,unstable.store_buffers=0")},
      {"PersistentTmaStore", kInt4, kBf16,
       specialised("tile=96x256x64,wave_groups=2,stages=3,persistent=1,unstable.multicast=2,unstable.store_buffers=2")},
      {"WeightSecond", Format::fp16, kFp16, specialised("transpose_c=0,tile=64x48x64,stages=3,persistent=0")},
      {"StoresThatOverlap", Format::bf16, kBf16,
       specialised("transpose_c=0,tile=128x112x64,stages=2,persistent=1,unstable.store_buffers=2")},
      {"HandsOverRegisters", Format::bf16, kBf16, specialised("tile=256x128x64,stages=3,unstable.store_buffers=1")},
  };
}

class PipelineTest : public testing::TestWithParam<Pipeline> {
 protected:
  static std::vector<Target*> targets() { return GetParam().needs_hopper ? hopper_targets() : test_targets(); }

  static Config pinned() {
    Config config;
    Constraints(GetParam().config).apply_to(config);
    return config;
  }

  /// With all guards on, so that one kernel serves every shape.
  static Case make_case(std::int64_t m, std::int64_t n, std::int64_t k, int split = 1) {
    const Pipeline& p = GetParam();
    // TMA writes only rows that are a multiple of 16 bytes.
    if (pinned().unstable.store_buffers > 0) n = round_up<std::int64_t>(n, 8);
    return {.m = m,
            .n = n,
            .k = k,
            .format = p.format,
            .a = p.a,
            .c = p.a,
            .bias = p.a,
            .config = fmt::format("{},pad_n=1,pad_k=1,split_k={}", p.config, split)};
  }
};

TEST_P(PipelineTest, RunsFromZeroToFiveStepsAndOneMore) {
  const Shape tile = pinned().tile;
  for (Target* target : targets()) {
    for (const int steps : {0, 1, 2, 3, 4, 5, 9}) check(*target, make_case(3, 20, std::int64_t{steps} * tile.k));
  }
}

TEST_P(PipelineTest, SplitsFromOneToFiveSteps) {
  const Config config = pinned();
  if (config.persistent || config.unstable.store_buffers > 0) GTEST_SKIP() << "this kernel does not split K";
  for (Target* target : hopper_targets()) {
    for (const int steps : {1, 2, 3, 4, 5}) {
      for (const int split : {2, 3}) check(*target, make_case(config.tile.m + 1, 20, steps * config.tile.k - 8, split));
    }
  }
}

TEST_P(PipelineTest, GuardsEachEdgeOfItsTile) {
  const Shape tile = pinned().tile;
  for (Target* target : targets()) {
    for (const int off : {-1, 0, 1}) check(*target, make_case(tile.m + off, tile.n + off, tile.k + 8 * off));
  }
}

TEST_P(PipelineTest, KeepsToTheErrorBoundOnRandomData) {
  const Shape tile = pinned().tile;
  Case c = make_case(tile.m + 3, 2 * tile.n + 5, 3 * tile.k + 24);
  c.data = Data::random;
  for (Target* target : targets()) check(*target, c);
}

TEST_P(PipelineTest, WalksMoreTilesThanTheGpuHoldsAtOnce) {
  const Config config = pinned();
  if (!config.persistent) GTEST_SKIP() << "this kernel has a block for each tile";
  for (Target* target : targets()) {
    const std::int64_t tiles_n = target->hardware().sm_count * 2 / 3 + 1;
    check(*target, make_case(2 * config.tile.m + 1, tiles_n * config.tile.n - 3, config.tile.k + 8));
  }
}

INSTANTIATE_TEST_SUITE_P(, PipelineTest, testing::ValuesIn(pipelines()),
                         [](const auto& info) { return info.param.name; });

}  // namespace
}  // namespace kachel::detail::test
