// Experts and gates: offsets of every kind, persistent blocks, and swiglu.
#include <gtest/gtest.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <limits>

#include "harness.hpp"
#include "kachel/gemm/arguments.hpp"

namespace kachel::detail::test {
namespace {

TEST(Experts, MayBeEmptyAndOffsetsMayBeWild) {
  constexpr std::int32_t kMost = std::numeric_limits<std::int32_t>::max();
  std::vector<std::int32_t> many(77);
  for (int i = 0; i < 77; ++i) many[i] = i * i / 120;
  const std::vector<std::vector<std::int32_t>> all{
      {50}, {0, 0, 50}, {50, 50, 50}, {0, 0, 0}, {1, 2, 3}, {30, 10, 45}, {-5, 20, 9000}, {-kMost - 1, kMost, 0}, many};
  for (Target* target : gemm_targets()) {
    for (const auto& offsets : all) {
      for (const char* config : {is_amd(target->hardware().arch) ? "tile.m=16" : "tile.m=8", "tile.m=32"})
        check(*target, {.m = 50, .offsets = offsets, .bias = Type::fp32, .config = config});
    }
  }
}

/// The scheduler alone, which writes its work into C. Being `grouped` lets one block stand for any of a launch.
constexpr const char* kFindWork = R"(
#include "kachel/gemm/scheduler.hpp"
using namespace kachel;
constexpr detail::ProblemTraits kTraits{.experts = true, .grouped = true};
constexpr Config kConfig{.arch = kArch, .traits = kTraits, .tile = {128, 64, 64}};
struct FindWork {
  using Arguments = detail::GemmArguments;
  static constexpr int kThreads = kLanes;
  static constexpr int kBlocksPerSm = 1;
  static KACHEL_DEVICE void run(const Arguments& arguments) {
    const detail::Work work = detail::Scheduler<kConfig>(arguments).first_work();
    const int found[] = {work.batch, work.m, work.first_row, work.rows};
    for (int i = 0; i < 4 && thread_index() == 0; ++i) static_cast<int*>(arguments.c.array.data)[i] = found[i];
  }
};
KACHEL_EXPORT_KERNEL(find_work, FindWork)
)";

// Three experts of one row have a tile each, so the tiles hold more than 2^31 rows.
TEST(Experts, FindTheirLastTileNearTheLargestM) {
  constexpr int kRows = std::numeric_limits<int>::max();
  constexpr int kTiles = 3 + (1 << 24);
  for (Target* target : test_targets()) {
    const DeviceArray<int> offsets(*target, {1, 2, 3, kRows});
    const DeviceArray<int> found(*target, 4);
    GemmArguments arguments{.offsets = {offsets.data(), 1, 4},
                            .schedule = {.jobs_along = kTiles, .jobs_across = 1, .first_block = 1 - kTiles}};
    arguments.c.array = {found.data(), 64, kRows};
    const std::array regions{offsets.input(), found.output()};
    target->kernel({"find_work", kFindWork}).launch({.threads = 32, .arguments = &arguments, .regions = regions});
    EXPECT_EQ(found.download(), (std::vector{3, kRows - 128, kRows - 124, 124})) << target->name();
  }
}

TEST(Experts, ReadNoScalePastTheLastOnes) {
  for (Target* target : main_targets()) {
    check(*target, {.m = 8,
                    .n = 16,
                    .k = 64,
                    .format = Format::int8,
                    .group_size = -1,
                    .offsets = {1, 2, 3, 8},
                    .config = "tile.n=128"});
  }
}

// The rows that no expert has lie on pages that end the process when touched.
TEST(Experts, ReadNoRowPastTheLastOffset) {
  const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  const std::size_t half = std::max<std::size_t>(page, 1 << 16);
  const auto unmap = [&](void* start) { munmap(start, 2 * half); };
  const std::unique_ptr<void, decltype(unmap)> memory(
      mmap(nullptr, 2 * half, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), unmap);
  char* const fence = static_cast<char*>(memory.get()) + half;
  ASSERT_EQ(mprotect(fence, half, PROT_NONE), 0);

  for (Target* target : gemm_targets()) {
    if (target->device() != Device::cpu()) continue;
    for (const Grouping grouping : {Grouping::plain, Grouping::shuffled}) {
      const Case c{.m = 50, .k = 256, .grouping = grouping, .offsets = {2, 5, 3}};
      std::mt19937 random(1);
      const PackedWeight weight = make_weight(*target, c, random).packed;
      const ConstMatrix x{fence - 5 * c.k * sizeof(u16), c.a, Device::cpu(), c.m, c.k};
      const PoisonedMatrix out(*target, c.c, c.m, c.n);
      const DeviceArray<char> scratch(*target, linear_workspace_bytes(x, weight, out.view()));
      grouped_linear(x, weight, {c.offsets.data(), Type::int32, Device::cpu(), 3}, out.view(),
                     {.workspace = scratch.data(), .workspace_bytes = scratch.bytes()});
      EXPECT_EQ(std::ranges::count(out.values(), 0.0F), 5 * c.n) << target->name();
    }
  }
}

TEST(Experts, SplitKAndShareActivations) {
  for (Target* target : hopper_targets()) {
    check(*target, {.m = 90,
                    .n = 136,
                    .k = 1024,
                    .offsets = {33, 34, 81},
                    .config = "tile=32x64x128,split_k=2,unstable.multicast=2"});
  }
}

TEST(Experts, HaveTheirTilesWalkedByPersistentBlocks) {
  std::vector<std::int32_t> offsets(150);
  for (int i = 0; i < 150; ++i) offsets[i] = i * i / 40;
  for (Target* target : gemm_targets()) {
    check(*target, {.m = 560, .n = 136, .k = 64, .offsets = offsets, .config = "persistent=1,unstable.loop=warp"});
  }
  for (Target* target : hopper_targets()) {
    for (const std::string config :
         {"tile=8x64x128,unstable.store_buffers=1", "tile=48x128x64,unstable.store_buffers=2",
          "tile=32x64x128,unstable.store_buffers=2,unstable.multicast=2",
          "tile=16x64x128,unstable.store_buffers=0,async=0"}) {
      for (const auto& ends : {offsets, {0, 0}, {300, -5, 9000}}) {
        check(*target, {.m = 560,
                        .n = 136,
                        .k = 200,
                        .offsets = ends,
                        .bias = Type::fp32,
                        .config = "persistent=1,unstable.loop=specialised," + config});
      }
    }
  }
}

TEST(Experts, HaveMoreTilesThanOneWaveOfBlocksCanLookUp) {
  for (Target* target : hopper_targets()) {
    const int rows = 8 * 34 * target->hardware().sm_count / 4;
    check(*target, {.m = rows,
                    .n = 200,
                    .k = 16,
                    .offsets = {5, rows / 3, rows - 9},
                    .config = "tile=8x64x128,persistent=1,unstable.store_buffers=1,unstable.blocks_per_sm=1"});
  }
}

TEST(Swiglu, WritesHalfAsManyColumns) {
  for (Target* target : gemm_targets()) {
    for (const Shape size : {Shape{5, 42, 136}, {70, 400, 264}}) {
      check(*target, {.m = size.m, .n = size.n, .k = size.k, .swiglu = true, .bias = Type::bf16, .data = Data::random});
    }
    check(*target, {.m = 40,
                    .n = 64,
                    .k = 256,
                    .format = Format::fp8,
                    .a = Type::fp8,
                    .group_size = -1,
                    .swiglu = true,
                    .offsets = {9, 40},
                    .bias = Type::fp32,
                    .data = Data::random});
  }
}

TEST(Swiglu, GoesThroughStoreBuffers) {
  for (Target* target : hopper_targets()) {
    Case c{.m = 70, .n = 400, .k = 264, .swiglu = true, .bias = Type::bf16, .data = Data::random};
    for (const char* config :
         {"tile=16x64x128,unstable.store_buffers=1", "tile=64x256x128,wave_groups=2,unstable.store_buffers=2"}) {
      c.config = config;
      check(*target, c);
    }
    check(*target, {.m = 300,
                    .n = 144,
                    .k = 256,
                    .format = Format::fp8,
                    .a = Type::fp8,
                    .group_size = -1,
                    .swiglu = true,
                    .offsets = {9, 290},
                    .bias = Type::fp32,
                    .data = Data::random,
                    .config = "tile=224x128x128,persistent=1,unstable.store_buffers=2"});
  }
}

TEST(Swiglu, LeavesAGatedWeightPlainWithoutIt) {
  for (Target* target : main_targets()) {
    for (const std::int64_t n : {2, 42, 272}) check(*target, {.n = n, .gated = true, .bias = Type::bf16});
  }
}

}  // namespace
}  // namespace kachel::detail::test
