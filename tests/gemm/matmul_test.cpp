// matmul: layouts, types, traits, epilogues, batches and unaligned operands.
#include <fmt/format.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "matmul_harness.hpp"
#include "ops/gemm/matmul.hpp"
#include "ops/gemm/reference.hpp"

namespace kachel::detail::test {
namespace {

const std::vector<std::string> kLayouts{"rrr", "rrc", "rcr", "rcc", "crr", "crc", "ccr", "ccc"};

void on_main_targets(const Product& product) {
  for (Target* target : main_targets()) check_product(*target, product);
}

class LayoutTest : public testing::TestWithParam<std::string> {};

TEST_P(LayoutTest, EveryTypeInBothLoops) {
  std::seed_seq seed(GetParam().begin(), GetParam().end());
  std::mt19937 random(seed);
  for (Target* target : gemm_targets(3)) {
    for (const Types& types : all_types()) {
      for (const std::string loop : {"warp", "specialised"}) {
        const bool has_wgmma = target->hardware().arch == Arch::sm90 && (types.a != Type::fp32 || types.fast_math);
        if ((loop == "specialised" && !has_wgmma) || !is_sampled(*target, random(), 10)) continue;
        for (const Data data : {Data::exact, Data::random}) {
          const Product product{
              .m = 144, .n = 208, .k = 400, .types = types, .data = data, .config = "unstable.loop=" + loop};
          check_product(*target, product.in_layout(GetParam()));
        }
      }
    }
  }
}

TEST_P(LayoutTest, TheLargestTileWithAndWithoutTransposeC) {
  const char* large = "persistent=1,unstable.multicast=2,unstable.store_buffers=2,unstable.loop=specialised";
  for (Target* target : hopper_targets()) {
    for (const char* tile : {"tile=256x128x64,transpose_c=1", "tile=128x256x64,transpose_c=0"}) {
      const Product product{
          .m = 296, .n = 312, .k = 328, .bias = Type::bf16, .config = fmt::format("{},{}", large, tile)};
      check_product(*target, product.in_layout(GetParam()));
    }
  }
}

TEST_P(LayoutTest, AwkwardSizesAndStrides) {
  std::mt19937 random(number_of_this_test());
  const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
  const auto placement = [&] { return Placement{below(3), below(5), 1 + below(5) / 4, false, below(6) == 0}; };
  for (int round = 0; round < (test_all() ? 20 : 2); ++round) {
    const Product product{.m = 1 + below(150),
                          .n = 1 + below(150),
                          .k = 1 + below(300),
                          .types = all_types().at(below(static_cast<int>(all_types().size()))),
                          .a = placement(),
                          .b = placement(),
                          .c = placement()};
    on_main_targets(product.in_layout(GetParam()));
  }
}

INSTANTIATE_TEST_SUITE_P(, LayoutTest, testing::ValuesIn(kLayouts), [](const auto& info) { return info.param; });

TEST(Matmul, ShapesThatOtherLibrariesGotWrong) {
  for (Target* target : main_targets()) {
    const int side = is_thorough(*target) ? 256 : 64;
    check_product(*target, Product{.m = side, .n = side, .k = 4097, .types = {Type::fp16}}.in_layout("rcr"));
  }
  on_main_targets(Product{.m = 128, .n = 1024, .k = 3}.in_layout("rrr"));
  on_main_targets(Product{.m = 256, .n = 256, .k = 32, .types = {Type::fp8, Type::fp8, Type::fp16}}.in_layout("crr"));
  for (Target* target : hopper_targets()) {
    const int n = is_thorough(*target) ? 5120 : 256;
    check_product(*target, Product{.m = 1, .n = n, .k = 10001, .config = "split_k=4"}.in_layout("rcr"));
  }
}

TEST(Matmul, EmptyAndSingleDimensions) {
  for (const int size : {0, 1}) {
    for (const char* layout : {"rrr", "ccc"}) {
      on_main_targets(Product{.m = size}.in_layout(layout));
      on_main_targets(Product{.n = size}.in_layout(layout));
      on_main_targets(Product{.k = size, .bias = Type::fp32}.in_layout(layout));
    }
  }
}

class TraitTest : public testing::TestWithParam<std::string> {};

TEST_P(TraitTest, GivesTheRightAnswerInBothLoops) {
  for (Target* target : hopper_targets()) {
    for (const std::string loop : {"warp", "specialised"}) {
      const std::string config = fmt::format("{},unstable.loop={}", GetParam(), loop);
      check_product(*target,
                    Product{.m = 256, .n = 256, .k = 512, .bias = Type::fp16, .config = config}.in_layout("rrr"));
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, TraitTest,
                         testing::Values("pad_m=0,pad_n=0,pad_k=0,transpose_c=1",
                                         "pad_m=1,pad_n=1,pad_k=1,transpose_c=0", "stages=1,async=1,persistent=0",
                                         "stages=1,async=0,persistent=1", "stages=2,wave_groups=1,vector_bytes=4",
                                         "stages=4,wave_groups=2,split_k=3", "transpose_c=0,split_k=2,async=0"));

TEST(Matmul, AlphaBetaAndBias) {
  for (const char* layout : {"rcr", "rcc"}) {
    for (const char* config : {"transpose_c=1", "transpose_c=0"}) {
      on_main_targets(Product{.bias = Type::fp16, .alpha = 0.5F, .beta = -2, .config = config}.in_layout(layout));
    }
  }
  on_main_targets(
      {.n = 75, .types = {Type::int8, Type::int8, Type::fp32}, .bias = Type::fp32, .alpha = 0.25F, .beta = 1});
}

TEST(Matmul, Activations) {
  for (const Activation activation : {Activation::relu, Activation::gelu, Activation::gelu_tanh, Activation::silu}) {
    on_main_targets({.types = {Type::fp16}, .bias = Type::fp16, .activation = activation, .alpha = 0.0625F});
  }
}

TEST(Matmul, ActivationsKeepTheirDigitsFarFromZero) {
  std::vector<float> points;
  for (int i = -256; i < 256; ++i) points.push_back(static_cast<float>(i) / 32);
  for (Target* target : main_targets()) {
    const PackedWeight weight = pack(PoisonedMatrix(*target, Type::bf16, 512, 1, points).view(), Format::int4,
                                     {.group_size = -1, .target = target->name()});
    const PoisonedMatrix values(*target, Type::fp32, 512, 1);
    weight.unpack(values.view());
    const std::vector<float> arguments = values.values();
    const PoisonedMatrix one(*target, Type::bf16, 1, 1, std::vector<float>{1});
    for (const Activation activation : {Activation::gelu, Activation::gelu_tanh, Activation::silu}) {
      const PoisonedMatrix out(*target, Type::fp32, 1, 512);
      linear(one.view(), weight, out.view(), {.activation = activation, .config = "unstable.scaling=late"});
      const std::vector<float> result = out.values();
      for (std::size_t i = 0; i < result.size(); ++i) {
        const double expected = activated(activation, arguments[i]);
        ASSERT_NEAR(result[i], expected, 2e-5 * std::abs(expected)) << name_of(activation) << " of " << arguments[i];
      }
    }
  }
}

TEST(Matmul, Fp8SumsArePromotedOverALongK) {
  for (Target* target : hopper_targets()) {
    const Product product{.m = 16,
                          .n = 64,
                          .k = 29568,
                          .types = {Type::fp8, Type::fp8, Type::fp32},
                          .data = Data::random,
                          .config = "split_k=1,unstable.k_groups=1,unstable.loop=specialised"};
    check_product(*target, product.in_layout("rcr"));
  }
}

TEST(Matmul, EveryFp8CodeKeepsItsValue) {
  for (const Type type : {Type::fp8, Type::bf8}) {
    for (Target* target : gemm_targets()) {
      std::vector<std::uint8_t> codes(std::size_t{256} * 16);
      for (std::size_t code = 0; code < 256; ++code) codes[16 * code + code % 16] = static_cast<std::uint8_t>(code);
      const DeviceArray<std::uint8_t> a(*target, codes);
      const PoisonedMatrix ones(*target, type, 16, 1, std::vector<float>(16, 1));
      const PoisonedMatrix out(*target, Type::fp32, 256, 1);
      matmul({a.data(), type, target->device(), 256, 16}, ones.view(), out.view(),
             {.config = "unstable.loop=warp", .target = target->name()});
      const std::vector<float> result = out.values();
      for (u32 code = 0; code < 256; ++code)
        EXPECT_THAT(result[code], testing::NanSensitiveFloatEq(decode(type, code)));
    }
  }
}

TEST(Matmul, LargeUnalignedInputsAreCopiedIfThereIsRoom) {
  for (const char* layout : {"rcr", "crr"}) {
    const Product product{.m = 255, .n = 257, .k = 259, .a = {.offset = 1}, .workspace = true};
    on_main_targets(product.in_layout(layout));
  }
  on_main_targets({.m = 256, .n = 259, .k = 517, .types = {Type::int8, Type::int8, Type::int32}, .workspace = true});
}

TEST(Matmul, LargeInputsThatNoLoadTransposesAreCopied) {
  const Product tf32{
      .m = 260, .n = 256, .k = 256, .types = {Type::fp32, Type::fp32, Type::fp32, true}, .workspace = true};
  const Product int8{.m = 256, .n = 261, .k = 272, .types = {Type::int8, Type::int8, Type::int32}, .workspace = true};
  for (Target* target : hopper_targets()) {
    check_product(*target, tf32.in_layout("crr"));
    check_product(*target, int8.in_layout("rrr"));
  }
}

TEST(Matmul, ASmallInputWhoseLinesStraddleThoseOfTheL2IsCopied) {
  for (Target* target : hopper_targets()) check_product(*target, {.m = 3080, .n = 104, .k = 896, .workspace = true});
}

/// Three products whose matrices are stacked. `shared` names the input that they all use.
void check_batch(Target& target, char shared, std::int64_t m, std::int64_t k, const std::string& config) {
  constexpr std::int64_t kCount = 3;
  constexpr std::int64_t kN = 136;
  SCOPED_TRACE(fmt::format("{} sharing {}, M={}, '{}'", target.name(), shared, m, config));
  std::mt19937 random(1);
  const std::vector<float> a_values = make_values(kCount * m * k, Type::fp16, Data::exact, random);
  const std::vector<float> b_values = make_values(kCount * kN * k, Type::fp16, Data::exact, random);
  const PoisonedMatrix a(target, Type::fp16, kCount * m, k, a_values);
  const PoisonedMatrix b(target, Type::fp16, kCount * kN, k, b_values);
  const PoisonedMatrix out(target, Type::fp16, kCount * m, kN);
  const ConstMatrix first_a{a.view().data, Type::fp16, target.device(), m, k};
  const ConstMatrix first_b{b.view().data, Type::fp16, target.device(), k, kN, 1, k};
  const Matrix first_out{out.view().data, Type::fp16, target.device(), m, kN};
  MatmulOptions options{.batch = {kCount, shared == 'a' ? 0 : m * k, shared == 'b' ? 0 : kN * k, m * kN},
                        .config = config,
                        .target = target.name()};
  const DeviceArray<char> scratch(target, matmul_workspace_bytes(first_a, first_b, first_out, options) + 1);
  options.workspace = scratch.data();
  options.workspace_bytes = scratch.size();
  matmul(first_a, first_b, first_out, options);
  const std::vector<float> result = out.values();
  for (std::int64_t i = 0; i < kCount; ++i) {
    const auto expected =
        reference_linear(std::span(a_values).subspan(i * options.batch.a_stride, m * k),
                         std::span(b_values).subspan(i * options.batch.b_stride, kN * k), {}, m, kN, k);
    EXPECT_EQ(op::relative_error(std::span(result).subspan(i * m * kN, m * kN), expected), 0) << "product " << i;
  }
  EXPECT_TRUE(out.surroundings_intact());
}

TEST(Matmul, BatchesWithAndWithoutASharedInput) {
  for (const char shared : {'-', 'a', 'b'}) {
    for (Target* target : gemm_targets()) check_batch(*target, shared, 37, 72, "unstable.loop=warp");
    for (Target* target : hopper_targets()) {
      check_batch(*target, shared, 137, 72, "unstable.loop=specialised,persistent=1,tile.m=128,unstable.multicast=2");
      check_batch(*target, shared, 137, 333, "");
    }
  }
}

TEST(Matmul, Int8IntoFloatsIsRightUpToTheLongestSumAndRefusedBeyond) {
  const std::int8_t lowest = -128;
  float out = 0;
  const auto sum = [&](std::int64_t k) {
    matmul({&lowest, Type::int8, Device::cpu(), 1, k, 0, 0}, {&lowest, Type::int8, Device::cpu(), k, 1, 0, 0},
           {&out, Type::fp32, Device::cpu(), 1, 1});
  };
  sum(131071);
  EXPECT_EQ(out, 131071.0F * 16384);
  expect_error<BadCall>([&] { sum(131072); }, "K = 131072", "Split K");
}

TEST(Matmul, TilesTooTallForTmaTakeAnotherFeedOrAreRefused) {
  for (Target* target : hopper_targets()) {
    check_product(*target, Product{.m = 16, .n = 600, .k = 128, .config = "tile=16x512x64"}.in_layout("rcr"));
    for (const char* config : {"tile=64x384x64,transpose_c=1,unstable.loop=specialised,async=1",
                               "tile=192x64x64,transpose_c=1,unstable.loop=specialised,unstable.multicast=3"}) {
      expect_error<BadCall>([&] { check_product(*target, Product{.config = config}.in_layout("ccr")); }, "lines");
    }
  }
}

TEST(Matmul, BatchesThatInterleaveDoNotOverlap) {
  std::vector<float> memory(200, 1);
  const ConstMatrix a{memory.data(), Type::fp32, Device::cpu(), 4, 4};
  const ConstMatrix b{&memory[100], Type::fp32, Device::cpu(), 4, 4};
  matmul(a, b, {&memory[16], Type::fp32, Device::cpu(), 4, 4}, {.batch = {3, 32, 16, 32}});
  EXPECT_EQ(std::ranges::count(memory, 4), 3 * 16);
  expect_error<BadCall>(
      [&] { matmul(a, b, {&memory[17], Type::fp32, Device::cpu(), 4, 4}, {.batch = {3, 32, 16, 32}}); }, "overlaps a");
}

TEST(Matmul, RefusesBadCallsAndLeavesTheOutputAlone) {
  std::vector<float> memory(1000, 7);
  const ConstMatrix a{memory.data(), Type::fp32, Device::cpu(), 4, 8};
  const ConstMatrix b{&memory[100], Type::fp32, Device::cpu(), 8, 4};
  const Matrix out{&memory[200], Type::fp32, Device::cpu(), 4, 4};
  const auto with_type = [](auto matrix, Type type) {
    matrix.type = type;
    return matrix;
  };
  expect_error<BadCall>([&] { matmul(a, a, out); }, "b has shape (4, 8)", "must be 4");
  expect_error<BadCall>([&] { matmul(a, with_type(b, Type::fp16), out); }, "b has type fp16", "fp32");
  expect_error<BadCall>([&] { matmul(a, b, with_type(out, Type::int32)); }, "out has type int32");
  expect_error<BadCall>(
      [&] { matmul(with_type(a, Type::int8), with_type(b, Type::int8), with_type(out, Type::int32), {.alpha = 2}); },
      "alpha");
  expect_error<BadCall>([&] { matmul(a, b, out, {.batch = {2, 32, 0, 0}}); },
                        "strides (0, 4, 1), so its elements overlap");
  expect_error<BadCall>([&] { matmul(a, b, out, {.batch = {2, 32, 0, 15}}); }, "its elements overlap");
  expect_error<BadCall>([&] { matmul(a, b, out, {.batch = {2, 32, 110, 16}}); }, "overlaps b");
  expect_error<BadCall>([&] { matmul(a, b, out, {.config = "preshuffle=1"}); }, "preshuffle is 1");
  expect_error<BadCall>([&] { matmul(a, b, out, {.config = "pad_k=0"}); }, "pad_k is 0");
  expect_error<BadCall>([&] { matmul(a, b, out, {.config = "unstable.loop=specialised"}); }, "true fp32");
  EXPECT_EQ(std::ranges::count(memory, 7), 1000);
}

}  // namespace
}  // namespace kachel::detail::test
