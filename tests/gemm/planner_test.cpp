// What the planner chooses, and what ptxas makes of it. Nothing here runs a kernel.
#include <fmt/format.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <map>
#include <numeric>
#include <random>

#include "gemm/grid.hpp"
#include "gemm/linear.hpp"
#include "kachel/gemm/fault.hpp"
#include "matmul_harness.hpp"
#include "runtime/nvrtc.hpp"

namespace kachel::detail {
namespace {

const Hardware kHopper = typical_hardware(Arch::sm90);

Problem layer(std::int64_t m, std::int64_t n, std::int64_t k, Type b = Type::int4, Type a = Type::bf16) {
  const Format format = std::ranges::find(all_formats(), b, &FormatTraits::codes)->format;
  return contiguous_problem(m, plan_weight(format, n, k, {}), a, a);
}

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

TEST(Planner, AboutADozenKernelsServeAWeightAtEveryM) {
  for (const Type b : {Type::int4, Type::bf16}) {
    for (const auto& [n, k] : {std::pair{4096, 4096}, {18944, 3584}, {768, 3072}, {50257, 768}}) {
      EXPECT_LE(kernels_for_every_m(layer(1, n, k, b), kHopper, {}).size(), 16) << n << " x " << k;
    }
  }
}

TEST(Planner, EveryMHasAPlanThatWarmUpKnows) {
  const std::vector<std::int64_t> known = all_planned_m();
  for (std::int64_t m = 1; m < 40000; m += 1 + m / 50) EXPECT_THAT(known, testing::Contains(planned_m(m)));
}

TEST(Planner, KeepsToASmallerGpusSharedMemory) {
  Hardware small = typical_hardware(Arch::sm80);
  small.shared_bytes_per_block = 48 * 1024;
  for (const Config& config : candidates(layer(512, 4096, 4096), small, {})) {
    EXPECT_LE(shared_plan_of(config).bytes, small.shared_bytes_per_block);
  }
}

TEST(Planner, AGridCoversTheLargestDimensions) {
  const Problem tall = layer((std::int64_t{1} << 31) - 1, 8, 8);
  const Config config = config_for(tall, kHopper, {});
  EXPECT_GE(std::int64_t{grid_of(config, tall, kHopper).schedule.jobs_m} * config.tile.m, tall.m);
}

TEST(Config, AnInvalidOneFailsToCompileWithTheReason) {
  Config config;
  config.stages = 77;
  test::expect_error<Error>([&] { find_target("sim:sm90").kernel(gemm_source(config)); }, "InvalidConfig", "77",
                            "it must be from 1 to 16");
}

std::vector<Config> values_of(const std::map<std::string, Config>& distinct) {
  std::vector<Config> configs;
  configs.reserve(distinct.size());
  for (const auto& [text, config] : distinct) configs.push_back(config);
  return configs;
}

std::vector<Config> sample_of(std::vector<Config> configs) {
  std::ranges::shuffle(configs, std::mt19937(1));
  if (!test::test_all()) configs.resize(std::min<std::size_t>(configs.size(), 20));
  return configs;
}

/// The kernels that the planner picks at some M for such layers.
std::vector<Config> planned_for(const std::vector<Problem>& layers, const Hardware& hardware) {
  std::map<std::string, Config> distinct;
  for (Problem problem : layers) {
    for (const std::int64_t m : all_planned_m()) {
      problem.m = m;
      const Config config = plan(problem, hardware, {});
      distinct.emplace(gemm_source(config).text, config);
    }
  }
  return values_of(distinct);
}

std::vector<Problem> usual_layers() {
  std::vector<Problem> layers;
  for (const Type b : {Type::int4, Type::bf16}) {
    for (const auto& [n, k] : {std::pair{4096, 4096}, {28672, 4096}, {4096, 14336}, {10240, 8192}, {6144, 4096}}) {
      layers.push_back(layer(1, n, k, b));
    }
  }
  return layers;
}

std::vector<Problem> other_layers() {
  std::vector<Problem> layers;
  for (const auto& [n, k] : {std::pair{2880, 2880}, {50257, 768}, {4096, 3420}, {1001, 4099}}) {
    for (const Type a : {Type::bf16, Type::fp16}) {
      layers.push_back(layer(1, n, k, a, a));
      Problem problem = layer(1, n, k, Type::int4, a);
      layers.push_back(problem);
      problem.given.scale = Type::fp16;
      problem.given.scale_group = 32;
      problem.needs_late_scale = a == Type::bf16;
      layers.push_back(problem);
    }
  }
  return layers;
}

/// Each format with each type of activations, plain and as gated experts.
std::vector<Problem> layers_of_all_formats() {
  struct Kind {
    Format format;
    Type x;
    PackOptions packing = {};
    std::int64_t x_group_size = -1;
  };
  const PackOptions blocks{.group_size = 128, .group_rows = 128, .scales = ConstMatrix{}};
  const std::vector<Kind> kinds{{Format::fp8, Type::bf16},
                                {Format::int8, Type::fp16},
                                {Format::mxfp4, Type::bf16},
                                {Format::nvfp4, Type::bf16},
                                {Format::int4, Type::bf16, {.zeros = ConstMatrix{}}},
                                {Format::int4, Type::fp8},
                                {Format::fp8, Type::fp8},
                                {Format::fp8, Type::fp8, blocks, 128},
                                {Format::int8, Type::int8},
                                {Format::bf16, Type::bf16, {.sparse = true}},
                                {Format::fp8, Type::fp8, {.sparse = true}}};
  std::vector<Problem> layers;
  for (Kind kind : kinds) {
    LinearOptions options{.x_group_size = kind.x_group_size};
    layers.push_back(
        contiguous_problem(1, plan_weight(kind.format, 6144, 4096, kind.packing), kind.x, Type::bf16, options));
    kind.packing.experts = 16;
    kind.packing.gated = true;
    options.activation = Activation::swiglu;
    layers.push_back(
        contiguous_problem(1, plan_weight(kind.format, 16 * 1536L, 2048, kind.packing), kind.x, Type::bf16, options));
  }
  return layers;
}

/// What matmul takes for each type and pair of input layouts, at a few sizes, and for an unaligned problem.
std::vector<Config> planned_for_matmul(const Hardware& hardware) {
  std::map<std::string, Config> distinct;
  for (const test::Types& types : test::all_types()) {
    for (const Shape size : {Shape{16, 4096, 4096}, {1024, 1024, 1024}, {4096, 4096, 4096}, {333, 555, 777}}) {
      for (const int majors : {0, 1, 2, 3}) {
        const int vector_bytes = std::gcd(size.k * std::min(bits_of(types.a), bits_of(types.b)) / 8, 16);
        const Problem problem{.m = size.m,
                              .n = size.n,
                              .k = size.k,
                              .a = types.a,
                              .b = types.b,
                              .c = types.c,
                              .given = {.a_k_major = majors % 2 == 0,
                                        .b_k_major = majors / 2 == 0,
                                        .c_in_fours = size.n % 4 == 0,
                                        .fast_math = types.fast_math,
                                        .grouped = majors == 2 && size.m == 1024},
                              .packed = false,
                              .vector_bytes = vector_bytes,
                              .inputs_fit_tma = vector_bytes == 16,
                              .c_fits_tma = is_half(types.c) && size.n % 8 == 0};
        const Config config = plan(problem, hardware, {});
        distinct.emplace(gemm_source(config).text, config);
      }
    }
  }
  return values_of(distinct);
}

void expect_clean(const Config& config, std::string_view gpu_arch) {
  SCOPED_TRACE(fmt::format("{} x {} in groups of {}, K-major {:d}{:d}, fast_math {:d}: {}", name_of(config.a),
                           name_of(config.b), config.unstable.given.scale_group, config.unstable.given.a_k_major,
                           config.unstable.given.b_k_major, config.unstable.given.fast_math, to_string(config)));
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
  expect_all_clean(planned_for(usual_layers(), typical_hardware(GetParam())));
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

INSTANTIATE_TEST_SUITE_P(, PtxasTest, testing::Values(Arch::sm90, Arch::sm80),
                         [](const auto& info) { return traits_of(info.param).name; });

}  // namespace
}  // namespace kachel::detail
