// Stream-K, wave groups that take turns, and callers' own functions in a GEMM.
#include <gtest/gtest.h>

#include "kachel/tile/activation.hpp"
#include "matmul_harness.hpp"
#include "ops/gemm/reference.hpp"

namespace kachel::detail::test {
namespace {

TEST(StreamK, SplitsKOnEveryTargetAndBeyondACluster) {
  for (Target* target : gemm_targets()) {
    for (const int split : {1, 2, 3, 13}) {
      const std::string config =
          "tile=16x32x64,wave_groups=2,unstable.stream_k=1,persistent=0,split_k=" + std::to_string(split);
      for (const std::int64_t k : {0, 72, 1000}) {
        check_product(*target, {.m = 20,
                                .n = 40,
                                .k = k,
                                .b = {.column_major = true},
                                .bias = Type::fp32,
                                .beta = 2,
                                .workspace = true,
                                .config = config});
      }
    }
    check(*target, {.k = 2056, .bias = Type::bf16, .workspace = true, .config = "split_k=9"});
  }
}

TEST(StreamK, AClusterAddsUpTheManyPartsOfAFewTiles) {
  for (Target* target : hopper_targets()) {
    Product split{.m = 70, .n = 64, .k = 2000, .bias = Type::fp32, .workspace = true};
    // Three blocks take 7, 8 and 8 parts, some at once and some one by one.
    split.config = "tile=64x64x64,unstable.loop=specialised,unstable.blocks_per_sm=1,split_k=23";
    check_product(*target, split);
  }
}

TEST(StreamK, SharesOutTheLastWave) {
  const std::vector<std::pair<bool, std::string>> designs{
      {false, "unstable.loop=warp,tile=16x16x128,wave_groups=1,unstable.k_groups=2"},
      {true, "unstable.loop=specialised,tile=16x64x64,wave_groups=1,unstable.multicast=2,unstable.store_buffers=2"}};
  for (const auto& [needs_hopper, design] : designs) {
    for (Target* target : needs_hopper ? hopper_targets() : gemm_targets()) {
      const std::int64_t sms = target->hardware().sm_count;
      for (const std::int64_t tiles : {std::int64_t{2}, sms - 2, sms, sms + 38}) {
        check(*target,
              {.m = 7,
               .n = tiles * (needs_hopper ? 64 : 16) - 8,
               .k = 648,
               .bias = Type::bf16,
               .workspace = true,
               .config = design + ",stages=2,unstable.stream_k=1,persistent=1,unstable.blocks_per_sm=1,pad_n=1"});
      }
    }
  }
}

TEST(StreamK, SumsInt8AsIntegers) {
  for (Target* target : main_targets()) {
    check_product(*target, {.m = 9,
                            .n = 33,
                            .k = 4096,
                            .types = {Type::int8, Type::int8, Type::int32},
                            .b = {.column_major = true},
                            .data = Data::random,
                            .workspace = true,
                            .config = "split_k=11"});
  }
}

TEST(StreamK, SaysThatItNeedsAWorkspace) {
  expect_error<BadCall>([] { check(*test_targets().front(), {.k = 4096, .config = "split_k=9"}); }, "split_k",
                        "workspace");
}

TEST(Order, OfTilesLeavesNoneOutWhicheverOperandIsLarger) {
  for (Target* target : hopper_targets()) {
    // Each has several bands, of which the last is shorter.
    for (const Shape size : {Shape{840, 820, 64}, {616, 820, 64}}) {
      check(*target, {.m = size.m,
                      .n = size.n,
                      .k = size.k,
                      .format = Format::bf16,
                      .config = "unstable.loop=specialised,tile=16x64x64,transpose_c=1,split_k=1,persistent=0,"
                                "unstable.blocks_per_sm=1"});
    }
  }
}

TEST(TakingTurns, GivesEachWaveGroupWholeTiles) {
  for (Target* target : hopper_targets()) {
    const std::int64_t sms = target->hardware().sm_count;
    for (const char* more : {"wave_groups=2,stages=3", "wave_groups=3,stages=2,unstable.multicast=2"}) {
      const std::string config = std::string("tile=16x64x64,unstable.ping_pong=1,persistent=1,") + more;
      for (const Shape size :
           {Shape{5, 8, 64}, {70, static_cast<int>(sms) * 56, 328}, {40, static_cast<int>(sms) * 64, 0}}) {
        check(*target,
              {.m = size.m, .n = size.n, .k = size.k, .format = Format::bf16, .bias = Type::bf16, .config = config});
      }
    }
    check_product(*target, {.m = 300, .n = 264, .config = "unstable.ping_pong=1,persistent=1"});
  }
}

struct Operand {
  std::vector<float> values;
  PoisonedMatrix matrix;

