// Seeded draws of shapes, strides and configs. KACHEL_TEST_ALL runs every kernel that the planner knows.
#include <fmt/format.h>
#include <gtest/gtest.h>

#include <algorithm>

#include "gemm/linear.hpp"
#include "harness.hpp"

namespace kachel::test {
namespace {

constexpr int kShards = 8;

class Draw {
 public:
  explicit Draw(int seed) : random_(seed) {}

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

 private:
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
    check_on_all_targets(c);
  }
}

/// Each design of the planner's with the given types, with `async` on and off.
std::vector<Config> designs_for(const Case& c, const detail::Hardware& hardware) {
  const detail::Problem problem =
      detail::contiguous_problem(64, detail::plan_weight(c.format, 4096, 4096, {}), c.a, c.c);
  std::vector<Config> configs;
  for (const char* constraints : {"split_k=1,pad_n=1,pad_k=1,async=1", "split_k=1,pad_n=1,pad_k=1,async=0"}) {
    if (hardware.arch == Arch::gfx1201 && std::string_view(constraints).ends_with("async=1")) continue;
    const auto more = detail::candidates(problem, hardware, detail::Constraints(constraints));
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
  for (detail::Target* target : gemm_targets()) {
    for (Case c : kinds) {
      const std::vector<Config> configs = designs_for(c, target->hardware());
      for (std::size_t i = GetParam(); i < configs.size(); i += kShards) {
        if (!test_all() && draw.below(6) != 0) continue;
        Config config = configs[i];
        const bool can_split = config.arch == Arch::sm90 && !config.persistent;
        config.split_k = can_split ? 1 + draw.below(3) : 1;
        c.m = 1 + draw.below(2 * config.tile.m);
        c.n = std::int64_t{8} * (1 + draw.below(config.tile.n / 3));
        c.k = std::int64_t{8} * (1 + draw.below(std::min((config.stages + 2) * config.tile.k, 2500) / 8));
        c.bias = c.a;
        c.workspace = true;
        c.config = detail::to_string(config);
        check(*target, c);
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Seed, PropertyTest, testing::Range(0, kShards));

}  // namespace
}  // namespace kachel::test
