// What the library's threads do when the process forks or is interrupted.
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <filesystem>
#include <future>
#include <latch>
#include <thread>
#include <vector>

#include "base/files.hpp"
#include "base/interrupt.hpp"
#include "base/once.hpp"
#include "base/parallel.hpp"
#include "base/process.hpp"
#include "runtime/kernels.hpp"
#include "support/process.hpp"
#include "support/target.hpp"

namespace kachel::detail::test {
namespace {

void run_until_interrupted() {
  wait_until([] { return false; });
}

TEST(InParallel, VisitsEachIndexOnce) {
  std::vector<std::atomic<int>> visits(1000);
  in_parallel(visits.size(), [&](std::size_t i) { ++visits[i]; });
  for (const auto& count : visits) EXPECT_EQ(count, 1);
  in_parallel(0, [](std::size_t) { ADD_FAILURE(); });
}

TEST(InParallel, EndsTheOtherCallsOnTheFirstFailure) {
  std::atomic<std::size_t> started = 0;
  const auto body = [&](std::size_t) {
    if (++started == parallel_workers()) throw Error("the first");
    in_parallel(1, [](std::size_t) { run_until_interrupted(); });
  };
  EXPECT_THAT([&] { in_parallel(100000, body); }, throws_with<Error>("the first"));
  EXPECT_EQ(started, parallel_workers());
}

TEST(Fork, TheChildMakesWhatAnotherThreadWasMaking) {
  static Memo<int, int> memo;
  std::latch making(1);
  std::latch forked(1);
  const std::jthread maker([&] {
    memo.get(0, [&] {
      making.count_down();
      forked.wait();
      return 1;
    });
  });
  making.wait();
  const pid_t child = start_child([] { return memo.get(0, [] { return 2; }) == 2; });
  forked.count_down();
  EXPECT_EQ(status_of(child), 0);
  EXPECT_EQ(memo.get(0, [] { return 3; }), 1);
}

TEST(Fork, WaitsForTheLock) {
  std::latch locked(1);
  bool whole = true;
  const std::jthread holder([&] {
    const ProcessLock lock;
    whole = false;
    locked.count_down();
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    whole = true;
  });
  locked.wait();
  EXPECT_EQ(status_of(start_child([&] {
              const ProcessLock lock;
              return whole;
            })),
            0);
}

/// The hook runs `action` on each check that reaches it.
class Interrupt : public testing::Test {
 protected:
  void SetUp() override {
    action = [] { throw Interrupted(); };
    set_interrupt_hook([] { action(); });
  }

  void TearDown() override { set_interrupt_hook(nullptr); }

  static inline std::function<void()> action;
};

TEST_F(Interrupt, ReachesTheWorkersOfALoop) {
  EXPECT_THROW(in_parallel(100, [](std::size_t) { run_until_interrupted(); }), Interrupted);
}

TEST_F(Interrupt, EndsAProgramAndWhatItStarted) {
  const TemporaryFolder folder;
  const std::filesystem::path note = folder.path() / "pid";
  action = [&] {
    if (read_file(note).value_or("").ends_with('\n')) throw Interrupted();
  };
  EXPECT_THROW(run_process({"/bin/sh", "-c", R"(sleep 1000 & echo $! > "$0"; wait)", note}), Interrupted);
  action = [] {};
  // The orphan may stay as a zombie, which has no program any more.
  const std::string program = "/proc/" + std::to_string(std::stoi(read_file(note).value())) + "/exe";
  int polls = 0;
  wait_until([&] { return !std::filesystem::exists(program) || ++polls > 10000; });
  EXPECT_FALSE(std::filesystem::exists(program));
}

TEST_F(Interrupt, LeavesWorkThatCannotCheckBehind) {
  std::promise<void> release;
  EXPECT_THROW(run_or_abandon([released = release.get_future().share()] { released.wait(); }), Interrupted);
  release.set_value();
  action = [] {};
  EXPECT_THAT([] { run_or_abandon([] { throw Error("its own"); }); }, throws_with<Error>("its own"));
}

TEST_F(Interrupt, TheHookMayAskForTheValueThatIsBeingMade) {
  static Once<int> once;
  bool asked = false;
  action = [&] { asked = once.get([] { return 1; }) == 1; };
  const auto make = [&] {
    wait_until([&] { return asked; });
    return 2;
  };
  EXPECT_EQ(once.get(make), 1);
}

TEST_F(Interrupt, EndsASimulationThatTheHookHasLaunchedTheSameKernelIn) {
  action = [] {};
  Target& target = find_target("sim:sm80");
  const Kernel& kernel =
      target.kernel(kernel_with("while (arguments.value == 0) arch::sync_threads(0, kThreads);\n"
                                "write(arguments.value);"));
  const DeviceArray<int> out(target, kThreads);
  const auto launch = [&](int value) {
    const Arguments arguments = {.out = out.data(), .value = value};
    kernel.launch({.threads = kThreads, .arguments = &arguments});
  };
  int hooks = 0;
  action = [&] {
    if (++hooks == 3) throw Interrupted();
    launch(hooks);
  };
  EXPECT_THROW(launch(0), Interrupted);
  EXPECT_THAT(out.download(), testing::Each(2));
}

}  // namespace
}  // namespace kachel::detail::test
