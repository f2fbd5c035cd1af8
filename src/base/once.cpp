#include "base/once.hpp"

#include <pthread.h>
#include <unistd.h>

#include <mutex>

#include "base/interrupt.hpp"
#include "base/thread_id.hpp"

namespace kachel::detail {
namespace {

// A std::recursive_mutex would remember its owner's thread ID, which is another in the child.
std::mutex process_mutex;
thread_local int depth = 0;

void lock() {
  if (depth++ == 0) process_mutex.lock();
}

void unlock() {
  if (--depth == 0) process_mutex.unlock();
}

[[gnu::constructor]] void make_fork_wait_for_the_lock() { pthread_atfork(lock, unlock, unlock); }

constexpr int kThreadBits = 32;

std::uint64_t this_process_and_thread() {
  return static_cast<std::uint64_t>(getpid()) << kThreadBits | static_cast<std::uint32_t>(thread_id());
}

}  // namespace

ProcessLock::ProcessLock() { lock(); }

ProcessLock::~ProcessLock() { unlock(); }

/// A thread meets its own claim if the interrupt hook asks for the value that the interrupted call is making.
bool OncePointer::try_to_claim() {
  const std::uint64_t self = this_process_and_thread();
  std::uint64_t maker = maker_;
  const bool is_another_thread_here = maker != self && maker >> kThreadBits == self >> kThreadBits;
  return !is_another_thread_here && maker_.compare_exchange_strong(maker, self);
}

void* OncePointer::make_or_await(const std::function<void*()>& make) {
  wait_until([this] { return find() != nullptr || try_to_claim(); });
  if (void* value = find()) return value;
  try {
    void* first = nullptr;
    void* made = make();
    return value_.compare_exchange_strong(first, made) ? made : first;
  } catch (...) {
    maker_ = 0;
    throw;
  }
}

}  // namespace kachel::detail
