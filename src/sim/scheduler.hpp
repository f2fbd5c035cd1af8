// Runs the threads of one cluster in turn, and lets them wait for each other. It knows no instruction set.
//
// A warp runs until none of its lanes can, and then the first warp in the order that can run takes over. The order
// of warps and of lanes is ascending or descending, so that of two accesses with no barrier between them, each comes
// first in one of the two.
#pragma once

#include <cstdint>
#include <exception>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "kachel/core/base.hpp"
#include "sim/fiber.hpp"

namespace kachel::detail::sim {

using LaneMask = std::uint64_t;

/// The checker's number for a place in the kernel's source. 0 is none.
using Site = std::uint32_t;

/// What a thread that cannot run is waiting for.
struct Wait {
  enum class Kind : std::uint8_t { own_warp, block_barrier, cluster_barrier, mbarrier, registers };

  Kind kind = Kind::own_warp;
  std::string_view instruction;
  u32 barrier = 0;  ///< its id or its address
};

struct Warp;

struct Thread {
  Fiber* fiber = nullptr;
  Warp* warp = nullptr;
  std::size_t id = 0;  ///< in the cluster
  int index = 0;       ///< in the block
  LaneMask bit = 0;
  Wait wait;
  void* operands = nullptr;  ///< of the instruction at which it meets its warp
  Site site = 0;             ///< of its latest instruction
};

struct Warp {
  std::span<Thread> lanes;
  std::size_t id = 0;    ///< in the cluster
  std::size_t rank = 0;  ///< of its block
  int index = 0;         ///< in the block
  LaneMask alive = 0;
  LaneMask runnable = 0;
  LaneMask idle = 0;     ///< could run, but let all others go first
  LaneMask meeting = 0;  ///< have reached `instruction`, and wait for the other lanes
  std::string_view instruction;
  bool needs_leader = false;
};

/// What the scheduler runs.
class Program {
 public:
  Program() = default;
  Program(const Program&) = delete;
  Program(Program&&) = delete;
  Program& operator=(const Program&) = delete;
  Program& operator=(Program&&) = delete;
  virtual ~Program() = default;

  /// The whole life of the current thread.
  virtual void run_thread() = 0;
  /// Called when no thread can run. Finishes an operation that one waits for, or returns false if there is none.
  virtual bool finish_awaited_operation() = 0;
  virtual std::string describe_wait(const Thread& thread) const = 0;
  /// The source lines of the thread's latest instruction, or nothing.
  virtual std::string describe_site(const Thread& thread) const = 0;
};

class Scheduler {
 public:
  enum class Order : std::uint8_t { ascending, descending };

  Scheduler(Program& program, int blocks, int threads_per_block, int lanes, Order order);

  /// Runs every thread to its end. Throws Finding for a deadlock, or for the first Fault that a thread throws.
  void run(std::int64_t first_block);

  Thread& current() const { return *current_; }
  std::int64_t current_block() const { return block_of(*current_->warp); }
  std::size_t thread_count() const { return threads_.size(); }
  std::size_t warp_count() const { return warps_.size(); }
  std::size_t block_count() const { return warps_.back().rank + 1; }
  const Thread& thread(std::size_t id) const { return threads_[id]; }
  const Warp& warp(std::size_t id) const { return warps_[id]; }
  /// The index in the grid of this cluster's block with that rank.
  std::int64_t block_at(std::size_t rank) const { return first_block_ + static_cast<std::int64_t>(rank); }
  /// Such as "block 1, thread 7".
  std::string name_of(const Thread& thread) const;

  /// Waits for all lanes of this warp that have not ended. Returns true in the lane that goes on first, the leader,
  /// which can then execute the instruction for all of them through Thread::operands.
  bool meet_warp(std::string_view instruction, void* operands = nullptr) {
    Warp& warp = *current_->warp;
    wait_for_warp(instruction, operands);
    return std::exchange(warp.needs_leader, false);
  }

  /// Stops these lanes of this warp, the caller among them, until they are woken.
  void sleep(LaneMask lanes, const Wait& wait);
  static void wake(Warp& warp, LaneMask lanes) { warp.runnable |= lanes; }

  /// Stops these lanes of this warp, the caller among them, until no other thread can run.
  void let_others_run(LaneMask lanes);

  /// Goes on with `next`, or else with the first warp in the order that can run.
  void yield(Warp* next = nullptr);

 private:
  static void enter_thread(void* scheduler);
  void wait_for_warp(std::string_view instruction, void* operands);
  void run_current_thread() noexcept;
  void end_current_thread();
  void switch_lane();
  Thread& first_runnable_lane(const Warp& warp) const;
  Warp* first_warp_with(LaneMask Warp::* lanes);
  Warp* choose_warp();
  std::int64_t block_of(const Warp& warp) const { return block_at(warp.rank); }
  std::string describe_waits(const Warp& warp) const;
  [[noreturn]] void report_deadlock() const;
  [[noreturn]] void report_fault() const;

  Program* program_;
  Order order_;
  std::vector<Thread> threads_;
  std::vector<Warp> warps_;
  FiberLoan fibers_;
  Context host_;
  Thread* current_ = nullptr;
  Warp* next_ = nullptr;
  std::int64_t first_block_ = 0;
  std::exception_ptr fault_;
};

}  // namespace kachel::detail::sim
