// What the planner chooses, and what ptxas makes of it. Nothing here runs a kernel.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <random>
#include <set>

#include "base/parallel.hpp"
#include "kachel/gemm/config_error.hpp"
#include "ops/gemm/cost.hpp"
#include "ops/gemm/grid.hpp"
#include "ops/gemm/linear.hpp"
#include "planned_kernels.hpp"
#include "runtime/nvrtc.hpp"
#include "support/matrix.hpp"

namespace kachel::detail {
namespace {

const Hardware kHopper = typical_hardware(Arch::sm90);

bool has_nvrtc() {
  try {
    compile_cuda({"empty", "extern \"C\" __global__ void empty() {}"}, "sm_80");
    return true;
  } catch (const Unavailable&) {
    return false;
  }
}

TEST(Planner, AConfigsTextPinsThatConfig) {
  for (const Config& config : candidates(layer(100, 4096, 4096), kHopper, {})) {
    const std::string text = to_string(config);
    EXPECT_EQ(to_string(plan(layer(100, 4096, 4096), kHopper, Constraints(text))), text);
  }
}

TEST(Planner, KeepsWhatIsPinnedAndChoosesTheRest) {
  for (const char* pin : {"async=0", "stages=3", "split_k=3", "persistent=1", "wave_groups=4", "vector_bytes=4",
                          "tile=16x128x256", "tile=40x48x64", "tile=192x128x64", "pad_k=1", "unstable.loop=warp"}) {
    for (const int m : {1, 100, 4096}) {
      for (const Type b : {Type::int4, Type::bf16}) {
        EXPECT_THAT(to_string(plan(layer(m, 4096, 4096, b), kHopper, Constraints(pin))), testing::HasSubstr(pin));
      }
    }
  }
}

TEST(Planner, TakesSmallTilesForOneTokenAndWgmmaForMany) {
  EXPECT_LE(plan(layer(1, 5120, 5120), kHopper, {}).tile.m, 16);
  const Config large = plan(layer(8192, 5120, 5120), kHopper, {});
  EXPECT_TRUE(is_specialised(large) && large.async && large.tile.m >= 128);
}

TEST(Planner, SplitsKWhereTilesAreFew) {
  EXPECT_GT(plan(layer(16, 256, 32768), kHopper, {}).split_k, 1);
  EXPECT_GT(plan(layer(16, 256, 32768), typical_hardware(Arch::sm80), {}).split_k, 1);
}

TEST(Planner, DoesNotSplitKAmongManySmallTiles) {
  const Problem problem = layer(640, 1280, 8192, Type::bf16);
  const auto estimate = [&](const char* pins) {
    return estimate_seconds(plan(problem, kHopper, Constraints(pins)), problem, kHopper);
  };
  // On an H200 the ratio is 1.6, because the L2 cannot feed the first.
  EXPECT_GT(estimate("tile=64x112x64,transpose_c=0,split_k=2,unstable.stream_k=0"),
            1.3 * estimate("tile=128x64x64,split_k=1"));
}

TEST(Planner, TakesNoTileThatTheL2CannotFeed) {
  // On an H100, two blocks of 64 x 112 on each SM take twice as long here as cuBLAS.
  const Config config = plan(as_planned(layer(822, 2176, 13952, Type::bf16)), kHopper, {});
  EXPECT_GE(config.tile.m * config.tile.n, 128 * 96);
}

TEST(Planner, AFewDozenKernelsServeAWeightAtEveryM) {
  for (const Type b : {Type::int4, Type::bf16}) {
    for (const auto& [n, k] : {std::pair{4096, 4096}, {18944, 3584}, {768, 3072}, {50257, 768}}) {
      EXPECT_LE(kernels_for_every_m(layer(1, n, k, b), kHopper, {}).size(), 36) << n << " x " << k;
    }
  }
}

TEST(Planner, KeepsStreamKFromReadingALargeWeightForEachTileOfTokens) {
  for (const auto& [m, n, k] : {std::array{270, 7168, 16384}, {320, 5120, 25600}, {700, 3584, 18944}}) {
    const Config config = plan(as_planned(layer(m, n, k, Type::bf16)), kHopper, {});
    EXPECT_FALSE(config.unstable.stream_k && 2 * config.tile.m < m) << describe(config);
  }
}

TEST(Planner, AShortlistIsNearlyAsGoodAsAllCandidates) {
  constexpr int kRounds = 200;
  std::mt19937 random(1);
  const auto size = [&] { return std::int64_t{8 + static_cast<int>(random() % 8)} << (2 + random() % 9); };
  double slower = 0;
  for (int round = 0; round < kRounds; ++round) {
    const Problem problem{
        .m = size(), .n = size(), .k = size(), .traits = {.b_k_major = round % 2 == 0}, .packed = false};
    const auto seconds = [&](const Config& config) { return estimate_seconds(config, problem, kHopper); };
    const Config chosen = plan(problem, kHopper, {});
    EXPECT_EQ(to_string(plan(problem, kHopper, Constraints(to_string(chosen)))), to_string(chosen));
    const std::vector<Config> all = candidates(problem, kHopper, {});
    slower += seconds(chosen) / seconds(std::ranges::min(all, {}, seconds)) - 1;
  }
  EXPECT_LT(slower / kRounds, 0.02);
}

/// Returns all that decides the order of a kernel's sums.
auto order_of(const Config& config) {
  const Config c = oriented(config);
  const Config::Unstable& u = c.unstable;
  const int parts = u.serial_segments ? u.segments : c.split_k;
  return std::tuple(u.loop, u.k_groups, u.stream_k, u.segments, parts, u.scaling, partial_k(c),
                    instruction_of(c).shape.k);
}

TEST(Planner, BatchInvarianceLeavesEveryKindOfCallOneOrder) {
  const Constraints invariant("batch_invariant=1");
  std::mt19937 random(1 + test::test_seed());
  for (const auto& kinds : {every_kind_of_layer(), every_kind_of_matmul()}) {
    for (Problem problem : kinds) {
      problem.n = 1001;
      problem.k = 5001;
      if (!test::test_all() && random() % 8 != 0) continue;
      for (const Arch arch : kAllArchs) {
        std::set<decltype(order_of({}))> orders;
        for (const std::int64_t m : {1, 300}) {
          problem.m = m;
          for (const Config& config : candidates(problem, typical_hardware(arch), invariant)) {
            const Config c = oriented(config);
            const bool is_exact = instruction_of(c).sum_type() == Type::int32 && partial_k(c) == 0;
            if (!is_exact) orders.insert(order_of(config));
          }
        }
        EXPECT_LE(orders.size(), 1) << describe(plan(problem, typical_hardware(arch), invariant));
      }
    }
  }
}

TEST(Planner, PadsTheTokensOfAPrefillLittle) {
  for (std::int64_t m = 257; m < 3000; m += 37) {
    const Config config = plan(as_planned(layer(m, 28672, 4096)), kHopper, {});
    EXPECT_LT(round_up<std::int64_t>(m, config.tile.m), 1.2 * static_cast<double>(m)) << m << ": " << describe(config);
  }
}

TEST(Planner, EveryMHasAPlanThatWarmUpKnows) {
  const std::vector<std::int64_t> known = all_planned_m();
  for (std::int64_t m = 1; m < 40000; m += 1 + m / 50) EXPECT_THAT(known, testing::Contains(planned_m(m)));
}

TEST(Planner, PairsTheBlocksThatShareAWeight) {
  const auto grid_for = [](int m, const char* pins) {
    const Problem problem = layer(m, 6144, 4096, Type::bf16);
    return grid_of(plan(problem, kHopper, Constraints(pins)), problem, kHopper);
  };
  for (const char* pins : {"tile=128x96x64,transpose_c=0,split_k=1", "tile=128x128x64,transpose_c=1,split_k=1"}) {
    EXPECT_TRUE(grid_for(256, pins).paired) << pins;
    EXPECT_EQ(grid_for(256, pins).schedule.band, 2) << pins;
    EXPECT_FALSE(grid_for(128, pins).paired) << pins;
  }
  EXPECT_FALSE(grid_for(256, "tile=128x128x64,split_k=2").paired);
}

TEST(Planner, RefusesAWgmmaThatTheFirstRegistersCannotHold) {
  const Constraints pins(
      "tile=256x64x64,transpose_c=1,wave_groups=1,unstable.loop=specialised,unstable.blocks_per_sm=2");
  test::expect_error<BadCall>([&] { plan(layer(256, 4096, 4096, Type::bf16), kHopper, pins); }, "for one wgmma");
}

TEST(Planner, KeepsToASmallerGpusSharedMemory) {
  Hardware small = typical_hardware(Arch::sm80);
  small.shared_bytes_per_block = 48 * 1024;
  for (const Config& config : candidates(layer(512, 4096, 4096), small, {})) {
    EXPECT_LE(shared_plan_of(config).bytes, small.shared_bytes_per_block);
  }
}

TEST(Planner, HasAKernelForEveryKindOfCallOnEveryTarget) {
  for (const auto& kinds : {every_kind_of_layer(), every_kind_of_matmul()}) {
    for (Problem problem : kinds) {
      problem.n = problem.k = 1001;
      for (const Arch arch : kAllArchs) EXPECT_NO_THROW(candidates(problem, typical_hardware(arch), {}));
    }
  }
}

TEST(Planner, TakesTransposingLoadsForEveryAlignedMatmul) {
  for (Problem problem : every_kind_of_matmul()) {
    problem.m = problem.n = problem.k = 1024;
    if (problem.vector_bytes < 16) continue;
    for (const Arch arch : kAllArchs) {
      const Config config = plan(problem, typical_hardware(arch), {});
      EXPECT_TRUE(config.unstable.transposing_loads) << describe(config);
    }
  }
}

TEST(Planner, AnyPinsGiveAPlanOrAReason) {
  const std::vector<std::string> pins{"tile.m=16",
                                      "tile.n=256",
                                      "tile.k=64",
                                      "split_k=3",
                                      "pad_n=0",
                                      "stages=1",
                                      "stages=16",
                                      "async=1",
                                      "vector_bytes=1",
                                      "wave_groups=16",
                                      "persistent=1",
                                      "transpose_c=0",
                                      "sparse=1",
                                      "unstable.loop=warp",
                                      "unstable.loop=specialised",
                                      "unstable.k_groups=3",
                                      "unstable.ping_pong=1",
                                      "unstable.stream_k=1",
                                      "unstable.multicast=4",
                                      "unstable.store_buffers=8",
                                      "unstable.wave_tile=32",
                                      "unstable.buffers=0",
                                      "unstable.may_spill=1"};
  std::mt19937 random(1 + test::test_seed());
  const auto any_of = [&](const auto& list) { return list[random() % std::size(list)]; };
  for (const auto& kinds : {every_kind_of_layer(), every_kind_of_matmul()}) {
    for (int round = 0; round < (test::test_all() ? 100000 : 2000); ++round) {
      Problem problem = any_of(kinds);
      problem.n = problem.k = 1001;
      std::string text = any_of(pins);
      text += "," + any_of(pins);
      try {
        EXPECT_FALSE(find_error(plan(problem, typical_hardware(any_of(kAllArchs)), Constraints(text))).found()) << text;
      } catch (const BadCall& refusal) {
        EXPECT_THAT(refusal.what(), testing::ContainsRegex("fits no kernel.*: [a-z]|twice")) << text;
      }
    }
  }
}

TEST(Planner, SaysWhenNoDesignHasThePinnedLoop) {
  const Problem problem = contiguous_problem(64, plan_weight(Format::fp8, 256, 256, {}), Type::fp8, Type::bf16);
  test::expect_error<BadCall>([&] { plan(problem, kHopper, Constraints("transpose_c=0,unstable.loop=warp")); },
                              "has that unstable.loop");
}

TEST(Planner, AWeightsWorkspaceDoesNotGrowWithoutBound) {
  for (const Arch arch : kAllArchs) {
    const Hardware hardware = typical_hardware(arch);
    const Problem tall = layer(2'000'000, 128, 4096, Type::bf16);
    for (const Config& config : candidates(as_planned(tall), hardware, {})) {
      EXPECT_LE(grid_of(config, tall, hardware).part_bytes, 64 << 20) << to_string(config);
    }
  }
}

TEST(Planner, KeepsToTheThreadsOfOneLaunchOnAmd) {
  const Problem many{.m = 4, .n = 4, .k = 8, .packed = false, .batches = 40'000'000};
  const Hardware hardware = typical_hardware(Arch::gfx942);
  const Config config = plan(many, hardware, {});
  EXPECT_LT(grid_of(config, many, hardware).blocks * threads_of(config).all, std::int64_t{1} << 32);
}

TEST(Planner, AGridCoversTheLargestDimensions) {
  const Problem tall = layer((std::int64_t{1} << 31) - 1, 8, 8);
  const Config config = config_for(tall, kHopper, {});
  EXPECT_GE(grid_of(config, tall, kHopper).tiles * config.tile.m, tall.m);
}

TEST(Config, AnInvalidOneFailsToCompileWithTheReason) {
  Config config;
  config.stages = 77;
  test::expect_error<Error>([&] { find_target("sim:sm90").kernel(gemm_source(config)); }, "InvalidConfig", "77",
                            "it must be from 1 to 16");
}

void expect_clean(const Config& config, std::string_view gpu_arch) {
  SCOPED_TRACE(describe(config));
  const KernelResources used = compile_cuda(gemm_source(config), gpu_arch).resources;
  EXPECT_EQ(used.spill_bytes, 0);
  EXPECT_EQ(used.stack_frame_bytes, 0);
  EXPECT_THAT(used.notes, testing::IsEmpty());
  // Consumers would wait for ever for registers that the block was never given.
  const Threads threads = threads_of(config);
  EXPECT_TRUE(threads.consumer_registers == threads.registers || used.registers == threads.registers);
}

class PtxasTest : public testing::TestWithParam<Arch> {
 protected:
  void SetUp() override {
    if (!has_nvrtc()) GTEST_SKIP() << "there is no NVRTC here";
  }

