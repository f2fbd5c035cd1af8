#include "base/parallel.hpp"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <exception>
#include <future>
#include <thread>
#include <vector>

#include "base/interrupt.hpp"

namespace kachel::detail {
namespace {

constexpr std::chrono::milliseconds kBetweenChecks{20};

class Loop {
 public:
  Loop(std::size_t count, const std::function<void(std::size_t)>& body) : count_(count), body_(body) {}

  void run() {
    std::vector<std::future<void>> workers(std::min(count_, parallel_workers()));
    stopping_on_failure([&] {
      for (auto& worker : workers) worker = std::async(std::launch::async, [this] { work(); });
      for (const auto& worker : workers) {
        while (worker.wait_for(kBetweenChecks) != std::future_status::ready) check_interrupt();
      }
    });
    workers.clear();  // This waits for them.
    if (failure_) std::rethrow_exception(failure_);
  }

 private:
  void work() {
    const StopScope scope(stop_);
    stopping_on_failure([this] {
      for (std::size_t i = next_++; i < count_ && !stop_; i = next_++) body_(i);
    });
  }

  template <class Action>
  void stopping_on_failure(const Action& action) {
    try {
      action();
    } catch (...) {
      if (!stop_.exchange(true)) failure_ = std::current_exception();
    }
  }

  std::size_t count_;
  const std::function<void(std::size_t)>& body_;
  std::atomic<std::size_t> next_ = 0;
  std::atomic<bool> stop_ = false;
  std::exception_ptr failure_;
};

}  // namespace

std::size_t parallel_workers() { return std::max(std::thread::hardware_concurrency(), 1U); }

void in_parallel(std::size_t count, const std::function<void(std::size_t)>& body) { Loop(count, body).run(); }

}  // namespace kachel::detail
