// Tests `kachel run` and `kachel compile` on the operators of the table.
#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "cli/command.hpp"
#include "ops/table.hpp"
#include "runtime/host_compiler.hpp"

namespace kachel::detail::test {
namespace {

using testing::AllOf;
using testing::ContainsRegex;
using testing::HasSubstr;
using testing::StartsWith;

const std::string kSoftmax = "run softmax --x bf16:5x64 --target sim:sm90";

class RunOperator : public CommandTest {
 protected:
  static std::vector<std::string> flags_in(const Outcome& outcome) {
    return nlohmann::json::parse(outcome.at("/flags"));
  }
};

TEST_F(RunOperator, ListsTheTableAndExplainsEachOperatorsFlags) {
  const nlohmann::json listed = nlohmann::json::parse(succeed("run --json").at("/operators"));
  ASSERT_EQ(listed.size(), op::all_operators().size());
  for (const nlohmann::json& each : listed) {
    const std::string name = each.at("name");
    for (const char* verb : {"run", "compile", "tune"}) {
      const std::string help = succeed(fmt::format("{} {} --help", verb, name)).out;
      EXPECT_THAT(help, HasSubstr(fmt::format("kachel {} {}", verb, name)));
      for (const std::string flag : each.at("flags")) EXPECT_THAT(help, HasSubstr(flag + " "));
    }
  }
  EXPECT_THAT(succeed("run").out, ContainsRegex("softmax +--x --out --out-dtype"));
  EXPECT_THAT(succeed("run reduce --help").out, HasSubstr("sum|mean|max|min"));
}

TEST_F(RunOperator, EachSampleVerifiesAndItsPrintedFlagsRepeatIt) {
  for (const op::Operator* entry : op::all_operators()) {
    const std::string call = fmt::format("run {} --target sim:sm90 --json", entry->name());
    const Outcome sample = succeed(call);
    EXPECT_EQ(sample.at("/verify/passed"), "true") << call;
    EXPECT_GT(sample.number("/verify/compared"), 0) << call;
    EXPECT_EQ(succeed(call, flags_in(sample)).out, sample.out);
  }
}

TEST_F(RunOperator, ReportsTheOutputsTheLaunchesAndTheVerdict) {
  const Outcome outcome = succeed(kSoftmax + " --check --json");
  EXPECT_EQ(outcome.at("/outputs"), R"([{"name":"out","shape":[5,64],"type":"bf16"}])");
  EXPECT_GT(outcome.number("/launches/0/threads"), 0);
  EXPECT_EQ(outcome.at("/check/passed"), "true");
  EXPECT_EQ(outcome.number("/verify/compared"), 5 * 64);
  EXPECT_GT(outcome.number("/verify/relative_error"), 0);
  EXPECT_EQ(outcome.at("/speed"), "null");
  EXPECT_EQ(outcome.err, "");
  EXPECT_EQ(succeed(kSoftmax + " --check --json --set", {outcome.at("/launches/0/config")}).out, outcome.out);
  EXPECT_EQ(succeed(kSoftmax + " --no-verify --json").at("/verify"), "null");
}

TEST_F(RunOperator, ASeedChoosesTheSampleAndAValueChangesIt) {
  const std::string call = "run reduce --target sim:sm90 --no-verify --json";
  const Outcome first = succeed(call + " --reduction min");
  EXPECT_THAT(first.at("/flags"), HasSubstr(R"("--reduction","min")"));
  EXPECT_EQ(first.at("/flags/1"), succeed(call).at("/flags/1"));
  EXPECT_NE(first.at("/flags/1"), succeed(call + " --sample 77").at("/flags/1"));
}

TEST_F(RunOperator, TakesAListOfIntegersAndStrides) {
  const Outcome outcome = succeed("run permute --x fp32:2x3x4:1x8x2 --dims -1,0,1 --target sim:sm90 --json");
  EXPECT_EQ(outcome.at("/flags"), R"(["--x","fp32:2x3x4:1x8x2","--dims","-1,0,1"])");
  EXPECT_EQ(outcome.at("/outputs/0/shape"), "[4,2,3]");
  EXPECT_EQ(outcome.at("/verify/passed"), "true");
}

TEST_F(RunOperator, TakesATextAndNamedArraysAndSaysWhenItCannotVerify) {
  const std::string call = "run elementwise --arrays a=bf16:3x16 --arrays b=bf16:16 --target sim:sm90 --expression";
  EXPECT_THAT(succeed(call, {"a + b"}).out,
              AllOf(HasSubstr("--expression 'a + b' --arrays a=bf16:3x16"), ContainsRegex("verify +passed")));
  const Outcome unknown = succeed(call, {"a * 'b'", "--json"});
  EXPECT_EQ(unknown.at("/flags/1"), "a * 'b'");
  EXPECT_EQ(unknown.at("/verify"), "null");
  EXPECT_THAT(unknown.err, HasSubstr("not verified"));
}

TEST_F(RunOperator, PlansAWeightAsGemmDoes) {
  const std::string common = " --target sim:sm90 --json";
  const Outcome outcome = succeed("run linear --x bf16:5x400 --w int4:72x400,group=32,zeros" + common);
  EXPECT_EQ(
      outcome.at("/launches/0/config"),
      succeed("gemm -m 5 -n 72 -k 400 --preshuffle --b int4 --zeros --group-size 32" + common).at("/plan/config"));
  EXPECT_EQ(outcome.at("/verify/passed"), "true");
}

TEST_F(RunOperator, AWrongResultExitsWith1AndNamesTheElement) {
  environment_["REAL_CXX"] = find_host_compiler().command.back();
  environment_["KACHEL_CXX"] = KACHEL_SOURCE_DIR "/tests/cli/miscompile";
  environment_["SABOTAGE"] = "s/c.out = .*/c.out = Type::fp16;/";
  const Outcome outcome = run(kSoftmax + " --json");
  EXPECT_EQ(outcome.exit_code, 1);
  EXPECT_EQ(outcome.at("/verify/passed"), "false");
  EXPECT_THAT(outcome.err, HasSubstr("wrong result: out at (0, 0) is"));
}

TEST_F(RunOperator, ABadCallNamesTheValueAndTheFix) {
  expect_refusal("run softmin", {"'softmin'", "softmax"});
  expect_refusal("run softmax --y bf16:4", {"--y", "kachel run softmax --help"});
  expect_refusal("run softmax --x bf16:4 --x bf16:5", {"--x"});
  expect_refusal("run softmax --x 4x8", {"--x is '4x8'", "TYPE:SHAPE"});
  expect_refusal("run softmax --x int4:4x8", {"--x is 'int4'", "bf16"});
  expect_refusal("run softmax --x bf16:4x-8", {"--x is '-8'", "4x128"});
  expect_refusal("run softmax --x bf16:4x8:1", {"--x is 'bf16:4x8:1'", "each dimension a stride"});
  expect_refusal("run softmax --x int8:4x8", {"x has type int8"});
  expect_refusal("run softmax --x bf16:4x8 --sample 3", {"--x is given", "sample"});
  expect_refusal("run softmax --x bf16:2000000000x2000000000", {"of memory on"});
  expect_refusal(kSoftmax + " --set speed=11", {"'speed'"});
  expect_refusal("run reduce --reduction prod", {"--reduction is 'prod'", "sum|mean"});
  expect_refusal("run rms_norm --eps nan", {"--eps is 'nan'", "finite"});
  expect_refusal("run permute --x bf16:2x3 --dims 0,x", {"--dims is 'x'", "2,0,1"});
  expect_refusal("run permute --x bf16:2x3 --dims 0,0", {"dims is (0, 0)"});
  expect_refusal("run linear --x bf16:4x64", {"--w is missing"});
  expect_refusal("run linear --x bf16:4x64 --w int4:64", {"--w is 'int4:64'", "FORMAT:NxK"});
  expect_refusal("run linear --x bf16:4x64 --w int3:8x64", {"--w is 'int3'", "mxfp4"});
  expect_refusal("run linear --x bf16:4x64 --w int4:8x64,dense", {"--w is 'dense'", "sparse"});
  expect_refusal("run linear --x bf16:4x64 --w bf16:8x64 --scale-type fp16", {"--scale-type is fp16"});
  expect_refusal("run elementwise --expression a --arrays bf16:4", {"NAME=TYPE:SHAPE"});
  expect_refusal("run elementwise --expression a --arrays a=bf16:4 --arrays a=bf16:4", {"has that name"});
}

TEST_F(MockGpu, RunTimesAnyOperatorUnlessItsResultIsWrong) {
  const std::string call = "run softmax --x bf16:5x64 --json";
  const Outcome timed = succeed(call + " --no-verify");
  constexpr double kSeconds = 1e-3 / 64;
  EXPECT_DOUBLE_EQ(timed.number("/speed/microseconds"), kSeconds * 1e6);
  EXPECT_DOUBLE_EQ(timed.number("/speed/gigabytes_per_second"), 2 * 5 * 64 * 2 / kSeconds / 1e9);
  const Outcome unwritten = run(call);
  EXPECT_EQ(unwritten.exit_code, 1);
  EXPECT_EQ(unwritten.at("/speed"), "null");
}

class CompileOperator : public CommandTest {};

TEST_F(CompileOperator, WritesTheKernelThatRunWouldLaunch) {
  if (!has_nvrtc()) GTEST_SKIP() << "there is no NVRTC";
  const Outcome outcome = succeed("compile softmax --x bf16:5x64 --arch sm_90a --json -o", {scratch("row.cubin")});
  EXPECT_THAT(read_file(scratch("row.cubin")).value_or(""),
              AllOf(StartsWith("\177ELF"), HasSubstr(outcome.at("/kernels/0/name"))));
  EXPECT_GT(outcome.number("/kernels/0/registers"), 0);
  EXPECT_EQ(outcome.at("/launches"), succeed(kSoftmax + " --json").at("/launches"));
}

TEST_F(CompileOperator, SeveralKernelsGoIntoAFolder) {
  if (!has_nvrtc()) GTEST_SKIP() << "there is no NVRTC";
  const std::string call =
      "compile matmul --a bf16:130x1001 --b bf16:1001x130:1x1001 --set vector_bytes=16 --arch sm_80";
  expect_refusal(call + " -o " + scratch("one.cubin").string(), {"has 2 kernels", "a folder"});
  const Outcome outcome = succeed(call + " --json -o", {scratch("")});
  for (const char* output : {"/kernels/0/output", "/kernels/1/output"}) {
    EXPECT_THAT(read_file(outcome.at(output)).value_or(""), StartsWith("\177ELF"));
  }
}

}  // namespace
}  // namespace kachel::detail::test
