#include "base/interrupt.hpp"

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <ctime>
#include <future>
#include <thread>
#include <utility>
#include <vector>

#include "base/once.hpp"
#include "base/thread_id.hpp"

namespace kachel::detail {
namespace {

constexpr std::chrono::milliseconds kBetweenHooks{50};
constexpr std::chrono::microseconds kShortestSleep{50};
constexpr std::chrono::microseconds kLongestSleep{4000};

struct ThreadState {
  const std::atomic<bool>* stop = nullptr;
  std::chrono::nanoseconds next_hook{0};
  bool in_hook = false;
};

std::atomic<void (*)()> installed_hook = nullptr;
thread_local ThreadState this_thread;

/// It is exact to a few milliseconds, and several times as quick to read as steady_clock.
std::chrono::nanoseconds coarse_time() {
  timespec now = {};
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  return std::chrono::seconds(now.tv_sec) + std::chrono::nanoseconds(now.tv_nsec);
}

void run_hook(void (*hook)()) {
  struct Running {
    bool outer = std::exchange(this_thread.in_hook, true);
    ~Running() { this_thread.in_hook = outer; }
  } const running;
  hook();
}

struct Abandoned {
  pid_t process;
  std::shared_future<void> end;
};

/// Only use it under a ProcessLock.
std::vector<Abandoned>& abandoned() {
  static auto& list = *new std::vector<Abandoned>;
  return list;
}

/// A forked child has its parent's list, but none of those threads.
void await_abandoned() {
  std::vector<Abandoned> list;
  {
    const ProcessLock lock;
    list.swap(abandoned());
  }
  for (const Abandoned& work : list) {
    if (work.process == getpid()) work.end.wait();
  }
}

void abandon(const std::shared_future<void>& end) {
  {
    const ProcessLock lock;
    abandoned().push_back({getpid(), end});
  }
  // Handlers run in reverse order, so this one comes before the destructors of what the work has set up so far.
  std::atexit(await_abandoned);
}

}  // namespace

void set_interrupt_hook(void (*hook)()) { installed_hook = hook; }

void check_interrupt() {
  ThreadState& state = this_thread;
  if (state.stop != nullptr && state.stop->load(std::memory_order_relaxed)) throw Interrupted();
  const auto hook = installed_hook.load(std::memory_order_relaxed);
  if (hook == nullptr) return;
  const auto now = coarse_time();
  if (now < state.next_hook) return;
  state.next_hook = now + kBetweenHooks;
  if (thread_id() == getpid()) run_hook(hook);
}

bool is_in_interrupt_hook() { return this_thread.in_hook; }

void wait_until(const std::function<bool()>& is_done) {
  for (auto sleep = kShortestSleep; !is_done(); sleep = std::min(2 * sleep, kLongestSleep)) {
    check_interrupt();
    std::this_thread::sleep_for(sleep);
  }
}

void run_or_abandon(std::function<void()> work) {
  if (installed_hook == nullptr) return work();
  std::packaged_task<void()> task(std::move(work));
  const std::shared_future<void> end = task.get_future();
  std::thread(std::move(task)).detach();
  try {
    while (end.wait_for(kBetweenHooks) != std::future_status::ready) check_interrupt();
  } catch (...) {
    abandon(end);
    throw;
  }
  end.get();
}

StopScope::StopScope(const std::atomic<bool>& flag) : outer_(std::exchange(this_thread.stop, &flag)) {}

StopScope::~StopScope() { this_thread.stop = outer_; }

}  // namespace kachel::detail
