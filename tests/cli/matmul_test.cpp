// kachel gemm without --preshuffle.
#include <fmt/format.h>

#include "cli/command.hpp"

namespace kachel::detail::test {
namespace {

using testing::HasSubstr;

const std::string kSmall = "gemm -m 37 -n 50 -k 141 ";

struct Case {
  const char* layout;
  const char* flags;
  const char* types;  ///< as the report gives them
  const char* bound;
};

void PrintTo(const Case& one, std::ostream* stream) { *stream << one.flags; }

class EveryLayout : public CommandTest, public testing::WithParamInterface<Case> {};

TEST_P(EveryLayout, VerifiesOnTheDefaultTarget) {
  const Case& one = GetParam();
  const std::string text = succeed(kSmall + one.flags + " --verify --layout", {one.layout}).out;
  EXPECT_THAT(text, HasSubstr(std::string(one.types) + ", layout " + one.layout));
  EXPECT_THAT(text, HasSubstr("passed: relative error"));
  EXPECT_THAT(text, HasSubstr(std::string(one.bound) + ", on all of C"));
}

// Each case costs a compile, so the types and the other flags are spread over the layouts.
INSTANTIATE_TEST_SUITE_P(
    Matmul, EveryLayout,
    testing::Values(
        Case{"rcr", "--a fp32 --batch 3 --bias --activation gelu", "fp32 x fp32 + bias -> fp32", "1.0e-05"},
        Case{"rrr", "--stride-a 144 --stride-b 56 --stride-c 51 --activation relu", "bf16 x bf16 -> bf16", "4.0e-03"},
        Case{"crr", "--a fp8 --b bf8 --stride-a 39", "fp8 x bf8 -> fp16", "6.0e-04"},
        Case{"ccr", "--a fp32 --fast-math --alpha -0.5 --activation silu", "fp32 x fp32 -> fp32", "2.0e-03"},
        Case{"rcc", "--a bf8 --c fp32 --fast-math", "bf8 x bf8 -> fp32", "2.5e-03"},
        Case{"rrc", "--a int8 --c fp16 --bias", "int8 x int8 + bias -> fp16", "6.0e-04"},
        Case{"crc", "--a int8", "int8 x int8 -> int32", "must be exact"},
        Case{"ccc", "--a fp16 --beta 2 --batch 2 --stride-b 150 --stride-c 40", "fp16 x fp16 -> fp16", "6.0e-04"}),
    [](const auto& named) { return named.param.layout; });

class Matmul : public CommandTest {};

TEST_F(Matmul, AnEmptyProblemStillReportsItsFlags) {
  const Outcome outcome =
      succeed(kSmall + "--batch 0 --layout crc --stride-b 64 --alpha 0.25 --beta -2 --verify --json");
  EXPECT_EQ(outcome.at("/problem"),
            R"({"a":"bf16","a_group_size":null,"activation":"none","alpha":0.25,"b":"bf16","batch":0,"beta":-2.0,)"
            R"("bias":false,"c":"bf16","fast_math":false,"group_rows":null,"group_size":null,"k":141,"layout":"crc",)"
            R"("m":37,"n":50,"preshuffle":false,"scale_type":null,"sparse":false,"stride_a":37,"stride_b":64,)"
            R"("stride_c":37,"zeros":false})");
  EXPECT_EQ(outcome.at("/plan"), "null");
  EXPECT_EQ(outcome.at("/verify/passed"), "true");
}

TEST_F(Matmul, WithNoKTheResultIsBetaTimesC) {
  const Outcome outcome = succeed("gemm -m 3 -n 5 -k 0 --beta 0.5 --verify --json");
  EXPECT_EQ(outcome.number("/verify/relative_error"), 0);
  EXPECT_EQ(outcome.number("/verify/rows") * outcome.number("/verify/columns"), 3 * 5);
}

TEST_F(Matmul, FastMathReachesTheKernel) {
  const Outcome outcome = succeed(kSmall + "--a fp32 --fast-math --layout ccr --activation silu --verify --json");
  EXPECT_GT(outcome.number("/verify/relative_error"), 1e-5);
}

TEST_F(Matmul, MixesAnOperandOf8BitsWithOneOf16) {
  EXPECT_THAT(succeed(kSmall + "--a fp8 --b bf16 --layout rrr --verify").out, HasSubstr("fp8 x bf16 -> bf16"));
  EXPECT_THAT(succeed(kSmall + "--a fp16 --b int8 --verify").out, HasSubstr("fp16 x int8 -> fp16"));
}

TEST_F(Matmul, GetsScratchForAligningCopies) {
  // Only copies of these inputs allow such wide loads.
  const Outcome outcome = succeed("gemm -m 130 -n 130 -k 1001 --set vector_bytes=16 --verify --json");
  EXPECT_EQ(outcome.at("/plan/aligning_copies"), "2");
}

TEST_F(Matmul, ABadCallNamesTheValueAndTheFix) {
  expect_refusal(kSmall + "--layout rcx", {"--layout is 'rcx'", "rcr|rrr"});
  expect_refusal(kSmall + "--a int4", {"--a is 'int4'", "int8|fp8|bf8"});
  expect_refusal(kSmall + "--a fp8 --b int8", {"--a is fp8 and --b is int8", "Use --a bf16|fp16|int8"});
  expect_refusal(kSmall + "--a int8 --b fp16 --c int32", {"are int8 and fp16", "--c fp32"});
  expect_refusal(kSmall + "--c int32", {"--c is int32", "--a int8"});
  for (const std::string flag : {"--alpha 2", "--beta 1", "--bias", "--activation relu"}) {
    expect_refusal(kSmall + flag + " --a int8", {"takes no " + flag.substr(0, flag.find(' ')), "Use --c fp32"});
  }
  expect_refusal(kSmall + "--stride-a 140", {"--stride-a is 140", "a row of A has 141"});
  expect_refusal(kSmall + "--stride-b 140", {"--stride-b is 140", "a column of B has 141"});
  expect_refusal(kSmall + "--stride-c 36 --layout rcc", {"--stride-c is 36", "a column of C has 37"});
  expect_refusal(kSmall + "--batch -1", {"--batch is '-1'"});
  for (const std::string factor : {"nan", "inf", "1e39", "2x"}) {
    expect_refusal(fmt::format("{}--alpha {}", kSmall, factor), {"--alpha is '" + factor + "'", "finite"});
  }
  expect_refusal(kSmall + "--activation swish", {"--activation is 'swish'", "gelu_tanh|silu"});
  expect_refusal(kSmall + "--set tile.n=64,pad_n=0", {"pad_n=1"});
  expect_refusal(kSmall + "--batch 0 --set speed=11", {"'speed'"});
}

TEST_F(Matmul, GapsAndTheBatchCountAgainstTheMemory) {
  expect_refusal("gemm -m 4000000 -n 1 -k 1 --stride-a 2147483647", {"of memory on"});
  expect_refusal("gemm -m 2147483647 -n 2147483647 -k 1 --batch 2147483647", {"of memory on"});
}

}  // namespace
}  // namespace kachel::detail::test
