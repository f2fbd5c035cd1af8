// kachel gemm, and what the subcommands share.
#include <fmt/format.h>

#include <cmath>

#include "cli/command.hpp"
#include "runtime/host_compiler.hpp"

namespace kachel::detail::test {
namespace {

using testing::AllOf;
using testing::ContainsRegex;
using testing::HasSubstr;
using testing::Not;

const std::string kSmall = "gemm -m 5 -n 200 -k 392 --a bf16 --b int4 --preshuffle";
const std::string kSimulated = kSmall + " --target sim:sm90";

class Usage : public CommandTest {};

TEST_F(Usage, VersionAndHelp) {
  EXPECT_EQ(succeed("--version").out, "kachel " KACHEL_VERSION "\n");
  EXPECT_THAT(succeed("--help").out, AllOf(HasSubstr("compile"), HasSubstr("cache"), HasSubstr("Exit 2")));
  EXPECT_THAT(succeed("gemm --help").out,
              AllOf(HasSubstr("--verify"), HasSubstr("fp8|bf8|int4"), HasSubstr("-a_layout")));
}

TEST_F(Usage, ALineThatCannotBeParsedIsABadCall) {
  expect_refusal("", {"gemm, compile, tune, layout, cache or info"});
  expect_refusal("gem", {"gem.", "kachel --help"});
  expect_refusal("gemm -m 1 -n 1", {"-k is required", "kachel gemm --help"});
  expect_refusal(kSmall + " --fast", {"--fast"});
  expect_refusal("info cache", {"cache"});
}

TEST_F(Usage, AnErrorIsJsonTooAndKeepsTheUsersText) {
  const Outcome outcome = run(kSmall + " --json --target", {"$(echo \"x\");\xff"});
  EXPECT_EQ(outcome.exit_code, 2);
  EXPECT_EQ(outcome.at("/error/kind"), "bad_call");
  EXPECT_THAT(outcome.at("/error/message"), HasSubstr("'$(echo \"x\");\uFFFD'"));
  EXPECT_THAT(outcome.err, HasSubstr("'$(echo \"x\");\xff'"));
  EXPECT_EQ(run("gemm --json").at("/error/kind"), "bad_call");
}

class Gemm : public CommandTest {
 protected:
  void sabotage(const std::string& sed_expression) {
    environment_["REAL_CXX"] = find_host_compiler().command.back();
    environment_["KACHEL_CXX"] = KACHEL_SOURCE_DIR "/tests/cli/miscompile";
    environment_["SABOTAGE"] = sed_expression;
  }
};

TEST_F(Gemm, VerifiesOnTheDefaultTargetAndTimesOnlyAGpu) {
  const bool on_gpu = succeed("info --json").at("/default_target/name") == "cuda:0";
  const Outcome outcome = succeed(kSmall + " --verify");
  EXPECT_THAT(outcome.out, ContainsRegex(on_gpu ? "target +cuda:0 \\(.+\\)" : "target +sim:sm90 \\(simulated H100"));
  EXPECT_THAT(outcome.out, AllOf(ContainsRegex("plan +tile="), HasSubstr("shared memory")));
  EXPECT_THAT(outcome.out, ContainsRegex("passed: relative error .*, bound 4.0e-03, on all of C"));
  EXPECT_EQ(testing::Value(outcome.out, ContainsRegex("speed .* us, .* TFLOP/s, .* GB/s")), on_gpu);
  EXPECT_EQ(testing::Value(outcome.err, HasSubstr("running on the simulator")), !on_gpu);
}

TEST_F(Gemm, ChecksOnTheSimulatorAndCountsEachLine) {
  environment_["KACHEL_CHECK"] = "0";
  const Outcome text = succeed(kSmall + " --check --verify");
  EXPECT_THAT(text.out, AllOf(ContainsRegex("target +sim:sm90"), ContainsRegex("check +passed"),
                              ContainsRegex("kachel/gemm/[a-z_]+\\.hpp:[0-9]+: shared requests [1-9]")));
  const Outcome json = succeed(kSmall + " --check --json");
  EXPECT_EQ(json.at("/check/passed"), "true");
  EXPECT_EQ(json.at("/check/finding"), "null");
  EXPECT_THAT(json.at("/check/lines/0/file"), testing::StartsWith("kachel/gemm/"));
  EXPECT_GT(json.number("/check/lines/0/line"), 0);
  const double bytes_of_b = json.number("/problem/n") * json.number("/problem/k") / 2;
  EXPECT_GE(32 * json.number("/check/total/sectors"), bytes_of_b);
  expect_refusal(kSmall + " --check --target cuda:0", {"--check", "cuda:0", "sim:sm90"});
}

TEST_F(Gemm, ExitsWith1AndStillCountsOnAFinding) {
  environment_["KACHEL_CHECK"] = "0";
  sabotage(
      R"(1i #include "kachel/arch/arch.hpp"\nnamespace kachel::detail::arch { template <int> void no_wait() {} }\n)"
      "#define wait_copies no_wait");
  const Outcome outcome = run(kSmall + " --check --verify --json --target sim:sm80 --set async=1");
  EXPECT_EQ(outcome.exit_code, 1);
  EXPECT_EQ(outcome.at("/check/passed"), "false");
  EXPECT_EQ(outcome.at("/check/finding/kind"), "unfinished");
  EXPECT_GT(outcome.number("/check/total/global_requests"), 0);
  EXPECT_EQ(outcome.at("/verify"), "null");
  EXPECT_THAT(outcome.err, ContainsRegex("the copy_async is by block [0-9]+, thread [0-9]+, at kachel/pipeline/"));
}

TEST_F(Gemm, TakesTheCheckersSwitchFromTheEnvironment) {
  environment_["KACHEL_CHECK"] = "counts";
  EXPECT_THAT(succeed(kSmall + " --target sim:sm90").err, ContainsRegex("counts of a launch.*kachel/gemm/.*sectors"));
  environment_["KACHEL_CHECK"] = "yes";
  expect_refusal(kSmall + " --target sim:sm90", {"KACHEL_CHECK is 'yes'", "0, 1 or counts"});
}

TEST_F(Gemm, VerifiesWithAsyncOffAndOn) {
  for (const char* setting : {"async=0", "async=1"}) {
    const Outcome outcome = succeed(kSmall + " --verify --json --set", {setting});
    EXPECT_THAT(outcome.at("/plan/config"), HasSubstr(setting));
    EXPECT_EQ(outcome.at("/verify/passed"), "true");
    EXPECT_EQ(outcome.at("/speed") == "null", outcome.at("/target/simulated") == "true");
  }
}

TEST_F(Gemm, JsonHoldsTheProblemThePlanAndTheVerdict) {
  const Outcome outcome = succeed(kSimulated + " --bias --group-size -1 --verify --json");
  EXPECT_EQ(outcome.at("/problem"),
            R"({"a":"bf16","a_group_size":null,"activation":"none","alpha":1.0,"b":"int4","batch":1,"beta":0.0,)"
            R"("bias":true,"c":"bf16","fast_math":false,"group_rows":1,"group_size":-1,"k":392,"layout":"rcr","m":5,)"
            R"("n":200,"preshuffle":true,"scale_type":"fp32","sparse":false,"stride_a":392,"stride_b":392,)"
            R"("stride_c":200,"zeros":false})");
  EXPECT_EQ(outcome.at("/target"), R"({"gpu":"H100 SXM","name":"sim:sm90","simulated":true})");
  for (const char* size : {"/plan/blocks", "/plan/threads", "/plan/shared_bytes"}) EXPECT_GT(outcome.number(size), 0);
  EXPECT_GT(outcome.number("/verify/relative_error"), 0);
  EXPECT_LT(outcome.number("/verify/relative_error"), 4e-3);
  EXPECT_EQ(outcome.number("/verify/rows") * outcome.number("/verify/columns"), 5 * 200);
  EXPECT_EQ(outcome.at("/speed"), "null");
  EXPECT_EQ(outcome.err, "");
}

TEST_F(Gemm, ThePrintedPlanGivenToSetRepeatsTheRun) {
  const Outcome first = succeed(kSimulated + " --verify --json");
  EXPECT_EQ(succeed(kSimulated + " --verify --json --set", {first.at("/plan/config")}).out, first.out);
}

TEST_F(Gemm, TypesFollowAAndAPackedWeightTakesAnActivation) {
  const Outcome outcome =
      succeed("gemm -m 010 -n 33 -k 70 --a fp16 --preshuffle --activation gelu_tanh --target sim:sm80 --verify --json");
  EXPECT_EQ(outcome.at("/problem/m"), "10");
  EXPECT_EQ(outcome.at("/problem/b"), "fp16");
  EXPECT_EQ(outcome.at("/problem/c"), "fp16");
  EXPECT_EQ(outcome.at("/target/name"), "sim:sm80");
  EXPECT_EQ(outcome.number("/verify/bound"), 6e-4);
}

TEST_F(Gemm, ZeroSizesWork) {
  for (const std::string sizes : {"-m 0 -n 8 -k 8", "-m 8 -n 0 -k 8", "-m 0 -n 0 -k 0", "-m 5 -n 200 -k 0"}) {
    const Outcome outcome = succeed("gemm --b int4 --preshuffle --bias --verify --json " + sizes);
    EXPECT_EQ(outcome.number("/verify/relative_error"), 0) << sizes;
    EXPECT_EQ(outcome.at("/plan") == "null", !sizes.starts_with("-m 5")) << sizes;
  }
}

TEST_F(Gemm, ABadCallNamesTheValueAndTheFix) {
  expect_refusal("gemm -m 5 -n 8 -k 8 --b int4", {"Add --preshuffle"});
  expect_refusal("gemm -m 5 -n 8 -k 8 --a fp32 --preshuffle", {"B is fp32", "leave out --preshuffle"});
  for (const std::string flag : {"--stride-a", "--stride-b", "--stride-c", "--batch", "--alpha", "--beta"}) {
    expect_refusal(fmt::format("{} {} 400", kSmall, flag), {flag + " does not go with --preshuffle"});
  }
  expect_refusal(kSmall + " --layout rrr", {"'rrr'", "Use --layout rcr"});
  expect_refusal(kSmall + " --c int4", {"--c is 'int4'", "bf16|fp16|fp32"});
  expect_refusal("gemm -m 5 -n 8 -k 8 --b fp16 --preshuffle", {"--a is bf16", "Use --a fp16"});
  expect_refusal("gemm -m 5 -n 8 -k 8 --group-size 32 --preshuffle", {"--group-size is 32", "--b int4"});
  expect_refusal(kSmall + " --group-size 24", {"--group-size is 24", "multiple of 16"});
  expect_refusal(kSmall + " --group-size 0", {"--group-size is '0'", "multiple of 16"});
  expect_refusal(kSmall + " --target tpu", {"'tpu'", "sim:sm90"});
  expect_refusal(kSmall + " --target cuda:999", {"GPU"});
  expect_refusal(kSmall + " --set speed=11", {"'speed'", "stages"});
  expect_refusal(kSmall + " --set async=0 --set async=1", {"async twice"});
  expect_refusal(kSmall + " --set tile=16x64x128,pad_n=0", {"pad_n=1"});
}

TEST_F(Gemm, RefusesSizesOutOfRange) {
  for (const std::string size : {"-1", "2147483648", "99999999999999999999999", "1e3", "5x"}) {
    expect_refusal("gemm -n 8 -k 8 --preshuffle -m " + size, {"-m is '" + size + "'", "2^31 - 1"});
  }
}

TEST_F(Gemm, RefusesMoreThanMemoryHolds) {
  for (const char* sizes : {"-m 2147483647 -n 65536 -k 2147483647", "-m 4000000 -n 4000000 -k 1",
                            "-m 0 -n 4000000 -k 4000000 --target sim:sm90"}) {
    expect_refusal(std::string("gemm --preshuffle --c fp32 ") + sizes, {"of memory on", "Use a smaller"});
  }
  expect_refusal("gemm --preshuffle -m 1 -n 2147483647 -k 2147483647", {"more than can be packed"});
}

TEST_F(Gemm, SaysHowToGetACompiler) {
  environment_["KACHEL_CXX"] = scratch("absent");
  expect_refusal(kSimulated, {"needs a C++20 compiler", "apt-get install g++"});
  EXPECT_EQ(run(kSimulated + " --json").at("/error/kind"), "unavailable");
}

TEST_F(Gemm, AWrongResultExitsWith1) {
  sabotage("s/ c[.]c = .*/c.c = Type::fp16;/");
  const Outcome outcome = run(kSimulated + " --verify --json");
  EXPECT_EQ(outcome.exit_code, 1);
  EXPECT_EQ(outcome.at("/verify/passed"), "false");
  EXPECT_EQ(outcome.at("/verify/not_finite"), "0");
  EXPECT_THAT(outcome.err, HasSubstr("wrong result: the relative error"));
}

TEST_F(Gemm, AFaultInTheKernelExitsWith1) {
  sabotage("s/ c[.]c = .*/c.c = Type::fp32;/");  // which writes past the end of C
  const Outcome outcome = run(kSimulated + " --json");
  EXPECT_EQ(outcome.exit_code, 1);
  EXPECT_EQ(outcome.at("/error/kind"), "fault");
  EXPECT_THAT(outcome.err, HasSubstr("outside every region"));
}

struct Packed {
  const char* name;
  const char* flags;
  const char* inputs;  ///< as the report gives them
};

void PrintTo(const Packed& one, std::ostream* stream) { *stream << one.flags; }

class EveryFormat : public CommandTest, public testing::WithParamInterface<Packed> {};

TEST_P(EveryFormat, VerifiesOnTheDefaultTarget) {
  const std::string text =
      succeed(fmt::format("gemm -m 5 -n 72 -k 400 --preshuffle --verify {}", GetParam().flags)).out;
  EXPECT_THAT(text, AllOf(HasSubstr(GetParam().inputs), HasSubstr("passed: relative error"), HasSubstr("all of C")));
  EXPECT_THAT(text, HasSubstr("unstable.scaling=early"));  // so `compile`, which sees no scales, has the same plan
}

// Each case costs two compiles, so the flags are spread over the formats.
INSTANTIATE_TEST_SUITE_P(Linear, EveryFormat,
                         testing::Values(Packed{"fp8", "--a fp8 --a-group-size 128 --group-size 32x128",
                                                "fp8 (groups of 128) x fp8 (blocks of 32x128) -> bf16"},
                                         Packed{"bf8", "--a fp16 --b bf8 --sparse --group-size 64",
                                                "fp16 x sparse bf8 (groups of 64) -> fp16"},
                                         Packed{"int8", "--a int8 --c fp32 --group-size -1x-1",
                                                "int8 (one scale a row) x int8 (blocks of -1x-1) -> fp32"},
                                         Packed{"int4", "--b int4 --zeros --group-size 32",
                                                "bf16 x int4 (groups of 32, with zero points) -> bf16"},
                                         Packed{"mxfp4", "--b mxfp4 --bias --activation swiglu",
                                                "bf16 x mxfp4 (groups of 32) + bias -> bf16"},
                                         Packed{"nvfp4", "--a fp16 --b nvfp4", "fp16 x nvfp4 (groups of 16) -> fp16"}),
                         [](const auto& named) { return named.param.name; });

TEST_F(Gemm, APackedWeightGetsItsWorkspace) {
  // Only a copy of A allows such wide loads, and no cluster has nine blocks.
  const Outcome outcome = succeed(
      "gemm -m 40 -n 130 -k 4001 --preshuffle --target sim:sm90 --set vector_bytes=16,split_k=9 --verify --json");
  EXPECT_EQ(outcome.at("/plan/aligning_copies"), "1");
  EXPECT_THAT(outcome.at("/plan/config"), HasSubstr("unstable.stream_k=1"));
  EXPECT_GT(outcome.number("/plan/workspace_bytes"), 40 * 4001 * 2 + 9 * 40 * 130 * 4);
}

TEST_F(Gemm, RefusesWhatAFormatDoesNotHave) {
  const std::string unpacked = "gemm -m 5 -n 8 -k 256 ";
  const std::string packed = unpacked + "--preshuffle ";
  for (const std::string flag : {"--b nvfp4", "--zeros", "--sparse", "--activation swiglu"}) {
    expect_refusal(unpacked + flag, {flag + " is only for a packed weight", "Add --preshuffle"});
  }
  expect_refusal(unpacked + "--a fp8 --group-size 32", {"--group-size is only for a packed weight"});
  expect_refusal(unpacked + "--a fp8 --a-group-size 32", {"--a-group-size is only for a packed weight"});
  expect_refusal(packed + "--a int8 --b mxfp4", {"--a is int8 and --b is mxfp4", "Use --a bf16|fp16|fp8|bf8"});
  expect_refusal(packed + "--a int8 --c int32", {"--c is int32", "Use --c fp32"});
  expect_refusal(packed + "--a int8 --group-size 16", {"int8", "after 16 values"});
  expect_refusal(packed + "--a-group-size 32", {"--a-group-size is 32", "--a fp8"});
  expect_refusal(packed + "--a fp8 --a-group-size 48", {"--a-group-size is '48'", "multiple of 32"});
  for (const std::string block : {"x128", "128x", "0x128", "2x2x32", "-2x32"}) {
    expect_refusal(fmt::format("{}--b fp8 --group-size={}", packed, block),
                   {"--group-size is '" + block + "'", "128x128"});
  }
  expect_refusal(packed + "--b mxfp4 --group-size 64", {"mxfp4 has groups of 32"});
  expect_refusal(packed + "--b fp8 --zeros", {"no zero points"});
  expect_refusal(packed + "--zeros", {"no zero points"});
  expect_refusal(packed + "--b int4 --sparse", {"int4 has no sparse form"});
  expect_refusal(packed + "--b fp8 --sparse --group-size 32", {"multiples of 64"});
  expect_refusal("gemm -m 5 -n 9 -k 8 --preshuffle --activation swiglu", {"-n is 9", "even"});
}

TEST_F(MockGpu, SpeedIsThatOfOneCallInTheGraph) {
  const Outcome outcome = succeed(kSmall + " --json");
  EXPECT_EQ(outcome.at("/target"), R"({"gpu":"Mock GPU","name":"cuda:0","simulated":false})");
  EXPECT_EQ(outcome.at("/speed/weight_copies"), "64");
  constexpr double kSeconds = 1e-3 / 64;
  EXPECT_DOUBLE_EQ(outcome.number("/speed/microseconds"), kSeconds * 1e6);
  EXPECT_DOUBLE_EQ(outcome.number("/speed/tflops"), 2.0 * 5 * 200 * 392 / kSeconds / 1e12);
  constexpr double kPlainBytes = 5 * 392 * 2 + 0.5 * 200 * 392 + 5 * 200 * 2;  // packing adds scales and padding
  EXPECT_THAT(outcome.number("/speed/gigabytes_per_second") * 1e9 * kSeconds,
              AllOf(testing::Gt(kPlainBytes), testing::Lt(1.3 * kPlainBytes)));
}

TEST_F(MockGpu, MatmulsBytesCountTheBatchAndAnOldCButNoGaps) {
  const Outcome outcome = succeed("gemm -m 8 -n 16 -k 32 --c fp32 --stride-a 64 --batch 3 --beta 1 --json");
  const double seconds = 1e-3 / outcome.number("/speed/weight_copies");
  EXPECT_DOUBLE_EQ(outcome.number("/speed/tflops"), 2.0 * 3 * 8 * 16 * 32 / seconds / 1e12);
  EXPECT_DOUBLE_EQ(outcome.number("/speed/gigabytes_per_second"),
                   3.0 * (8 * 32 * 2 + 32 * 16 * 2 + 2 * 8 * 16 * 4) / seconds / 1e9);
}

TEST_F(MockGpu, WarmupAndRepeatChooseTheTimedReplays) {
  environment_["MOCK_COUNTS_REPLAYS"] = "1";
  const auto median_replay = [this](const std::string& flags) {
    const Outcome outcome = succeed("gemm --json " + flags);
    return std::lround(outcome.number("/speed/microseconds") * outcome.number("/speed/weight_copies") / 1000);
  };
  EXPECT_EQ(median_replay("-m=8 -n=16 -k=32 -v=0 -warmup=0 -repeat=1"), 1);
  EXPECT_EQ(median_replay("-m=8 -n=16 -k=32 -v=0 -warmup=7 -repeat=5"), 7 + 3);
  EXPECT_EQ(median_replay("-m=8 -n=16 -k=32 -v=0"), 50 + 51);
  EXPECT_EQ(median_replay("-m 8 -n 16 -k 32 --a fp16"), 3 + 8);
}

TEST_F(MockGpu, AnUnwrittenResultFailsAndIsNotTimed) {
  const Outcome outcome = run(kSmall + " --verify");
  EXPECT_EQ(outcome.exit_code, 1);
  EXPECT_THAT(outcome.out, AllOf(HasSubstr("FAILED"), Not(HasSubstr("TFLOP/s"))));
  EXPECT_THAT(outcome.err, HasSubstr("1000 of the 1000 elements of C are unwritten"));
}

TEST_F(MockGpu, InfoListsEveryGpuAndWhyOneCannotBeUsed) {
  const Outcome outcome = succeed("info --json");
  EXPECT_EQ(outcome.at("/gpus/1"),
            R"({"kernels":"sm80","name":"Mock GPU","problem":null,"sm_count":72,"target":"cuda:1"})");
  EXPECT_THAT(outcome.at("/gpus/2/problem"), HasSubstr("compute capability 7.5"));
  EXPECT_EQ(outcome.at("/default_target/name"), "cuda:0");
}

}  // namespace
}  // namespace kachel::detail::test
