// Seeded draws of shapes, strides and configs. KACHEL_TEST_ALL runs every kernel that the planner knows, and
// KACHEL_TEST_SEED makes other draws.
#include <fmt/format.h>
#include <gtest/gtest.h>

#include <algorithm>

#include "matmul_harness.hpp"
#include "ops/gemm/linear.hpp"
#include "ops/weight/format.hpp"

namespace kachel::detail::test {
namespace {

constexpr int kShards = 8;

class Draw {
 public:
  explicit Draw(int seed) : random_(seed + 10000 * test_seed()) {}

  int below(int limit) { return static_cast<int>(random_() % limit); }

  template <class T>
  T one_of(std::initializer_list<T> choices) {
    return *(choices.begin() + below(static_cast<int>(choices.size())));
  }

  Placement placement() {
    if (below(2) == 0) return {.row_gap = 8 * below(2)};
    return {below(9), below(9), one_of({1, 1, 1, 2}), below(5) == 0, below(5) == 0};
  }

  Case types() {
    Case c{.a = one_of({Type::bf16, Type::fp16})};
    c.format = below(3) != 0 ? Format::int4 : c.a == Type::bf16 ? Format::bf16 : Format::fp16;
    c.c = one_of({c.a, c.a, Type::fp32, Type::bf16});
    c.group_size = one_of({16, 32, 64, 128, 128, 192, -1});
    c.scale = one_of({Type::bf16, c.a, Type::fp32});
    if (below(2) == 0) c.bias = one_of({c.a, Type::fp32});
    return c;
  }

  /// Any weight and activations that go together, with any of the features.
  Case any_layer() {
    Case c{.format = all_formats()[below(static_cast<int>(all_formats().size()))].format};
    const Type codes = format_traits(c.format).codes;
    const Type narrow = codes == Type::int8 ? codes : one_of({Type::fp8, Type::bf8});
    c.a = is_half(codes) ? codes : one_of({Type::bf16, Type::fp16, narrow, narrow});
    c.c = one_of({Type::bf16, Type::fp16, Type::fp32});
    c.sparse = (is_half(codes) || is_fp8(codes)) && below(4) == 0;
    if (!is_half(codes) && !format_traits(c.format).scale) add_groups(c);
    if (c.grouping != Grouping::shuffled) c.x_group_size = one_of({-1, -1, 0, 32, 64, 96, 128, 128, 256});
    c.m = 1 + below(one_of({8, 40, 300}));
    c.gated = below(4) == 0;
    c.swiglu = c.gated && c.c != Type::fp16 && below(2) == 0;  // its products can pass fp16's range
    c.n = c.gated ? 2 * length(150) : length(300);
    c.k = length(700);
    for (int expert = one_of({0, 0, 0, 1, 3}); expert > 0; --expert) c.offsets.push_back(below(c.m + 2));
    std::ranges::sort(c.offsets);
    if (below(2) == 0) c.bias = one_of({Type::bf16, Type::fp16, Type::fp32});
    c.x = placement();
    c.out = placement();
    c.others = placement();
    return c;
  }

  Product any_product() {
    Product p{.m = length(200), .n = length(200), .k = length(500)};
    p.types = all_types()[below(static_cast<int>(all_types().size()))];
    for (Placement* operand : {&p.a, &p.b, &p.c}) {
      *operand = placement();
      operand->column_major = below(2) == 0;
    }
    if (p.types.c == Type::int32) return p;
    p.alpha = one_of({1.0F, 0.5F});
    p.beta = one_of({0.0F, 0.0F, -2.0F});
    p.activation = one_of({Activation::none, Activation::relu});
    if (below(2) == 0) p.bias = Type::fp32;
    return p;
  }

 private:
  /// Often a multiple of what the fast kernels need.
  std::int64_t length(int most) {
    const int unit = one_of({1, 16, 16, 64});
    return std::int64_t{unit} * (1 + below(most / unit));
  }

  void add_groups(Case& c) {
    const int shortest = c.a == Type::int8 ? 32 : 16;
    c.group_size = c.sparse ? one_of({64, 128, 192, -1}) : one_of({shortest, 32, 64, 96, 128, 128, 192, -1});
    c.group_rows = one_of({1, 1, 1, 3, 16, 128, -1});
    c.scale = one_of({Type::bf16, Type::fp16, Type::fp32});
    c.zeros = c.format == Format::int4 && below(2) == 0;
    if (c.sparse || c.group_size == -1 || below(3) != 0) return;
    c.grouping = c.a == Type::int8 ? Grouping::shifted : one_of({Grouping::shifted, Grouping::shuffled});
  }

