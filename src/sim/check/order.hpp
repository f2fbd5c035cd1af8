// Which accesses happen before which, by the barriers and waits alone, and not by the order in which threads ran.
//
// These are vector clocks. A slot is a thread, a warp, a thread's copies, or a barrier at which a copy engine reports.
// What a thread knows is a snapshot that it shares with others, and besides that its own past and its warp's up to
// their last meeting. So the most frequent event, a meeting, costs next to nothing.
#pragma once

#include <array>
#include <cstdint>
#include <limits>
#include <memory>
#include <span>
#include <vector>

#include "sim/scheduler.hpp"

namespace kachel::detail::sim {

using Time = std::int32_t;

/// How much is known of an access. An arrival that passes one on passes on those before it too.
enum class Reach : std::uint8_t {
  ended,    ///< enough to overwrite what it read
  visible,  ///< what it wrote to shared memory can be read
  fenced,   ///< also by units that use another proxy
  global,   ///< what it wrote to global memory can be read in its block
};

/// When a thread made an access, or when an asynchronous one was seen to finish.
struct Stamp {
  std::size_t slot = 0;
  Time time = std::numeric_limits<Time>::max();
};

/// Stands for an asynchronous operation, whose stamp is not known until it finishes.
using Ticket = std::int32_t;
inline constexpr Ticket kNoTicket = -1;

class Clock {
 public:
  Time at(std::size_t slot, Reach reach) const {
    const std::size_t index = (kReaches * slot) + static_cast<std::size_t>(reach);
    return index < times_.size() ? times_[index] : 0;
  }

  /// Leaves out Reach::fenced, which only a fence gives.
  void raise(const Stamp& stamp, Reach up_to);
  void raise_fenced(const Stamp& stamp);
  void join(const Clock& other, Reach up_to);
  /// What is visible in `other` becomes fenced here.
  void join_fenced(const Clock& other);

  bool empty() const { return times_.empty(); }

 private:
  static constexpr std::size_t kReaches = 4;

  std::vector<Time> times_;
};

using Snapshot = std::shared_ptr<const Clock>;

/// A barrier as the checker sees it: arrivals gather in it, and each phase that ends hands them to those who wait.
class Signal {
 public:
  void end_phase();

 private:
  friend class Order;

  Clock gathered_;
  Snapshot passed_;
  // Lanes arrive one by one with the same snapshots, which need to be joined only once.
  Snapshot joined_;
  Reach joined_up_to_ = Reach::ended;
  Snapshot joined_fence_;
  std::size_t slot_ = 0;  ///< 0 until a copy reports here
  Time copies_ = 0;
};

class Order {
 public:
  explicit Order(const Scheduler& scheduler);

  /// Forgets all, for the next cluster.
  void restart();

  Time time_of(const Thread& thread) const { return greater(threads_[thread.id].time, met(*thread.warp) + 1); }
  /// The lanes know of each other all that happened up to this time.
  Time met(const Warp& warp) const { return warps_[warp.id].met; }

  bool knows(const Thread& thread, const Stamp& stamp, Reach reach) const;
  bool knows(const Thread& thread, Ticket ticket, Reach reach) const;
  /// Whether the thread knows what all lanes of a warp did at that time. If not, it may still know it of some.
  bool knows_warp(const Thread& thread, std::size_t warp, Time time, Reach reach) const;
  /// Whether any arrival at the signal knew of it.
  bool has_ended(const Signal& signal, const Stamp& stamp, Reach reach) const;

  /// All lanes are at one instruction.
  void meet(const Warp& warp);
  /// An arrival that is relaxed passes on Reach::ended alone, and one for shared memory up to Reach::fenced.
  void arrive(const Thread& thread, Signal& signal, Reach up_to = Reach::global);
  /// The thread has waited for the last phase that ended.
  void pass(const Thread& thread, const Signal& signal);
  /// Ends the phase for these warps alone. Others may use the barrier next, and learn nothing from that.
  void pass_together(std::span<Warp* const> warps, Signal& signal);
  void fence_proxy(const Thread& thread);

  Ticket start();
  /// A copy of the thread's own, of which others can also learn through close_copies.
  Ticket start_copy(const Thread& thread, const void* source);
  /// Whether two threads copy from the same source.
  bool is_same_copy(Ticket one, Ticket other) const;
  /// The stamp stands for all the copies that the thread has started, and for nothing else that it did.
  Stamp close_copies(const Thread& thread);
  static void publish(const Stamp& copies, Signal& signal) { signal.gathered_.raise(copies, Reach::visible); }
  /// The thread has waited for the operation.
  void finish(Ticket ticket, const Thread& thread) { stamp(ticket) = {thread.id, time_of(thread)}; }
  /// The operation counts towards the signal's current phase.
  void finish(Ticket ticket, Signal& signal);
  const Stamp& stamp_of(Ticket ticket) const { return tickets_[static_cast<std::size_t>(ticket)].finish; }

 private:
  struct Operation {
    Stamp finish;
    const void* source = nullptr;
    u32 copier = 0;
    Time batch = 0;  ///< which of the copier's calls of close_copies is the first to cover it; 0 if none can
  };

  /// What a thread knew at its last proxy fence, until its warp's next meeting makes that part of the snapshot.
  struct Fence {
    Snapshot known;
    Time met = 0;
    Time time = 0;
  };

  struct ThreadView {
    Snapshot known;
    Time time = 0;
    Fence fence;
    Stamp copies = {0, 0};  ///< that close_copies last returned
  };

  struct WarpView {
    Time met = 0;
    Time latest = 0;     ///< of any lane
    bool apart = false;  ///< some lanes may know more than others
  };

  struct Join {
    Snapshot own;
    Snapshot passed;
    Snapshot result;
  };

  std::size_t slot_of_warp(std::size_t warp) const { return threads_.size() + warp; }
  Stamp& stamp(Ticket ticket) { return tickets_[static_cast<std::size_t>(ticket)].finish; }
  bool covers(const Clock& clock, const Stamp& stamp, Reach reach) const;
  void tick(const Thread& thread);
  void add_view(const Thread& thread, Signal& signal, Reach up_to) const;
  void unite(const Warp& warp);

  std::vector<ThreadView> threads_;
  std::vector<WarpView> warps_;
  std::vector<u16> warp_of_;  ///< each thread
  std::vector<Operation> tickets_;
  std::size_t slots_ = 0;
  Join last_join_;
};

}  // namespace kachel::detail::sim
