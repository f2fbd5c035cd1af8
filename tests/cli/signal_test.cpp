#include <csignal>
#include <filesystem>

#include "cli/command.hpp"

namespace kachel::detail::test {
namespace {

namespace fs = std::filesystem;

TEST_F(CommandTest, CtrlCEndsACompileAndLeavesNoFiles) {
  std::signal(SIGINT, SIG_DFL);  // A background job starts with it ignored.
  write_file(scratch("compiler"), "#!/bin/sh\n[ $1 = --version ] || { kill -INT $PPID; sleep 100; }\n");
  fs::permissions(scratch("compiler"), fs::perms::owner_all);
  fs::create_directory(scratch("temporary"));
  environment_["KACHEL_CXX"] = scratch("compiler");
  environment_["TMPDIR"] = scratch("temporary");
  const Outcome outcome = run("gemm -m 8 -n 8 -k 8 --target sim:sm80");
  EXPECT_EQ(outcome.exit_code, -1);
  EXPECT_EQ(outcome.out + outcome.err, "");
  EXPECT_TRUE(fs::is_empty(scratch("temporary")));
}

}  // namespace
}  // namespace kachel::detail::test
