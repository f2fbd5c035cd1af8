// What is AMD's own in the GEMM, on its simulators. The other suites run a share of their cases there too.
#include <fmt/format.h>
#include <gtest/gtest.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstring>

#include "harness.hpp"
#include "matmul_harness.hpp"
#include "ops/gemm/config_text.hpp"
#include "ops/gemm/linear.hpp"
#include "ops/gemm/matmul.hpp"
#include "sim/check/tally.hpp"
#include "sim/simulator.hpp"

namespace kachel::detail::test {
namespace {

std::vector<Target*> targets_of(const std::vector<Arch>& archs) {
  std::vector<Target*> targets = amd_targets();
  std::erase_if(targets, [&](auto* target) { return std::ranges::count(archs, target->hardware().arch) == 0; });
  return targets;
}

std::vector<Target*> gfx9_targets() { return targets_of({Arch::gfx942, Arch::gfx950}); }

struct Pipeline {
  std::string name;
  Arch arch;
  Format format;
  std::string config;
};

class AmdPipelineTest : public testing::TestWithParam<Pipeline> {};

TEST_P(AmdPipelineTest, RunsAnyNumberOfStepsAndGuardsEachEdge) {
  const Pipeline& pipeline = GetParam();
  Config pinned;
  Constraints(pipeline.config).apply_to(pinned);
  const Shape tile = pinned.tile;
  for (Target* target : targets_of({pipeline.arch})) {
    const auto run = [&](std::int64_t m, std::int64_t n, std::int64_t k) {
      check(*target, {.m = m,
                      .n = n,
                      .k = k,
                      .format = pipeline.format,
                      .bias = Type::bf16,
                      .config = pipeline.config + ",pad_n=1,pad_k=1,split_k=1"});
    };
    for (int steps = 0; steps <= 2 * pinned.stages + 1; ++steps) run(3, 20, std::int64_t{steps} * tile.k);
    for (const int off : {-1, 0, 1}) run(tile.m + off, tile.n + 4 * off, tile.k + 8 * off);
  }
}

INSTANTIATE_TEST_SUITE_P(
    , AmdPipelineTest,
    testing::ValuesIn(std::vector<Pipeline>{
        {"Gfx942Async", Arch::gfx942, Format::int4, "tile=16x64x128,async=1,stages=3,unstable.wave_tile=16"},
        {"Gfx942OneStage", Arch::gfx942, Format::bf16, "tile=32x128x64,async=1,stages=1,unstable.wave_tile=32"},
        {"Gfx942ThroughRegisters", Arch::gfx942, Format::bf16, "tile=48x48x64,async=0,stages=2,wave_groups=3"},
        {"Gfx950Async", Arch::gfx950, Format::bf16, "tile=64x128x64,async=1,stages=4"},
        {"Gfx950KGroups", Arch::gfx950, Format::int4, "tile=32x64x256,async=1,stages=2,unstable.k_groups=2"},
        {"Gfx950ThroughRegisters8Bit", Arch::gfx950, Format::fp8, "tile=16x64x128,async=0,stages=3"},
        {"Gfx1201", Arch::gfx1201, Format::int4, "tile=32x64x64,stages=3"},
        {"Gfx1201WithoutBuffers", Arch::gfx1201, Format::bf16, "tile=16x32x128,stages=2,unstable.buffers=0"}}),
    [](const auto& info) { return info.param.name; });

class OneMoreLoadInFlight {
 public:
  OneMoreLoadInFlight() { sim::leave_more_loads_in_flight(1); }
  OneMoreLoadInFlight(const OneMoreLoadInFlight&) = delete;
  OneMoreLoadInFlight& operator=(const OneMoreLoadInFlight&) = delete;
  ~OneMoreLoadInFlight() { sim::leave_more_loads_in_flight(0); }
};

// K is whole rounds of the unrolled loop, and the finding must be of a read there: the last wait is too weak as well.
TEST(AmdWait, TheDerivedCountIsRightAndOneMoreIsARace) {
  const auto race_in_the_loop = throws_with<Error>("reads byte", "a load_to_shared may still be writing");
  for (Target* target : gfx9_targets()) {
    for (const int stages : test_all() ? std::vector{2, 3, 4} : std::vector{3}) {
      const std::string config = fmt::format("tile=32x64x64,async=1,stages={},split_k=1,transpose_c=1", stages);
      const Case packed{.m = 32, .n = 64, .k = 6 * 64L, .format = Format::bf16, .config = config};
      const Product unpacked = Product{.m = 32, .n = 64, .k = 6 * 64L, .config = config}.in_layout("rcr");
      check(*target, packed);
      check_product(*target, unpacked);
      const OneMoreLoadInFlight planted;
      EXPECT_THAT([&] { check(*target, packed); }, race_in_the_loop);
      EXPECT_THAT([&] { check_product(*target, unpacked); }, race_in_the_loop);
    }
  }
}

TEST(AmdMatmul, OperandsAcrossKWithAndWithoutTransposingLoads) {
  for (Target* target : targets_of({Arch::gfx950, Arch::gfx1201})) {
    for (const Types& types : {Types{Type::fp16}, Types{Type::int8, Type::int8, Type::int32}}) {
      for (const char* config : {"unstable.transposing_loads=1", "unstable.transposing_loads=0"}) {
        check_product(*target, Product{.m = 144, .n = 80, .k = 403, .types = types, .config = config}.in_layout("crr"));
      }
    }
  }
}

TEST(AmdMatmul, ReadsAndWritesItsStagesWithoutBankConflicts) {
  for (Target* target : gfx9_targets()) {
    for (const int side : {16, 32}) {
      for (const Types& types : {Types{Type::fp16}, Types{Type::fp8, Type::fp8, Type::fp16}}) {
        const sim::Tally tally;
        const std::string config = fmt::format("unstable.wave_tile={}", side);
        check_product(*target,
                      Product{.m = 128, .n = 128, .k = 256, .types = types, .config = config}.in_layout("rrr"));
        sim::Counts in_feeds;
        for (const auto& [line, counts] : tally.lines()) {
          if (line.text().find("feed.hpp") != std::string::npos) in_feeds += counts;
        }
        EXPECT_GT(in_feeds.shared_requests, 0);
        EXPECT_EQ(in_feeds.bank_conflicts, 0) << target->name() << ", " << name_of(types.a) << ", " << config;
      }
    }
  }
}

TEST(AmdMatmul, TakesFnuzOnGfx942Alone) {
  for (Target* target : amd_targets()) {
    for (const Type b : {Type::fp8_fnuz, Type::bf8_fnuz}) {
      const Product product{.types = {Type::fp8_fnuz, b, Type::fp16}, .data = Data::random};
      if (target->hardware().arch == Arch::gfx942) {
        check_product(*target, product.in_layout("rcr"));
      } else {
        expect_error<BadCall>([&] { check_product(*target, product); }, "only gfx942");
      }
    }
  }
}

TEST(AmdMatmul, RefusesWhatTheTargetLacks) {
  const auto refuses = [](Arch arch, const char* config, const char* reason) {
    for (Target* target : targets_of({arch})) {
      expect_error<BadCall>([&] { check(*target, {.config = config}); }, reason);
    }
  };
  refuses(Arch::gfx1201, "async=1", "cannot load straight to shared memory");
  refuses(Arch::gfx1201, "unstable.wave_tile=32", "on gfx942 and gfx950");
  refuses(Arch::gfx950, "unstable.loop=specialised", "loop is specialised, but the specialised loop needs sm90");
  refuses(Arch::gfx950, "async=1,unstable.buffers=0", "needs buffer loads");
  refuses(Arch::gfx942, "async=1,wave_groups=1,unstable.k_groups=1", "cover its swizzle");
  refuses(Arch::gfx942, "tile.m=8", "multiple of the wave tile");
}

/// Zeros that take memory only where they are written.
class SparseMemory {
 public:
  explicit SparseMemory(std::size_t bytes)
      : bytes_(bytes),
        data_(mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)) {}
  SparseMemory(const SparseMemory&) = delete;
  SparseMemory& operator=(const SparseMemory&) = delete;
  ~SparseMemory() { munmap(data_, bytes_); }

