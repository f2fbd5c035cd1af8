#include "support/process.hpp"

#include <sys/wait.h>
#include <unistd.h>

#include <iostream>

namespace kachel::detail::test {
namespace {

/// GoogleTest prints nothing in a death test's process, but shows the parent what that wrote to stderr.
[[noreturn]] void run_and_exit(const std::function<void()>& body) {
  body();
  const testing::TestResult& result = *testing::UnitTest::GetInstance()->current_test_info()->result();
  for (int i = 0; i < result.total_part_count(); ++i) std::cerr << result.GetTestPartResult(i);
  std::exit(result.Failed() ? 1 : 0);
}

}  // namespace

void in_new_process(const std::function<void()>& body) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");  // which starts the program anew, where the default only forks
  EXPECT_EXIT(run_and_exit(body), testing::ExitedWithCode(0), "");
}

pid_t start_child(const std::function<bool()>& body) {
  const pid_t child = fork();
  if (child != 0) return child;
  alarm(120);
  _exit(body() ? 0 : 1);
}

int status_of(pid_t child) {
  int status = -1;
  waitpid(child, &status, 0);
  return status;
}

std::string stderr_of(const std::function<void()>& body) {
  testing::internal::CaptureStderr();
  EXPECT_NO_THROW(body());
  return testing::internal::GetCapturedStderr();
}

}  // namespace kachel::detail::test
