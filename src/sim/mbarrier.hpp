// Hopper's barrier in shared memory, which counts arrivals and bytes.
#pragma once

#include <string>
#include <vector>

#include "sim/check/order.hpp"
#include "sim/scheduler.hpp"

namespace kachel::detail::sim {

class Mbarrier {
 public:
  Mbarrier(u32 address, int arrivals, const Thread& initialiser);

  /// Returns a warp that the arrival woke, if any.
  Warp* arrive();
  void expect_bytes(int bytes);
  void deliver_bytes(int bytes);

  bool has_passed(int parity) const { return parity != parity_; }
  bool is_awaited() const { return !waiters_.empty(); }
  /// The end of the phase wakes the thread.
  void add_waiter(Thread& thread) { waiters_.push_back(&thread); }

  std::string describe() const;

  // For the checker.
  Signal& signal() { return signal_; }
  void fence_init(const Thread& thread) { init_fenced_ = init_fenced_ || &thread == initialiser_; }
  bool is_init_fenced() const { return init_fenced_; }

 private:
  Warp* end_phase_if_complete();

  u32 address_;
  int arrivals_;
  int missing_arrivals_;
  int missing_bytes_ = 0;  ///< negative when bytes come before they are expected
  int parity_ = 0;
  std::vector<Thread*> waiters_;
  Signal signal_;
  const Thread* initialiser_;
  bool init_fenced_ = false;
};

}  // namespace kachel::detail::sim