  static void expect_all_clean(const std::vector<Config>& configs) {
    ASSERT_FALSE(configs.empty());
    in_parallel(configs.size(),
                [&](std::size_t i) { expect_clean(configs[i], GetParam() == Arch::sm90 ? "sm_90a" : "sm_80"); });
  }
};

TEST_P(PtxasTest, UsualLayersNeitherSpillNorSerialise) {
  const std::vector<Config> configs = planned_for(usual_layers(), typical_hardware(GetParam()));
  expect_all_clean(GetParam() == Arch::sm90 ? configs : sample_of(configs));
}

TEST_P(PtxasTest, OtherTypesAndAlignmentsNeitherSpillNorSerialise) {
  expect_all_clean(sample_of(planned_for(other_layers(), typical_hardware(GetParam()))));
}

TEST_P(PtxasTest, OtherFormatsNeitherSpillNorSerialise) {
  expect_all_clean(sample_of(planned_for(layers_of_all_formats(), typical_hardware(GetParam()))));
}

TEST_P(PtxasTest, MatmulNeitherSpillsNorSerialises) {
  expect_all_clean(sample_of(planned_for_matmul(typical_hardware(GetParam()))));
}

TEST(Ptxas, SerialSegmentsNeitherSpillNorSerialise) {
  if (!has_nvrtc()) GTEST_SKIP() << "there is no NVRTC here";
  std::vector<Config> configs = planned_for(layers_of_all_formats(), kHopper, "batch_invariant=1");
  std::erase_if(configs, [](const Config& config) { return !config.unstable.serial_segments; });
  ASSERT_FALSE(configs.empty());
  for (const Config& config : sample_of(configs, 3)) expect_clean(config, "sm_90a");
}

TEST_P(PtxasTest, LastResortsDoNotSpill) {
  expect_all_clean(sample_of(planned_as_last_resort(typical_hardware(GetParam())), 2));
}

INSTANTIATE_TEST_SUITE_P(, PtxasTest, testing::Values(Arch::sm90, Arch::sm80),
                         [](const auto& info) { return traits_of(info.param).name; });

}  // namespace
}  // namespace kachel::detail
