#include "sim/check/order.hpp"

#include <algorithm>

namespace kachel::detail::sim {

void Clock::raise(const Stamp& stamp, Reach up_to) {
  const std::size_t first = kReaches * stamp.slot;
  if (times_.size() <= first) times_.resize(first + kReaches);
  for (std::size_t i = first; i <= first + static_cast<std::size_t>(up_to); ++i) {
    if (i != first + static_cast<std::size_t>(Reach::fenced)) times_[i] = std::max(times_[i], stamp.time);
  }
}

void Clock::raise_fenced(const Stamp& stamp) {
  raise(stamp, Reach::visible);
  Time& fenced = times_[(kReaches * stamp.slot) + static_cast<std::size_t>(Reach::fenced)];
  fenced = std::max(fenced, stamp.time);
}

void Clock::join(const Clock& other, Reach up_to) {
  const std::size_t size = other.times_.size();
  if (times_.size() < size) times_.resize(size);
  if (up_to == Reach::global) {
    for (std::size_t i = 0; i < size; ++i) times_[i] = greater(times_[i], other.times_[i]);
    return;
  }
  for (std::size_t reach = 0; reach <= static_cast<std::size_t>(up_to); ++reach) {
    for (std::size_t i = reach; i < size; i += kReaches) times_[i] = greater(times_[i], other.times_[i]);
  }
}

void Clock::join_fenced(const Clock& other) {
  if (times_.size() < other.times_.size()) times_.resize(other.times_.size());
  for (std::size_t i = static_cast<std::size_t>(Reach::fenced); i < other.times_.size(); i += kReaches) {
    times_[i] = greater(times_[i], other.times_[i - 1]);
  }
}

void Signal::end_phase() {
  if (!gathered_.empty()) passed_ = std::make_shared<const Clock>(gathered_);
}

Order::Order(const Scheduler& scheduler) : warps_(scheduler.warp_count()) {
  for (std::size_t id = 0; id < scheduler.thread_count(); ++id) {
    warp_of_.push_back(static_cast<u16>(scheduler.thread(id).warp->id));
  }
}

void Order::restart() {
  threads_.assign(warp_of_.size(), {std::make_shared<const Clock>(), 0, {}});
  warps_.assign(warps_.size(), {});
  tickets_.clear();
  slots_ = slot_of_warp(warps_.size());
}

bool Order::covers(const Clock& clock, const Stamp& stamp, Reach reach) const {
  if (clock.at(stamp.slot, reach) >= stamp.time) return true;
  return stamp.slot < threads_.size() && clock.at(slot_of_warp(warp_of_[stamp.slot]), reach) >= stamp.time;
}

bool Order::knows(const Thread& thread, const Stamp& stamp, Reach reach) const {
  const ThreadView& view = threads_[thread.id];
  if (covers(*view.known, stamp, reach)) return true;
  const bool own = stamp.slot == thread.id;
  const bool own_warp = stamp.slot < threads_.size() && warp_of_[stamp.slot] == warp_of_[thread.id];
  if (reach != Reach::fenced) return own || (own_warp && stamp.time <= met(*thread.warp));
  const Fence& fence = view.fence;
  return fence.known && ((own && stamp.time <= fence.time) || (own_warp && stamp.time <= fence.met) ||
                         covers(*fence.known, stamp, Reach::visible));
}

bool Order::knows(const Thread& thread, Ticket ticket, Reach reach) const {
  const Operation& operation = tickets_[static_cast<std::size_t>(ticket)];
  if (knows(thread, operation.finish, reach)) return true;
  const std::size_t slot = threads_[operation.copier].copies.slot;
  return operation.batch != 0 && slot != 0 && knows(thread, {slot, operation.batch}, reach);
}

bool Order::knows_warp(const Thread& thread, std::size_t warp, Time time, Reach reach) const {
  if (warp == thread.warp->id && reach != Reach::fenced) return time <= met(*thread.warp);
  return threads_[thread.id].known->at(slot_of_warp(warp), reach) >= time;
}

bool Order::has_ended(const Signal& signal, const Stamp& stamp, Reach reach) const {
  return covers(signal.gathered_, stamp, reach);
}

void Order::meet(const Warp& warp) {
  WarpView& view = warps_[warp.id];
  if (view.apart) unite(warp);
  view.apart = false;
  view.met = std::max(view.latest, view.met + 1);
}

void Order::unite(const Warp& warp) {
  const Snapshot& first = threads_[warp.lanes.front().id].known;
  const auto agrees = [&](const Thread& lane) {
    return threads_[lane.id].known == first && !threads_[lane.id].fence.known;
  };
  if (std::ranges::all_of(warp.lanes, agrees)) return;
  Signal all;
  for (const Thread& lane : warp.lanes) add_view(lane, all, Reach::global);
  const Snapshot united = std::make_shared<const Clock>(std::move(all.gathered_));
  for (const Thread& lane : warp.lanes) {
    threads_[lane.id].known = united;
    threads_[lane.id].fence = {};
  }
}

/// All that the thread knows, but for its own past and its warp's.
void Order::add_view(const Thread& thread, Signal& signal, Reach up_to) const {
  const ThreadView& view = threads_[thread.id];
  if (signal.joined_ != view.known || signal.joined_up_to_ < up_to) {
    signal.gathered_.join(*view.known, up_to);
    signal.joined_ = view.known;
    signal.joined_up_to_ = up_to;
  }
  if (!view.fence.known || up_to < Reach::fenced) return;
  if (signal.joined_fence_ != view.fence.known) {
    signal.gathered_.join_fenced(*view.fence.known);
    signal.joined_fence_ = view.fence.known;
  }
  signal.gathered_.raise_fenced({slot_of_warp(thread.warp->id), view.fence.met});
  signal.gathered_.raise_fenced({thread.id, view.fence.time});
}

/// Sets what the thread does from now on apart from what it has just passed on.
void Order::tick(const Thread& thread) {
  const Time next = time_of(thread) + 1;
  threads_[thread.id].time = next;
  warps_[thread.warp->id].latest = std::max(warps_[thread.warp->id].latest, next);
}

void Order::arrive(const Thread& thread, Signal& signal, Reach up_to) {
  // Writes to global memory that an earlier barrier has published stay so, whatever this one orders.
  add_view(thread, signal, up_to == Reach::ended ? up_to : Reach::global);
  signal.gathered_.raise({slot_of_warp(thread.warp->id), met(*thread.warp)}, up_to);
  signal.gathered_.raise({thread.id, time_of(thread)}, up_to);
  tick(thread);
}

void Order::pass(const Thread& thread, const Signal& signal) {
  Snapshot& known = threads_[thread.id].known;
  if (!signal.passed_) return;
  if (last_join_.own != known || last_join_.passed != signal.passed_) {
    auto joined = std::make_shared<Clock>(*signal.passed_);
    joined->join(*known, Reach::global);
    last_join_ = {known, signal.passed_, std::move(joined)};
  }
  known = last_join_.result;
  warps_[thread.warp->id].apart = true;
}

// Each of the warps has put in all that it knew, so there is nothing to join.
void Order::pass_together(std::span<Warp* const> warps, Signal& signal) {
  const Snapshot known = std::make_shared<const Clock>(std::move(signal.gathered_));
  signal = {};
  for (const Warp* warp : warps) {
    for (const Thread& lane : warp->lanes) threads_[lane.id].known = known;
  }
}

void Order::fence_proxy(const Thread& thread) {
  ThreadView& view = threads_[thread.id];
  view.fence = {view.known, met(*thread.warp), time_of(thread)};
  warps_[thread.warp->id].apart = true;
  tick(thread);
}

Ticket Order::start() {
  // No thread has this slot, and no clock reaches the time.
  tickets_.push_back({.finish = {.slot = slot_of_warp(0)}});
  return static_cast<Ticket>(tickets_.size() - 1);
}

bool Order::is_same_copy(Ticket one, Ticket other) const {
  const Operation& first = tickets_[static_cast<std::size_t>(one)];
  const Operation& second = tickets_[static_cast<std::size_t>(other)];
  return first.batch != 0 && second.batch != 0 && first.source == second.source && first.copier != second.copier;
}

Ticket Order::start_copy(const Thread& thread, const void* source) {
  const Ticket ticket = start();
  tickets_.back().source = source;
  tickets_.back().copier = static_cast<u32>(thread.id);
  tickets_.back().batch = threads_[thread.id].copies.time + 1;
  return ticket;
}

Stamp Order::close_copies(const Thread& thread) {
  Stamp& copies = threads_[thread.id].copies;
  if (copies.slot == 0) copies.slot = slots_++;
  ++copies.time;
  return copies;
}

void Order::finish(Ticket ticket, Signal& signal) {
  if (signal.slot_ == 0) signal.slot_ = slots_++;
  stamp(ticket) = {signal.slot_, ++signal.copies_};
  signal.gathered_.raise_fenced(stamp(ticket));
}

}  // namespace kachel::detail::sim
