// kachel tune. Its search runs here on the simulator, with a clock that the tests set.
#include "cli/tune.hpp"

#include <set>
#include <tuple>

#include "cli/command.hpp"
#include "cli/problem.hpp"
#include "runtime/cache.hpp"
#include "support/process.hpp"

namespace kachel::detail::test {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;

const std::string kProblem = " -m 5 -n 200 -k 1024 --b int4 --preshuffle";
const cli::ProblemOptions kOptions{.m = 5, .n = 200, .k = 1024, .b = Type::int4, .preshuffle = true};

class Search : public CommandTest {
 protected:
  /// The planner's choice takes a second, and every other candidate as long as `others` says.
  op::SearchResult search_with(const std::function<double(const std::string&)>& others) {
    const std::string planned = cli::rehearse(description_, target_.hardware()).steps.back().plan->config_text();
    const auto time = [&](const std::string& config, Replays /*replays*/) {
      timed_.insert(config);
      return config == planned ? 1 : others(config);
    };
    const auto show = [&](std::string_view step, std::size_t done, std::size_t all) {
      if (done == all) finished_steps_.emplace_back(step);
    };
    op::Workbench workbench(target_, description_.call, description_.workbench_options());
    return op::search(workbench, "", {.kernels = 2, .time = time, .show_progress = show});
  }

