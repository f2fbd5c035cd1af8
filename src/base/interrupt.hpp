// Lets Ctrl-C end a long call. Code that can run for over a second calls check_interrupt() as it goes, and the program
// around the library, which owns the signals, installs a hook that throws.
#pragma once

#include <atomic>
#include <exception>
#include <functional>

namespace kachel::detail {

/// It is no Error, so that code which recovers from a failure lets it pass.
class Interrupted : public std::exception {
 public:
  const char* what() const noexcept override { return "interrupted"; }
};

/// The hook throws to end the call. It runs only on the main thread, at most 20 times a second, and may call the
/// library, as a signal handler in Python can.
void set_interrupt_hook(void (*hook)());

/// Throws what the hook throws, or Interrupted under a StopScope whose flag is set. It takes a few nanoseconds. Do not
/// call it under a ProcessLock, or on a simulated thread's stack.
void check_interrupt();

/// Whether the hook is running on this thread, above a call that will go on afterwards.
bool is_in_interrupt_hook();

/// Polls, and checks for an interruption in between. Unlike a condition variable, that has no state for fork() to copy.
void wait_until(const std::function<bool()>& is_done);

/// For work that cannot call check_interrupt(), such as NVRTC's. If this thread is interrupted, the work goes on in the
/// background, so it must own all that it uses, and exit() waits for it.
void run_or_abandon(std::function<void()> work);

/// While it lives, setting the flag interrupts this thread. That is how a worker ends with the thread that waits for
/// it.
class StopScope {
 public:
  explicit StopScope(const std::atomic<bool>& flag);
  StopScope(const StopScope&) = delete;
  StopScope& operator=(const StopScope&) = delete;
  ~StopScope();

 private:
  const std::atomic<bool>* outer_;
};

}  // namespace kachel::detail