  float* floats() const { return data_ == MAP_FAILED ? nullptr : static_cast<float*>(data_); }

 private:
  std::size_t bytes_;
  void* data_;
};

// The first stride is the longest for buffers, whose start then has to move with the tile. The second is beyond them.
TEST(AmdMatmul, ReachesPast4GiB) {
  for (const auto& [rows, stride] : {std::pair<std::int64_t, std::int64_t>{4200, 1 << 18}, {40, 1 << 25}}) {
    const SparseMemory memory(rows * stride * sizeof(float));
    if (memory.floats() == nullptr) GTEST_SKIP() << "this machine does not lend so much address space";
    const std::vector<float> twos(4, 2);
    const ConstMatrix a{memory.floats(), Type::fp32, Device::cpu(), rows, 4, stride, 1};
    const ConstMatrix b{twos.data(), Type::fp32, Device::cpu(), 4, 1, 1, 4};
    const Matrix out{memory.floats() + (rows - 1) * stride + 8, Type::fp32, Device::cpu(), rows, 1, 1, rows};
    for (std::int64_t row = 0; row < rows; ++row) memory.floats()[row * stride + row % 4] = static_cast<float>(row);
    for (Target* target : targets_of({Arch::gfx950})) {
      const MatmulOptions options{.target = target->name()};
      EXPECT_EQ(plan_matmul(a, b, out, options, target->hardware()).config.unstable.buffers, rows > 40);
      matmul(a, b, out, options);
      for (std::int64_t row = 0; row < rows; ++row) ASSERT_EQ(static_cast<float*>(out.data)[row], 2 * row);
    }
  }
}

TEST(AmdWeight, MovesBetweenTheVendorsOrders) {
  std::vector<Case> kinds{{.zeros = true}, {.format = Format::fp8, .group_size = -1, .sparse = true}};
  for (const FormatTraits& format : all_formats()) {
    kinds.push_back({.format = format.format, .group_size = format.group_size});
  }
  const auto moved_to = [](const PackedWeight& weight, const std::string& name) {
    const ScopedVariable simulated("KACHEL_TARGET", name);
    return weight.to(Device::cpu());
  };
  Target& hopper = find_target("sim:sm90");
  for (const Case& c : kinds) {
    std::mt19937 random(1);
    const TestWeight original = make_weight(hopper, c, random);
    PackedWeight weight = original.packed;
    for (Target* target : amd_targets()) {
      weight = moved_to(weight, target->name());
      EXPECT_EQ(weight.target(), target->name());
      const PoisonedMatrix values(*target, Type::fp32, c.n, c.k);
      weight.unpack(values.view());
      EXPECT_EQ(values.values(), original.values) << target->name();
    }
  }
}

TEST(CkShuffle, PutsEachElementWhereCkDoesAndBack) {
  constexpr std::int64_t kN = 48;
  constexpr std::int64_t kK = 80;
  for (Target* target : main_targets(3)) {
    for (const Type type : {Type::bf16, Type::fp8}) {
      std::mt19937 random(1);
      const std::vector<float> values = make_values(kN * kK, type, Data::random, random);
      const PoisonedMatrix plain(*target, type, kN, kK, values, {.column_major = true});
      const PoisonedMatrix shuffled(*target, type, kN, kK, Placement{.row_gap = 3});
      const PoisonedMatrix again(*target, type, kN, kK);
      ck_shuffle(plain.view(), shuffled.view(), {.target = target->name()});
      ck_unshuffle(shuffled.view(), again.view(), {.target = target->name()});
      const std::vector<float> result = shuffled.values();
      const std::int64_t v = 128 / bits_of(type);
      for (std::int64_t i = 0; i < kN * kK; ++i) {
        const std::int64_t n = i / kK;
        const std::int64_t k = i % kK;
        ASSERT_EQ(result[((n / 16 * kK / v + k / v) * 16 + n % 16) * v + k % v], values[i]);
      }
      EXPECT_EQ(again.values(), values);
      EXPECT_TRUE(shuffled.surroundings_intact() && again.surroundings_intact());
    }
  }
}

TEST(CkShuffle, RefusesPartsOfBlocksAndItsOwnInput) {
  std::vector<float> memory(256, 7);
  const auto at = [&](int first, int rows, int cols) {
    return Matrix{&memory[first], Type::fp32, Device::cpu(), rows, cols};
  };
  expect_error<BadCall>([&] { ck_shuffle(at(0, 8, 4), at(128, 8, 4)); }, "blocks of 16 by 4");
  expect_error<BadCall>([&] { ck_unshuffle(at(0, 16, 6), at(128, 16, 6)); }, "blocks of 16 by 4");
  expect_error<BadCall>([&] { ck_shuffle(at(0, 16, 4), at(0, 16, 4)); }, "overlaps x");
  EXPECT_EQ(std::ranges::count(memory, 7), 256);
}

}  // namespace
}  // namespace kachel::detail::test
