// Stacks that take turns on one host thread.
#pragma once

#include <csetjmp>
#include <cstddef>
#include <memory>
#include <vector>

namespace kachel::detail::sim {

/// Where a stack that is not running will go on.
struct Context {
  std::jmp_buf registers = {};
};

/// Returns when something switches back to `from`.
void switch_context(Context& from, Context& to);

class Fiber {
 public:
  using Body = void (*)(void* argument);

  /// Fibers with different numbers start at different places in a page, and so use different sets of the cache.
  explicit Fiber(std::size_t number);
  Fiber(const Fiber&) = delete;
  Fiber(Fiber&&) = delete;
  Fiber& operator=(const Fiber&) = delete;
  Fiber& operator=(Fiber&&) = delete;
  ~Fiber();

  /// The next switch to this fiber calls `body`, which must not return. What the fiber was doing is dropped, and no
  /// destructor on its stack runs.
  void restart(Body body, void* argument);

  Context& context() { return context_; }

 private:
  static void enter();

  void* mapping_ = nullptr;
  Body body_ = nullptr;
  void* argument_ = nullptr;
  Context start_;
  Context context_;
};

/// Borrows fibers from the process's pool, since making one takes several system calls.
class FiberLoan {
 public:
  explicit FiberLoan(std::size_t count);
  FiberLoan(const FiberLoan&) = delete;
  FiberLoan(FiberLoan&&) = delete;
  FiberLoan& operator=(const FiberLoan&) = delete;
  FiberLoan& operator=(FiberLoan&&) = delete;
  ~FiberLoan();

  Fiber& operator[](std::size_t index) const { return *fibers_[index]; }

 private:
  std::vector<std::unique_ptr<Fiber>> fibers_;
};

}  // namespace kachel::detail::sim