  std::mt19937 random_;
};

class PropertyTest : public testing::TestWithParam<int> {};

TEST_P(PropertyTest, AnyShapeAndStridesGiveTheRightAnswer) {
  Draw draw(GetParam());
  for (int round = 0; round < (test_all() ? 40 : 3); ++round) {
    Case c = draw.types();
    c.m = 1 + draw.below(draw.one_of({8, 40, 300}));
    c.n = 1 + draw.below(400);
    c.k = draw.one_of({1, 8, 64}) * (1 + draw.below(20));
    // The error bound is for a mean over many elements.
    c.data = c.m * c.n >= 256 && draw.below(2) == 0 ? Data::random : Data::exact;
    c.x = draw.placement();
    c.out = draw.placement();
    c.others = draw.placement();
    c.config = draw.one_of<const char*>({"", "", "async=0", "stages=2", "persistent=1", "vector_bytes=2"});
    // On gfx9, two stages of such short groups can take more registers than there are, which the planner refuses.
    if (c.config == "stages=2" && c.group_size == 16) c.config += ",unstable.may_spill=1";
    check_on_all_targets(c);
  }
}

/// Nearly every draw is a kernel of its own, so the usual run has only one for each target.
template <class Check>
void for_each_draw(int shard, const Check& check_one) {
  const std::vector<Target*> targets = gemm_targets(1);
  for (std::size_t i = 0; i < targets.size(); ++i) {
    for (int round = is_thorough(*targets[i]) ? 4 : std::cmp_equal(i, shard) ? 1 : 0; round > 0; --round)
      check_one(*targets[i]);
  }
}

TEST_P(PropertyTest, AnyCandidateForAnyLayerGivesTheRightAnswer) {
  Draw draw(2000 + GetParam());
  for_each_draw(GetParam(), [&](Target& target) {
    Case c = draw.any_layer();
    c.workspace = true;
    c.candidate = draw.below(1 << 20);
    check(target, c);
  });
}

TEST_P(PropertyTest, AnyCandidateForAnyProductGivesTheRightAnswer) {
  Draw draw(3000 + GetParam());
  for_each_draw(GetParam(), [&](Target& target) {
    Product p = draw.any_product();
    p.workspace = true;
    p.candidate = draw.below(1 << 20);
    check_product(target, p);
  });
}

TEST(LastResort, ServesWhatNoOtherDesignFits) {
  for (Target* target : gemm_targets(3)) {
    if (!is_amd(target->hardware().arch)) continue;  // NVIDIA's registers hold this with two stages
    Case c{.m = 9, .n = 66, .k = 1001, .a = Type::fp8, .group_size = 16, .scale = Type::fp32, .zeros = true};
    check(*target, c);
    c.config = "stages=2";
    expect_error<BadCall>([&] { check(*target, c); }, "fits no kernel");
  }
}

TEST(LastResort, ServesUnalignedProloguesOnNvidia) {
  Problem problem{.m = 33, .n = 65, .k = 101, .packed = false, .vector_bytes = 2, .inputs_fit_tma = false};
  problem.traits = {.a_k_major = false, .b_k_major = false, .a_inputs = 2, .b_inputs = 2};
  for (Target* target : test_targets()) {
    if (is_amd(target->hardware().arch)) continue;
    const auto plan_with = [&](const char* pins) { return plan(problem, target->hardware(), Constraints(pins)); };
    const Config config = plan_with("unstable.loop=warp,split_k=1");
    EXPECT_EQ(config.stages, 1);
    expect_error<BadCall>([&] { plan_with("unstable.loop=warp,stages=2"); }, "fits no kernel");
    check_product(*target, {.m = 33, .n = 65, .k = 101, .a = {.column_major = true}, .config = to_string(config)});
  }
}

/// Each design of the planner's with the given types, with `async` on and off.
std::vector<Config> designs_for(const Case& c, const Hardware& hardware) {
  const Problem problem = contiguous_problem(64, plan_weight(c.format, 4096, 4096, {}), c.a, c.c);
  std::vector<Config> configs;
  for (const char* constraints : {"split_k=1,pad_n=1,pad_k=1,async=1", "split_k=1,pad_n=1,pad_k=1,async=0"}) {
    if (hardware.arch == Arch::gfx1201 && std::string_view(constraints).ends_with("async=1")) continue;
    const auto more = candidates(problem, hardware, Constraints(constraints));
    configs.insert(configs.end(), more.begin(), more.end());
  }
  return configs;
}

TEST_P(PropertyTest, EveryDesignOfThePlannersGivesTheRightAnswer) {
  Draw draw(1000 + GetParam());
  const std::vector<Case> kinds{{},
                                {.a = Type::fp16, .c = Type::fp16},
                                {.format = Format::bf16},
                                {.format = Format::fp16, .a = Type::fp16, .c = Type::fp16}};
  for (Target* target : gemm_targets()) {
    for (Case c : kinds) {
      const std::vector<Config> configs = designs_for(c, target->hardware());
      for (std::size_t i = GetParam(); i < configs.size(); i += kShards) {
        if (!test_all() && draw.below(target->device() == Device::cpu() ? 12 : 6) != 0) continue;
        Config config = configs[i];
        const bool can_split = config.arch == Arch::sm90 && !config.persistent;
        config.split_k = can_split ? 1 + draw.below(3) : 1;
        c.m = 1 + draw.below(2 * config.tile.m);
        c.n = std::int64_t{8} * (1 + draw.below(config.tile.n / 3));
        c.k = std::int64_t{8} * (1 + draw.below(std::min((config.stages + 2) * config.tile.k, 2500) / 8));
        c.bias = c.a;
        c.workspace = true;
        c.config = to_string(config);
        check(*target, c);
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Seed, PropertyTest, testing::Range(0, kShards));

}  // namespace
}  // namespace kachel::detail::test