  Operand(Target& target, Type type, std::int64_t rows, std::int64_t cols, Placement placement, std::mt19937& random)
      : values(make_values(rows * cols, type, Data::exact, random)),
        matrix(target, type, rows, cols, values, placement) {}
};

constexpr std::int64_t kM = 37;
constexpr std::int64_t kN = 72;
constexpr std::int64_t kK = 136;

void check_fused_product(Target& target, const std::string& config) {
  SCOPED_TRACE(target.name() + " " + config);
  std::mt19937 random(1);
  const Operand a0(target, Type::bf16, kM, kK, {}, random);
  const Operand a1(target, Type::fp32, kM, kK, {.row_gap = 1}, random);
  const Operand b0(target, Type::bf16, kK, kN, {.column_major = true}, random);
  const Operand b1(target, Type::int8, kK, kN, {}, random);
  const Operand d0(target, Type::fp16, kM, kN, {}, random);
  const Operand d1(target, Type::fp32, 1, kN, {}, random);
  std::vector<float> expected(kM * kN);
  for (std::int64_t i = 0; i < kM * kN; ++i) {
    float sum = 0;
    for (std::int64_t k = 0; k < kK; ++k) {
      const std::int64_t in_a = i / kN * kK + k;
      const std::int64_t in_b = k * kN + i % kN;
      sum += (a0.values[in_a] - a1.values[in_a] + 1) * (b0.values[in_b] * b1.values[in_b] + 2);
    }
    expected[i] = std::max(2 * sum, 0.0F) * d0.values[i] + d1.values[i % kN];
  }
  Matrix row = d1.matrix.view();
  row.rows = kM;
  row.row_stride = 0;
  // Neither prologue makes zero of zeros, so the edges must be kept out by other means.
  const MatmulOptions options{
      .activation = Activation::relu,
      .alpha = 2,
      .prologue_a = {KACHEL_FUNCTION([](float x, float y) { return x - y + 1; }), {a1.matrix.view()}},
      .prologue_b = {KACHEL_FUNCTION([](float x, float y) { return x * y + 2; }), {b1.matrix.view()}},
      .epilogue = {KACHEL_FUNCTION([](float c, float x, float y) { return c * x + y; }), {d0.matrix.view(), row}},
      .config = config,
      .target = target.name()};
  for_each_completion(target, [&] {
    const PoisonedMatrix out(target, Type::fp32, kM, kN);
    matmul(a0.matrix.view(), b0.matrix.view(), out.view(), options);
    EXPECT_EQ(out.values(), expected);
    EXPECT_TRUE(out.surroundings_intact());
  });
}

TEST(Fusion, MultipliesFunctionsOfBothOperandsAndFinishesWithAnother) {
  for (Target* target : gemm_targets()) check_fused_product(*target, "unstable.loop=warp,transpose_c=1");
  for (Target* target : hopper_targets()) {
    check_fused_product(*target, "unstable.loop=specialised,transpose_c=0,split_k=2");
  }
}

TEST(Fusion, GivesEachProductOfABatchItsOwnInputs) {
  for (Target* target : main_targets()) {
    const PoisonedMatrix a(*target, Type::fp32, 1, 1, std::vector{2.0F});
    const PoisonedMatrix inputs(*target, Type::fp32, 3, 1, std::vector{1.0F, 10.0F, 100.0F});
    const PoisonedMatrix out(*target, Type::fp32, 3, 1);
    const auto first = [](Matrix matrix) { return Matrix{matrix.data, matrix.type, matrix.device, 1, 1}; };
    const Elementwise plus{KACHEL_FUNCTION([](float x, float y) { return x + y; }), {first(inputs.view())}, {1}};
    matmul(a.view(), a.view(), first(out.view()),
           {.batch = {3, 0, 0, 1}, .prologue_a = plus, .epilogue = plus, .target = target->name()});
    EXPECT_THAT(out.values(), testing::ElementsAre(7, 34, 304));
  }
}

TEST(Fusion, FinishesAPackedProductInEitherEpilogue) {
  for (Target* target : hopper_targets()) {
    std::mt19937 random(1);
    const TestWeight weight = make_weight(*target, {.n = kN, .k = kK}, random);
    const Operand x(*target, Type::bf16, kM, kK, {}, random);
    const Operand residual(*target, Type::bf16, kM, kN, {}, random);
    const std::vector<double> sums = reference_linear(x.values, weight.values, {}, kM, kN, kK);
    const PoisonedMatrix added(*target, Type::fp32, kM, kN);
    const PoisonedMatrix halved(*target, Type::bf16, kM, kN);
    linear(x.matrix.view(), weight.packed, added.view(),
           {.epilogue = {KACHEL_FUNCTION([](float c, float r) { return c + r; }), {residual.matrix.view()}}});
    linear(x.matrix.view(), weight.packed, halved.view(),
           {.epilogue = {KACHEL_FUNCTION([](float c) { return kachel::activate<kachel::Activation::relu>(c) / 2; })},
            .config = "unstable.store_buffers=2"});
    const std::vector<float> with_residual = added.values();
    const std::vector<float> halves = halved.values();
    for (std::size_t i = 0; i < sums.size(); ++i) {
      ASSERT_EQ(with_residual[i], sums[i] + residual.values[i]);
      ASSERT_EQ(halves[i], rounded(Type::bf16, std::max(sums[i], 0.0) / 2));
    }
  }
}

TEST(Fusion, WeighsEachRowOfExpertsThatStartAnywhere) {
  for (Target* target : main_targets()) {
    const Case c{.m = 64, .n = 127, .k = 64, .offsets = {3, 64}};
    std::mt19937 random(1);
    const TestWeight weight = make_weight(*target, c, random);
    const Operand x(*target, Type::bf16, c.m, c.k, {}, random);
    const Operand routing(*target, Type::fp32, c.m, 1, {}, random);
    const DeviceArray<std::int32_t> ends(*target, c.offsets);
    const ConstVector offsets{ends.data(), Type::int32, target->device(), 2};
    const ConstMatrix factors{routing.matrix.view().data, Type::fp32, target->device(), c.m, c.n, 1, 0};
    const PoisonedMatrix plain(*target, Type::fp32, c.m, c.n);
    const PoisonedMatrix weighed(*target, Type::fp32, c.m, c.n);
    LinearOptions options{.config = "tile=64x128x64,wave_groups=4"};
    grouped_linear(x.matrix.view(), weight.packed, offsets, plain.view(), options);
    options.epilogue = {KACHEL_FUNCTION([](float value, float factor) { return value * factor; }), {factors}};
    grouped_linear(x.matrix.view(), weight.packed, offsets, weighed.view(), options);
    std::vector<float> expected = plain.values();
    for (std::size_t i = 0; i < expected.size(); ++i) expected[i] *= routing.values[i / c.n];
    EXPECT_EQ(weighed.values(), expected);
  }
}

TEST(Fusion, RefusesInputsThatDoNotFit) {
  Target& target = *test_targets().front();
  const PoisonedMatrix a(target, Type::fp32, 2, 2);
  const PoisonedMatrix wide(target, Type::fp32, 2, 3);
  const PoisonedMatrix out(target, Type::fp32, 2, 2);
  const ElementFunction plus = KACHEL_FUNCTION([](float x, float y) { return x + y; });
  const auto refused = [&](const MatmulOptions& options, const char* part) {
    expect_error<BadCall>([&] { matmul(a.view(), a.view(), out.view(), options); }, part);
  };
  refused({.epilogue = {plus}}, "0 inputs and a function of 2 arguments");
  refused({.prologue_b = {plus, {wide.view()}}}, "prologue_b.inputs[0] has shape (2, 3)");
  refused({.epilogue = {plus, {out.view()}}}, "overlaps epilogue.inputs[0]");
  refused({.prologue_a = {plus, {a.view()}}, .config = "async=1"}, "a prologue");
}

}  // namespace
}  // namespace kachel::detail::test
