#include "sim/mbarrier.hpp"

#include "sim/fault.hpp"

namespace kachel::detail::sim {
namespace {

constexpr int kLargestCount = (1 << 20) - 1;

}  // namespace

Mbarrier::Mbarrier(u32 address, int arrivals, const Thread& initialiser)
    : address_(address), arrivals_(arrivals), missing_arrivals_(arrivals), initialiser_(&initialiser) {
  if (arrivals < 1 || arrivals > kLargestCount) {
    fail("the mbarrier at shared address {:#x} is given {} arrivals, but counts from 1 to {}", address, arrivals,
         kLargestCount);
  }
}

Warp* Mbarrier::arrive() {
  if (missing_arrivals_ == 0) fail("one arrival too many at {}", describe());
  --missing_arrivals_;
  return end_phase_if_complete();
}

void Mbarrier::expect_bytes(int bytes) {
  if (bytes < 0 || bytes > kLargestCount - missing_bytes_) fail("cannot expect {} more bytes at {}", bytes, describe());
  missing_bytes_ += bytes;
}

void Mbarrier::deliver_bytes(int bytes) {
  if (missing_bytes_ - bytes < -kLargestCount) fail("{} more bytes overflow {}", bytes, describe());
  missing_bytes_ -= bytes;
  end_phase_if_complete();
}

std::string Mbarrier::describe() const {
  return fmt::format(
      "the mbarrier at shared address {:#x}, whose phase of parity {} lacks {} of {} arrivals and {} bytes", address_,
      parity_, missing_arrivals_, arrivals_, missing_bytes_);
}

Warp* Mbarrier::end_phase_if_complete() {
  if (missing_arrivals_ != 0 || missing_bytes_ != 0) return nullptr;
  parity_ ^= 1;
  signal_.end_phase();
  missing_arrivals_ = arrivals_;
  Warp* woken = waiters_.empty() ? nullptr : waiters_.front()->warp;
  for (const Thread* thread : waiters_) Scheduler::wake(*thread->warp, thread->bit);
  waiters_.clear();
  return woken;
}

}  // namespace kachel::detail::sim
