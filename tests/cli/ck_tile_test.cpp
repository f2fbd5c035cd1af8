// The flags of CK Tile's GEMM example, and the commands and configs of docs/ck-tile.md.
#include <fmt/format.h>

#include <sstream>

#include "cli/command.hpp"

namespace kachel::detail::test {
namespace {

using testing::HasSubstr;

std::string manual() { return read_file(KACHEL_SOURCE_DIR "/docs/ck-tile.md").value(); }

/// Each text of the page that starts with `start`, up to the next backquote.
std::vector<std::string> quoted_after(const std::string& start) {
  const std::string page = manual();
  std::vector<std::string> found;
  for (std::size_t at = page.find(start); at != std::string::npos; at = page.find(start, at + 1)) {
    const std::size_t first = at + start.size();
    found.push_back(page.substr(first, page.find('`', first) - first));
  }
  return found;
}

class CkFlags : public CommandTest {};

TEST_F(CkFlags, TheManualsCommandRunsAtASmallerSize) {
  const std::vector<std::string> commands = quoted_after("kachel gemm -m=3840 -n=4096 -k=2048");
  ASSERT_EQ(commands.size(), 1);
  std::string flags = commands.front();
  std::erase(flags, '\\');
  const Outcome outcome = succeed("gemm --json -m=40 -n=48 -k=64" + flags);
  EXPECT_EQ(outcome.at("/verify/passed"), "true");
  EXPECT_EQ(outcome.at("/plan"),
            succeed("gemm --json -m 40 -n 48 -k 64 --a fp16 --set split_k=1,persistent=0").at("/plan"));
}

TEST_F(CkFlags, DescribeTheSameProblemAsKachelsOwn) {
  const auto problem = [this](const std::string& flags) { return succeed("gemm --json " + flags).at("/problem"); };
  EXPECT_EQ(problem("-m=0 -n=5 -k=7 -a_layout=C -b_layout=R -stride_a=1 -stride_b=8 -stride_c=9 -prec=bf8"),
            problem("-m 0 -n 5 -k 7 --layout crr --stride-a 1 --stride-b 8 --stride-c 9 --a bf8 --c fp16"));
  EXPECT_EQ(problem("-m=0 -n=5 -k=7 -c_layout=C -prec=int8"), problem("-m 0 -n 5 -k 7 --layout rcc --a int8"));
}

TEST_F(CkFlags, TheExamplesDefaultsFillInWhatNoFlagSets) {
  const auto problem = [this](const std::string& flags) {
    return succeed("gemm --json --batch 0 " + flags).at("/problem");
  };
  EXPECT_EQ(problem("-v=0"), problem("-m 3840 -n 4096 -k 2048 --a fp16"));
  EXPECT_EQ(problem("-k=9 -m 2 --a fp32 --layout ccc"), problem("-m 2 -n 4096 -k 9 --a fp32 --layout ccc"));
}

TEST_F(CkFlags, VerifyUnlessVIs0) {
  EXPECT_EQ(succeed("gemm --json -m=0 -n=0 -v=0").at("/verify"), "null");
  for (const std::string flag : {"-v=1", "-v=2", ""}) {
    EXPECT_EQ(succeed("gemm --json -m=0 -n=0 " + flag).at("/verify/passed"), "true");
  }
}

TEST_F(CkFlags, SplitKAndPersistentPinThePlan) {
  const std::string call = "gemm --json --target sim:sm90 -m=40 -n=48 -k=1024 ";
  EXPECT_THAT(succeed(call + "-split_k=3").at("/plan/config"), HasSubstr("split_k=3"));
  EXPECT_THAT(succeed(call + "-persistent=1").at("/plan/config"), HasSubstr("persistent=1"));
}

TEST_F(CkFlags, SplitKGoesThroughTheWorkspaceWhereNoClusterCanSumIt) {
  for (const std::string flags : {"--target sim:sm90 -split_k=9", "--target sim:sm80 -split_k=2"}) {
    const Outcome outcome = succeed("gemm --json -m=40 -n=48 -k=1024 " + flags);
    EXPECT_THAT(outcome.at("/plan/config"), HasSubstr("unstable.stream_k=1"));
    EXPECT_EQ(outcome.at("/verify/passed"), "true");
  }
}

TEST_F(CkFlags, ABadValueIsNamedAsTyped) {
  for (const std::string word : {"-m=-1", "-n=", "-k=1e3", "-a_layout=r", "-b_layout=T", "-c_layout=RR", "-stride_a=-1",
                                 "-stride_b=x", "-stride_c=1.5", "-prec=fp64", "-prec=pk_int4_t", "-split_k=0",
                                 "-persistent=2", "-v=3", "-warmup=-1", "-repeat=0", "-repeat=100001"}) {
    const std::size_t equals = word.find('=');
    expect_refusal("gemm " + word, {"kachel: " + word.substr(0, equals) + " is '" + word.substr(equals + 1) + "'"});
  }
}

TEST_F(CkFlags, AConflictIsNamedAsTyped) {
  const std::string call = "gemm --target sim:sm90 -m=8 -n=8 -k=512 ";
  expect_refusal(call + "-stride_b=511", {"-stride_b is 511", "a column of B has 512"});
  expect_refusal(call + "-split_k=1025", {"-split_k=1025", "up to 1024"});
  expect_refusal(call + "-split_k=2 -persistent=1", {"-split_k=2 -persistent=1"});
  expect_refusal(call + "-split_k=2 --set split_k=2", {"-split_k=2", "twice"});
  expect_refusal(call + "-prec=bf16 --a fp16", {"-prec=bf16 and --a"});
  expect_refusal(call + "-b_layout=R --preshuffle", {"-b_layout is 'R'", "--preshuffle"});
  expect_refusal(call + "-prec=fp32 --preshuffle", {"-prec is 'fp32'", "--preshuffle"});
  expect_refusal(call + "-m=8", {"-m is given twice"});
  expect_refusal(call + "-prec fp16", {"Write -prec=VALUE"});
  expect_refusal(call + "-timer=gpu", {"-timer is not a flag", "-warmup -repeat"});
}

class CkManual : public CommandTest {
 protected:
  void expect_each_runs(const std::string& flags, std::size_t fewest) const {
    const std::vector<std::string> configs = quoted_after("`" + flags + " ");
    EXPECT_GE(configs.size(), fewest);
    for (const std::string& config : configs) {
      const Outcome outcome = succeed("gemm -m 128 -n 128 -k 512 --target sim:sm90 --verify --json " + flags, {config});
      const std::string plan = fmt::format(",{},", outcome.at("/plan/config"));
      std::istringstream fields(config);
      for (std::string field; std::getline(fields, field, ',');) {
        EXPECT_THAT(plan, HasSubstr(fmt::format(",{},", field)));
      }
    }
  }
};

TEST_F(CkManual, EveryConfigForMatmulRuns) { expect_each_runs("--set", 4); }

TEST_F(CkManual, EveryConfigForAPackedWeightRuns) { expect_each_runs("--preshuffle --set", 1); }

TEST_F(CkManual, TheSparseConfigRuns) { expect_each_runs("--preshuffle --sparse --set", 1); }

TEST_F(CkManual, SparsityNeedsASparseWeight) { expect_refusal("gemm -m 8 -n 8 -k 8 --set sparse=1", {"sparse is 1"}); }

}  // namespace
}  // namespace kachel::detail::test
