#include "cli/signals.hpp"

#include <atomic>
#include <csignal>
#include <ctime>

#include "base/interrupt.hpp"

namespace kachel::detail::cli {
namespace {

constexpr itimerspec kHalfASecond = {.it_interval = {}, .it_value = {.tv_sec = 0, .tv_nsec = 500'000'000}};

std::atomic<bool> interrupted = false;
timer_t second_signal;

void note_signal(int /*signal*/) {
  interrupted = true;
  timer_settime(second_signal, 0, &kHalfASecond, nullptr);
}

}  // namespace

void unwind_on_sigint() {
  struct sigaction action = {};
  sigaction(SIGINT, nullptr, &action);
  if (action.sa_handler == SIG_IGN) return;  // A shell starts its background jobs like this.
  sigevent event = {};
  event.sigev_notify = SIGEV_SIGNAL;
  event.sigev_signo = SIGINT;
  if (timer_create(CLOCK_MONOTONIC, &event, &second_signal) != 0) return;
  set_interrupt_hook([] {
    if (interrupted) throw Interrupted();
  });
  action.sa_handler = note_signal;
  action.sa_flags = static_cast<int>(SA_RESETHAND | SA_RESTART);
  sigaction(SIGINT, &action, nullptr);
}

void end_if_interrupted() {
  if (interrupted) std::raise(SIGINT);
}

}  // namespace kachel::detail::cli