  Target& target_ = find_target("sim:sm90");
  cli::Description description_ = cli::describe_gemm(kOptions);
  std::multiset<std::string> timed_;
  std::vector<std::string> finished_steps_;
};

TEST_F(Search, TheFastestWinsAndLaterCallsRunIt) {
  std::map<std::string, double> times;
  const op::SearchResult result = search_with(
      [&](const std::string& config) { return times.try_emplace(config, times.size() == 1 ? 0.5 : 2).first->second; });
  ASSERT_TRUE(result.winner && result.planned);
  const std::string winner = result.winner.value_or(op::Timed{}).config;
  EXPECT_EQ(times.at(winner), 0.5);
  EXPECT_EQ(result.tried, times.size() + 1);
  EXPECT_TRUE(result.wrong.empty());
  EXPECT_THAT(finished_steps_, ElementsAre("compiling", "checking and timing", "racing the best"));

  // The kernels come along, so that they need not be compiled again.
  const fs::path cache = scratch("cache");
  fs::create_directory(cache);
  for (const fs::path& file : fs::directory_iterator(cache_folder().value_or(""))) {
    if (file.extension() == ".kachel") fs::create_symlink(fs::absolute(file), cache / file.filename());
  }
  const ScopedVariable variable("KACHEL_CACHE_DIR", cache.string());
  cli::Report report;
  cli::keep_result(report, 0, result);
  EXPECT_THAT(report.text(), AllOf(HasSubstr("2.00 times as fast as the planner's"), HasSubstr(winner)));
  EXPECT_FALSE(report.failure());

  const std::string later = "gemm -m 7 -n 200 -k 1024 --b int4 --preshuffle --target sim:sm90 --verify --json";
  const Outcome tuned = succeed(later);
  EXPECT_EQ(tuned.at("/plan/config"), winner);
  EXPECT_EQ(tuned.at("/plan/tuned"), "true");
  EXPECT_EQ(succeed("cache --json").at("/tuned/entries"), "1");
  EXPECT_EQ(succeed("cache --clear-tuned --json").at("/removed/entries"), "1");
  EXPECT_EQ(succeed(later).at("/plan/tuned"), "false");
}

TEST_F(Search, OneLuckyTimeOrALeadWithinTheNoiseDoesNotWin) {
  const op::SearchResult result =
      search_with([&](const std::string& config) { return timed_.count(config) <= 2 ? 0.1 : 0.995; });
  EXPECT_GT(result.tried, 2);
  EXPECT_EQ(result.winner.value_or(op::Timed{}).seconds, 1);
}

TEST(TunedProblems, AreEachLayerAtOneMForEachPlan) {
  std::vector<std::tuple<std::int64_t, std::int64_t, std::int64_t>> sizes;
  for (const cli::ProblemOptions& each : cli::problems_to_tune(
           {.problem = kOptions, .m = {{3, 20}, {1, 1}, {100, 100}}, .n = {64, 32, 64}, .k = {128}})) {
    sizes.emplace_back(each.m, each.n, each.k);
  }
  EXPECT_EQ(sizes.size(), 8);
  for (const std::int64_t m : {8, 16, 20, 100}) {
    for (const std::int64_t n : {32, 64}) EXPECT_THAT(sizes, Contains(std::tuple(m, n, 128)));
  }
}

class TuneFlags : public CommandTest {};

TEST_F(TuneFlags, ABadCallNamesTheValueAndTheFix) {
  expect_refusal("tune -n 8 -k 8", {"-m is required"});
  for (const std::string m : {"0", "1,", "8-4", "-3", "1-2-3", "1;2", "4294967296"}) {
    expect_refusal("tune -n 8 -k 8 --preshuffle -m " + m, {"-m is '" + m + "'", "such as 1-64,256"});
  }
  expect_refusal("tune -m 1 -n 8,0 -k 8", {"-n is '8,0'"});
  expect_refusal("tune -m 1 -n 8,16 -k 8,16,32", {"-n has 2 sizes and -k has 3"});
  expect_refusal("tune -m 1-4 -n 8 -k 8", {"-m has 1-4", "add --preshuffle"});
  expect_refusal("tune -m 1 -n 8 -k 8 --b int4", {"Add --preshuffle"});
  expect_refusal("tune -m 1 -n 8 -k 8 --batch 0", {"--batch is 0"});
  expect_refusal("tune" + kProblem + " --kernels 0", {"--kernels is '0'"});
  expect_refusal("tune" + kProblem + " --set pad_m=0", {"pad_m=0", "range of M"});
  expect_refusal("tune" + kProblem + " --target sim:sm90", {"'sim:sm90'", "Use a GPU"});
  environment_["CUDA_VISIBLE_DEVICES"] = "-1";
  environment_["KACHEL_HIP_LIBRARY"] = scratch("absent");
  expect_refusal("tune" + kProblem, {"no GPU"});
}

TEST_F(MockGpu, TuneStoresNoCandidateWhoseResultIsWrong) {
  environment_["KACHEL_CACHE_DIR"] = scratch("cache");
  const Outcome outcome = run("tune" + kProblem + " --kernels 1 --json");
  EXPECT_EQ(outcome.exit_code, 1);
  EXPECT_EQ(outcome.at("/results/0/winner"), "null");
  EXPECT_THAT(outcome.at("/results/0/wrong/0/reason"), HasSubstr("unwritten"));
  EXPECT_THAT(outcome.err, AllOf(HasSubstr("[1/1] M=5 N=200 K=1024: compiling 1/1\n"), HasSubstr("wrong result")));
  EXPECT_EQ(succeed("cache --json").at("/tuned/entries"), "0");
}

TEST_F(MockGpu, TuneRefusesBeforeItSearches) {
  expect_refusal("tune" + kProblem + " --set stages=99", {"fits no kernel"});
  write_file(scratch("file"), "");
  environment_["KACHEL_CACHE_DIR"] = scratch("file/cache");
  expect_refusal("tune" + kProblem, {"could not be stored", "Set KACHEL_CACHE_DIR"});
}

class TuneOnAGpu : public CommandTest {};

TEST_F(TuneOnAGpu, StoresWhatGemmThenRuns) {
  if (succeed("info --json").at("/gpus") == "[]") GTEST_SKIP() << "this needs a GPU";
  environment_["KACHEL_CACHE_DIR"] = scratch("cache");
  for (const std::string problem :
       {" -m 24 -n 2880 -k 2880 --b int4 --preshuffle", " -m 300 -n 512 -k 4096 --beta 1"}) {
    const Outcome tuned = succeed("tune --kernels 6 --json" + problem);
    EXPECT_LE(tuned.number("/results/0/winner/microseconds"), tuned.number("/results/0/planned/microseconds"));
    EXPECT_EQ(succeed("gemm --verify --json" + problem).at("/plan/config"), tuned.at("/results/0/winner/config"));
  }
}

TEST_F(TuneOnAGpu, StoresWhatRunThenTakesForAnyOperator) {
  if (succeed("info --json").at("/gpus") == "[]") GTEST_SKIP() << "this needs a GPU";
  environment_["KACHEL_CACHE_DIR"] = scratch("cache");
  for (const std::string call : {" grouped_linear --x bf16:96x1024 --w int4:8x512x1024 --offsets int32:8 --json",
                                 " softmax --x bf16:512x4096 --json"}) {
    const Outcome tuned = succeed("tune" + call + " --kernels 3");
    const Outcome later = succeed("run" + call);
    EXPECT_EQ(later.at("/launches/0/config"), tuned.at("/results/0/winner/config"));
    EXPECT_EQ(later.at("/launches/0/tuned"), "true");
  }
}

TEST_F(TuneFlags, AnOperatorNeedsAGpuAndAChoiceThatServesEveryM) {
  expect_refusal("tune softmax --x bf16:4x64 --target sim:sm90", {"'sim:sm90'", "Use a GPU"});
  expect_refusal("tune linear --x bf16:16x64 --w int4:64x64 --set pad_m=0", {"pad_m=0", "range of M"});
}

TEST_F(MockGpu, TuneChecksTheCandidatesOfExperts) {
  environment_["KACHEL_CACHE_DIR"] = scratch("cache");
  const Outcome outcome =
      run("tune grouped_linear --x bf16:9x128 --w bf16:2x64x128 --offsets int32:2 --kernels 1 --json");
  EXPECT_EQ(outcome.exit_code, 1);
  EXPECT_EQ(outcome.at("/operator"), "grouped_linear");
  EXPECT_EQ(outcome.at("/results/0/winner"), "null");
  EXPECT_THAT(outcome.at("/results/0/wrong/0/reason"), HasSubstr("unwritten"));
  EXPECT_EQ(succeed("cache --json").at("/tuned/entries"), "0");
}

class ScaleType : public CommandTest {};

TEST_F(ScaleType, IsPlannedForAsInACheckpoint) {
  const std::string call = "gemm -m 5 -n 72 -k 400 --b int4 --preshuffle --target sim:sm90 --verify --json";
  EXPECT_THAT(succeed(call + " --scale-type fp16").at("/plan/config"), testing::Not(HasSubstr("scaling=early")));
  succeed(call + " --scale-type fp16 --set unstable.scaling=fine");
  expect_refusal("gemm -m 5 -n 72 -k 400 --b int4 --preshuffle --late-scales --set unstable.scaling=fine",
                 {"unstable.scaling is fine, but", "need a later way"});
  EXPECT_THAT(succeed(call + " --scale-type fp16 --a fp16").at("/plan/config"), HasSubstr("scaling=early"));
  EXPECT_THAT(succeed(call + " --scale-type fp16 --a fp16 --late-scales").at("/plan/config"),
              HasSubstr("scaling=late"));
  expect_refusal("gemm -m 1 -n 8 -k 32 --b mxfp4 --preshuffle --scale-type fp32", {"--scale-type is fp32", "mxfp4"});
  expect_refusal("gemm -m 1 -n 8 -k 32 --scale-type fp32", {"--scale-type", "Add --preshuffle"});
}

}  // namespace
}  // namespace kachel::detail::test
