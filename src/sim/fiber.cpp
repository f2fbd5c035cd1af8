// makecontext starts a fiber, but _setjmp and _longjmp switch between them, as swapcontext makes a system call.

// The fortified _longjmp aborts on a jump to another stack. This must come before any header.
#undef _FORTIFY_SOURCE

#include "sim/fiber.hpp"

#include <sys/mman.h>
#include <ucontext.h>

#include <cerrno>
#include <cstdlib>
#include <system_error>

#include "base/once.hpp"
#include "sim/fault.hpp"

namespace kachel::detail::sim {
namespace {

constexpr std::size_t kStackBytes = std::size_t{256} << 10;
// Many pages, so that a large frame does not step over it.
constexpr std::size_t kGuardBytes = std::size_t{64} << 10;
constexpr std::size_t kCacheLineBytes = 64;
constexpr std::size_t kLinesInPage = 64;

/// makecontext cannot pass a pointer to the function that it starts.
struct Birth {
  Fiber* fiber = nullptr;
  Context creator;
};

Birth& birth() {
  thread_local Birth state;
  return state;
}

/// Only use them under a ProcessLock. They are never destroyed: another thread may be in a launch when the process
/// exits.
std::vector<std::unique_ptr<Fiber>>& idle_fibers() {
  static auto& fibers = *new std::vector<std::unique_ptr<Fiber>>;
  return fibers;
}

[[noreturn]] void fail_to_map(int error) {
  fail("the simulator cannot map a stack for each GPU thread: {}", std::generic_category().message(error));
}

void* map_stack() {
  constexpr int kFlags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK;
  void* mapping = mmap(nullptr, kGuardBytes + kStackBytes, PROT_READ | PROT_WRITE, kFlags, -1, 0);
  if (mapping == MAP_FAILED) fail_to_map(errno);
  if (mprotect(mapping, kGuardBytes, PROT_NONE) != 0) {
    const int error = errno;
    munmap(mapping, kGuardBytes + kStackBytes);
    fail_to_map(error);
  }
  return mapping;
}

[[gnu::noinline]] void start_context(Context& from, const ucontext_t& to) {
  if (_setjmp(from.registers) == 0) setcontext(&to);
}

}  // namespace

void switch_context(Context& from, Context& to) {
  if (_setjmp(from.registers) == 0) _longjmp(to.registers, 1);
}

Fiber::Fiber(std::size_t number) : mapping_(map_stack()) {
  ucontext_t first{};
  getcontext(&first);
  first.uc_stack.ss_sp = static_cast<char*>(mapping_) + kGuardBytes;
  first.uc_stack.ss_size = kStackBytes - (number * 7 % kLinesInPage * kCacheLineBytes);
  first.uc_link = nullptr;
  makecontext(&first, &Fiber::enter, 0);
  birth().fiber = this;
  start_context(birth().creator, first);
}

Fiber::~Fiber() { munmap(mapping_, kGuardBytes + kStackBytes); }

// This frame stays at the top of the stack for good, so a restart is only a jump back into it.
void Fiber::enter() {
  Fiber* const volatile self = birth().fiber;
  if (_setjmp(self->start_.registers) == 0) _longjmp(birth().creator.registers, 1);
  self->body_(self->argument_);
  std::abort();
}

void Fiber::restart(Body body, void* argument) {
  body_ = body;
  argument_ = argument;
  context_ = start_;
}

FiberLoan::FiberLoan(std::size_t count) {
  fibers_.reserve(count);
  {
    const ProcessLock lock;
    for (auto& idle = idle_fibers(); fibers_.size() < count && !idle.empty(); idle.pop_back()) {
      fibers_.push_back(std::move(idle.back()));
    }
  }
  while (fibers_.size() < count) fibers_.push_back(std::make_unique<Fiber>(fibers_.size()));
}

FiberLoan::~FiberLoan() {
  const ProcessLock lock;
  for (; !fibers_.empty(); fibers_.pop_back()) idle_fibers().push_back(std::move(fibers_.back()));
}

}  // namespace kachel::detail::sim
