// Hopper's mbarrier instructions.
#include <algorithm>
#include <cstring>

#include "sim/cluster.hpp"
#include "sim/fault.hpp"

namespace kachel::detail::sim {
namespace {

// An mbarrier's state is kept aside. Its place in shared memory holds this, so that a store over it shows.
constexpr u64 kMbarrierTag = 0xfff6'ffd2'ffe1'fff9ULL;

}  // namespace

void Cluster::barrier_init(SharedAddress barrier, int arrivals) {
  enter("barrier_init");
  require_sm90("barrier_init");
  Block& block = own_block();
  std::memcpy(block.shared.at(barrier.value, 8, 8, "barrier_init"), &kMbarrierTag, sizeof kMbarrierTag);
  if (const auto old = block.mbarriers.find(barrier.value); old != block.mbarriers.end() && old->second.is_awaited()) {
    fail("barrier_init while a thread waits at {}", old->second.describe());
  }
  block.mbarriers.insert_or_assign(barrier.value, Mbarrier(barrier.value, arrivals, own_thread()));
  if (checker_) checker_->shared.access(own_thread(), {block.rank, barrier.value, 8}, {.writes = true});
}

/// `load` is the TMA load that uses the mbarrier, if the thread itself does not.
Mbarrier& Cluster::mbarrier_at(Block& block, u32 address, std::string_view instruction, Ticket load) {
  const u8* place = block.shared.at(address, 8, 8, instruction);
  const auto found = block.mbarriers.find(address);
  if (found == block.mbarriers.end()) {
    fail("{} uses an mbarrier at shared address {:#x} before its barrier_init", instruction, address);
  }
  if (std::memcmp(place, &kMbarrierTag, sizeof kMbarrierTag) != 0) {
    fail("{} uses an mbarrier at shared address {:#x} that has been overwritten", instruction, address);
  }
  if (checker_) {
    const Reach unless_fenced = load == kNoTicket ? Reach::visible : Reach::fenced;
    checker_->shared.use_atomically(own_thread(), {block.rank, address, 8},
                                    found->second.is_init_fenced() ? Reach::ended : unless_fenced, load);
  }
  return found->second;
}

void Cluster::barrier_arrive_and_expect(SharedAddress barrier, int bytes) {
  enter("barrier_arrive_and_expect");
  require_sm90("barrier_arrive_and_expect");
  Mbarrier& mbarrier = mbarrier_at(own_block(), barrier.value, "barrier_arrive_and_expect");
  mbarrier.expect_bytes(bytes);
  if (checker_) checker_->order.arrive(own_thread(), mbarrier.signal());
  mbarrier.arrive();
}

void Cluster::arrive_after_async_loads(SharedAddress barrier) {
  enter("arrive_after_async_loads");
  require_sm90("arrive_after_async_loads");
  const CopyArrival arrival{&own_thread(), own_state().copies.added(),
                            &mbarrier_at(own_block(), barrier.value, "arrive_after_async_loads"),
                            checker_ ? checker_->order.close_copies(own_thread()) : Stamp{}};
  if (late_) {
    own_block().copy_arrivals.push_back(arrival);
  } else {
    make_arrival(arrival);
  }
}

void Cluster::make_arrival(const CopyArrival& arrival) {
  ThreadState& state = thread_states_[arrival.thread->id];
  while (late_ && state.landed_copies < arrival.copies) land(state.copies[state.landed_copies++]);
  if (checker_) Order::publish(arrival.stamp, arrival.barrier->signal());
  arrival.barrier->arrive();
}

/// Makes the arrivals at one mbarrier at which a thread waits, until its phase ends. Returns false if there are none.
bool Cluster::make_awaited_arrivals(Block& block) {
  std::vector<CopyArrival>& arrivals = block.copy_arrivals;
  const auto first = std::ranges::find_if(arrivals, &Mbarrier::is_awaited, &CopyArrival::barrier);
  if (first == arrivals.end()) return false;
  const Mbarrier* barrier = first->barrier;
  for (CopyArrival& arrival : arrivals) {
    if (arrival.barrier != barrier || !barrier->is_awaited()) continue;
    make_arrival(arrival);
    arrival.barrier = nullptr;
  }
  std::erase_if(arrivals, [](const CopyArrival& arrival) { return arrival.barrier == nullptr; });
  return true;
}

void Cluster::barrier_wait(SharedAddress barrier, int parity) {
  enter("barrier_wait");
  require_sm90("barrier_wait");
  if (parity != 0 && parity != 1) fail("barrier_wait for parity {}, which must be 0 or 1", parity);
  Mbarrier& mbarrier = mbarrier_at(own_block(), barrier.value, "barrier_wait");
  // A loop, since on the GPU too a waiter misses a phase if the next one ends before it looks.
  while (!mbarrier.has_passed(parity)) {
    mbarrier.add_waiter(scheduler_.current());
    scheduler_.sleep(scheduler_.current().bit, {Wait::Kind::mbarrier, "barrier_wait", barrier.value});
  }
  if (checker_) checker_->order.pass(own_thread(), mbarrier.signal());
}

}  // namespace kachel::detail::sim
