// kachel compile, cache and info.
#include "cli/command.hpp"

namespace kachel::detail::test {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::ContainsRegex;
using testing::EndsWith;
using testing::HasSubstr;
using testing::StartsWith;

const std::string kProblem = " -m 5 -n 200 -k 392 --b int4 --preshuffle";
const std::string kCompile = "compile" + kProblem + " --arch sm_90a";

class Compile : public CommandTest {
 protected:
  void SetUp() override {
    if (program_.empty() || !has_nvrtc()) GTEST_SKIP() << "this needs the command and NVRTC";
  }
};

TEST_F(Compile, WritesTheCubinUnderAnAwkwardName) {
  const std::string name = "a b;$(c) \"d\" <e>\n{}%s";
  const Outcome outcome = succeed(kCompile + " --json -o", {scratch(name + "\xff")});
  const std::string cubin = read_file(scratch(name + "\xff")).value_or("");
  EXPECT_THAT(cubin, AllOf(StartsWith("\177ELF"), HasSubstr(outcome.at("/kernel/name"))));
  EXPECT_EQ(outcome.at("/kernel/bytes"), std::to_string(cubin.size()));
  EXPECT_THAT(outcome.at("/output"), EndsWith(name + "\uFFFD"));
  EXPECT_GT(outcome.number("/kernel/registers"), 0);
  EXPECT_EQ(outcome.at("/kernel/notes"), "[]");
  EXPECT_EQ(succeed(kCompile + " --json").at("/kernel/from_cache"), "true");
}

TEST_F(Compile, PrintsThePlanAndTheResources) {
  const std::string text = succeed(kCompile).out;
  for (const char* line : {"plan +tile=", "[0-9]+ bytes of shared memory", "[0-9]+ registers, [0-9]+ bytes spilled",
                           "stack frame of [0-9]+", "notes +none", "compiled +in [0-9.]+ s"}) {
    EXPECT_THAT(text, ContainsRegex(line));
  }
}

TEST_F(Compile, PlansAsGemmDoes) {
  const std::string problem = kProblem + " --group-size 48 --c fp32 --json";
  EXPECT_EQ(succeed("compile --arch sm_80" + problem).at("/plan"),
            succeed("gemm --verify --target sim:sm80" + problem).at("/plan"));
}

TEST_F(Compile, PlansScaledActivationsAsGemmDoes) {
  const std::string problem = " -m 5 -n 72 -k 400 --preshuffle --a fp8 --a-group-size 128 --group-size 32x128 --json";
  EXPECT_EQ(succeed("compile --arch sm_90a" + problem).at("/plan"),
            succeed("gemm --target sim:sm90" + problem).at("/plan"));
}

TEST_F(Compile, PlansMatmulAsGemmDoes) {
  const std::string problem = " -m 37 -n 50 -k 141 --a int8 --layout crc --json";
  const Outcome compiled = succeed("compile --arch sm_90a" + problem);
  EXPECT_THAT(compiled.at("/plan/config"), HasSubstr("preshuffle=0"));
  EXPECT_EQ(compiled.at("/plan"), succeed("gemm --target sim:sm90" + problem).at("/plan"));
}

TEST_F(Compile, RefusesAFileThatCannotBeWritten) {
  const Outcome outcome = run(kCompile + " -o", {scratch("absent/gemm.cubin")});
  EXPECT_EQ(outcome.exit_code, 2);
  EXPECT_THAT(outcome.err, HasSubstr("absent/gemm.cubin', which cannot be written"));
}

TEST_F(Compile, RefusesAnArchitectureThatNvrtcLacks) {
  expect_refusal("compile" + kProblem + " --arch sm_999", {"'sm_999'", "sm_90a"});
}

class CompileFlags : public CommandTest {};

TEST_F(CompileFlags, ABadCallNamesTheValueAndTheFix) {
  expect_refusal("compile" + kProblem, {"--arch is required"});
  expect_refusal("compile -m 1 -n 1 -k 1 --b int4 --arch sm_80", {"Add --preshuffle"});
  expect_refusal("compile" + kProblem + " --arch sm_75", {"'sm_75'", "sm_80"});
  expect_refusal("compile" + kProblem + " --arch sm_90", {"Use --arch sm_90a"});
  expect_refusal("compile" + kProblem + " --arch gfx90a", {"'gfx90a'", "gfx950"});
  environment_["KACHEL_HIP_COMPILER"] = scratch("absent");
  expect_refusal("compile" + kProblem + " --arch gfx950", {"apt-get install clang-22 lld-22"});
}

TEST_F(CompileFlags, APlanMustFitTheChipsSharedMemory) {
  environment_["KACHEL_NVRTC"] = scratch("absent.so");  // which ends a call that gets past the planner
  const std::string call = "compile" + kProblem + " --set tile=64x64x128,stages=8 --arch ";
  expect_refusal(call + "sm_80", {"no NVRTC", "Install the CUDA toolkit"});
  expect_refusal(call + "sm_86", {"fits no kernel"});
}

class Cache : public CommandTest {};

TEST_F(Cache, CountsAndClearsOnlyKernels) {
  const fs::path folder = scratch("it's a \"cache\";\xfe");
  environment_["KACHEL_CACHE_DIR"] = folder;
  EXPECT_THAT(succeed("cache").out, AllOf(HasSubstr(folder.string()), HasSubstr("0 entries, 0 bytes")));

  write_file(folder / (std::string(64, 'a') + ".kachel"), std::string(1536, 'x'));
  write_file(folder / "notes.txt", "mine");
  EXPECT_THAT(succeed("cache").out, HasSubstr("1 entry, 1.5 KiB"));
  EXPECT_THAT(succeed("cache --json").at("/folder"), EndsWith("it's a \"cache\";\uFFFD"));
  EXPECT_EQ(succeed("info --json").at("/cache/bytes"), "1536");

  const Outcome cleared = succeed("cache --clear --json");
  EXPECT_EQ(cleared.at("/removed"), R"({"bytes":1536,"entries":1})");
  EXPECT_EQ(cleared.at("/entries"), "0");
  EXPECT_TRUE(fs::exists(folder / "notes.txt"));
}

TEST_F(Cache, SaysWhenThereIsNoFolder) {
  for (const char* name : {"KACHEL_CACHE_DIR", "XDG_CACHE_HOME", "HOME"}) environment_[name] = "";
  EXPECT_THAT(succeed("cache --clear").out, HasSubstr("Set KACHEL_CACHE_DIR"));
  EXPECT_EQ(succeed("cache --json").at("/folder"), "null");
}

class Info : public CommandTest {};

TEST_F(Info, TellsWhatThisMachineHas) {
  const Outcome outcome = succeed("info --json");
  EXPECT_EQ(outcome.at("/version"), KACHEL_VERSION);
  EXPECT_EQ(outcome.at("/host_compiler/problem"), "null");
  EXPECT_TRUE(fs::exists(outcome.at("/host_compiler/command/0")));
  EXPECT_EQ(outcome.at("/gpus") != "[]",
            outcome.at("/driver/problem") == "null" || outcome.at("/hip_runtime/problem") == "null");
  EXPECT_EQ(outcome.err, "");
}

TEST_F(Info, ListsAmdsGpusAndSaysHowFarTheyAreProved) {
  environment_["CUDA_VISIBLE_DEVICES"] = "-1";
  environment_["KACHEL_HIP_LIBRARY"] = KACHEL_MOCK_HIP;
  EXPECT_THAT(
      succeed("info").out,
      AllOf(HasSubstr("gfx942, gfx950, gfx1201: compiled and simulated, not yet run on AMD hardware"),
            HasSubstr("sim:gfx1201"), HasSubstr("AMD compiler"), ContainsRegex("HIP runtime +6.4"),
            HasSubstr("hip:1: Mock Radeon"), HasSubstr("is a gfx1036"), ContainsRegex("default target +hip:0")));
}

TEST_F(Info, SaysHowToGetWhatIsMissing) {
  environment_["CUDA_VISIBLE_DEVICES"] = "-1";
  environment_["KACHEL_NVRTC"] = scratch("absent\xff.so");
  for (const char* name : {"KACHEL_CXX", "KACHEL_HIP_COMPILER", "KACHEL_HIP_LIBRARY"})
    environment_[name] = scratch("absent");
  environment_["KACHEL_TARGET"] = "sim:sm80";
  EXPECT_THAT(succeed("info").out, AllOf(HasSubstr("no GPU"), HasSubstr("Install the CUDA toolkit"),
                                         HasSubstr("apt-get install g++"), ContainsRegex("default target +sim:sm80")));
  const Outcome outcome = succeed("info --json");
  EXPECT_THAT(outcome.at("/driver/problem"), HasSubstr("driver 525"));
  EXPECT_THAT(outcome.at("/nvrtc/problem"), HasSubstr("no NVRTC"));
  EXPECT_THAT(outcome.at("/host_compiler/problem"), HasSubstr("KACHEL_CXX"));
  EXPECT_THAT(outcome.at("/hip_compiler/problem"), HasSubstr("clang-22"));
  EXPECT_THAT(outcome.at("/hip_runtime/problem"), HasSubstr("not installed"));
  expect_refusal("gemm" + kProblem + " --target hip", {"no AMD GPU", "ROCm"});
  expect_refusal("gemm" + kProblem + " --target hip:0 --check", {"--check needs the simulator"});
}

}  // namespace
}  // namespace kachel::detail::test
