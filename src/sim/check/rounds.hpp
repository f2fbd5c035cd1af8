// An instruction that several warps execute together, again and again, such as a block's barrier with one id. The
// hardware counts warps as they come, so each must know that the round before is over.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "sim/check/order.hpp"
#include "sim/check/sites.hpp"

namespace kachel::detail::sim {

class Rounds {
 public:
  struct Arrival {
    const Thread* thread = nullptr;
    Time time = 0;
    Site site = 0;
  };

  /// The thread arrives for its warp. Returns an arrival that it may overtake, or null.
  const Arrival* arrive(const Thread& thread, const Order& order) {
    current_.push_back({&thread, order.time_of(thread), thread.site});
    if (((waited_ >> thread.warp->index) & 1) != 0) return nullptr;
    for (const Arrival& earlier : previous_) {
      if (!order.knows(thread, {earlier.thread->id, earlier.time}, Reach::ended)) return &earlier;
    }
    return nullptr;
  }

  std::size_t arrivals() const { return current_.size(); }

  /// In this round, or null.
  const Arrival* arrival_of(const Warp& warp) const {
    const auto found = std::ranges::find(current_, &warp, [](const Arrival& arrival) { return arrival.thread->warp; });
    return found == current_.end() ? nullptr : &*found;
  }

  /// `waiting` are the warps that learn of it.
  void end_round(std::span<Warp* const> waiting = {}) {
    previous_.swap(current_);
    current_.clear();
    waited_ = 0;
    for (const Warp* warp : waiting) waited_ |= 1U << warp->index;
  }

 private:
  std::vector<Arrival> current_;
  std::vector<Arrival> previous_;
  std::uint32_t waited_ = 0;  ///< a bit for each warp of the block that waited for the previous round
};

}  // namespace kachel::detail::sim
