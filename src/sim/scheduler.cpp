#include "sim/scheduler.hpp"

#include <algorithm>
#include <bit>
#include <utility>

#include "base/interrupt.hpp"
#include "sim/fault.hpp"

namespace kachel::detail::sim {
namespace {

void open_meeting_if_complete(Warp& warp) {
  if (warp.meeting == 0 || warp.meeting != warp.alive) return;
  warp.runnable = std::exchange(warp.meeting, 0);
  warp.needs_leader = true;
}

}  // namespace

Scheduler::Scheduler(Program& program, int blocks, int threads_per_block, int lanes, Order order)
    : program_(&program),
      order_(order),
      threads_(static_cast<std::size_t>(blocks) * static_cast<std::size_t>(threads_per_block)),
      warps_(static_cast<std::size_t>(blocks) * static_cast<std::size_t>(ceil_div(threads_per_block, lanes))),
      fibers_(threads_.size()) {
  const int warps_per_block = ceil_div(threads_per_block, lanes);
  std::size_t next_thread = 0;
  for (std::size_t id = 0; id < warps_.size(); ++id) {
    Warp& warp = warps_[id];
    warp.id = id;
    warp.rank = id / static_cast<std::size_t>(warps_per_block);
    warp.index = static_cast<int>(id) % warps_per_block;
    const int width = std::min(lanes, threads_per_block - (warp.index * lanes));
    warp.lanes = std::span(threads_).subspan(next_thread, static_cast<std::size_t>(width));
    for (int lane = 0; lane < width; ++lane, ++next_thread) {
      Thread& thread = threads_[next_thread];
      thread.fiber = &fibers_[next_thread];
      thread.warp = &warp;
      thread.id = next_thread;
      thread.index = (warp.index * lanes) + lane;
      thread.bit = LaneMask{1} << lane;
    }
  }
}

void Scheduler::run(std::int64_t first_block) {
  first_block_ = first_block;
  for (const Thread& thread : threads_) {
    thread.fiber->restart(&Scheduler::enter_thread, this);
    thread.warp->alive |= thread.bit;
    thread.warp->runnable |= thread.bit;
  }
  while (const Warp* warp = choose_warp()) {
    current_ = &first_runnable_lane(*warp);
    switch_context(host_, current_->fiber->context());
    if (fault_) report_fault();
    check_interrupt();
  }
  if (first_warp_with(&Warp::alive) != nullptr) report_deadlock();
}

void Scheduler::wait_for_warp(std::string_view instruction, void* operands) {
  Thread& thread = *current_;
  Warp& warp = *thread.warp;
  if (warp.meeting != 0 && warp.instruction.data() != instruction.data() && warp.instruction != instruction) {
    fail("the warp has diverged: this lane is at {}, and lane {} at {}", instruction, std::countr_zero(warp.meeting),
         warp.instruction);
  }
  warp.instruction = instruction;
  warp.meeting |= thread.bit;
  warp.runnable &= ~thread.bit;
  thread.operands = operands;
  thread.wait = {Wait::Kind::own_warp, instruction};
  open_meeting_if_complete(warp);
  switch_lane();
}

void Scheduler::sleep(LaneMask lanes, const Wait& wait) {
  Warp& warp = *current_->warp;
  for (LaneMask rest = lanes; rest != 0; rest &= rest - 1) {
    warp.lanes[static_cast<std::size_t>(std::countr_zero(rest))].wait = wait;
  }
  warp.runnable &= ~lanes;
  switch_lane();
}

void Scheduler::let_others_run(LaneMask lanes) {
  current_->warp->runnable &= ~lanes;
  current_->warp->idle |= lanes;
  switch_lane();
}

void Scheduler::yield(Warp* next) {
  next_ = next;
  switch_context(current_->fiber->context(), host_);
}

void Scheduler::enter_thread(void* scheduler) {
  auto& self = *static_cast<Scheduler*>(scheduler);
  self.run_current_thread();
  if (self.fault_) self.yield();
  self.end_current_thread();
}

// The exception is only stored here: the C++ runtime's list of caught exceptions would not survive a switch of stacks.
void Scheduler::run_current_thread() noexcept {
  try {
    program_->run_thread();
  } catch (...) {
    fault_ = std::current_exception();
  }
}

void Scheduler::end_current_thread() {
  Warp& warp = *current_->warp;
  warp.alive &= ~current_->bit;
  warp.runnable &= ~current_->bit;
  open_meeting_if_complete(warp);
  switch_lane();
}

void Scheduler::switch_lane() {
  const Thread& from = *current_;
  if (from.warp->runnable == 0) {
    yield();
    return;
  }
  current_ = &first_runnable_lane(*from.warp);
  if (current_ != &from) switch_context(from.fiber->context(), current_->fiber->context());
}

Thread& Scheduler::first_runnable_lane(const Warp& warp) const {
  const int lane = order_ == Order::ascending ? std::countr_zero(warp.runnable) : 63 - std::countl_zero(warp.runnable);
  return warp.lanes[static_cast<std::size_t>(lane)];
}

Warp* Scheduler::first_warp_with(LaneMask Warp::* lanes) {
  for (std::size_t i = 0; i < warps_.size(); ++i) {
    Warp& warp = warps_[order_ == Order::ascending ? i : warps_.size() - 1 - i];
    if (warp.*lanes != 0) return &warp;
  }
  return nullptr;
}

Warp* Scheduler::choose_warp() {
  if (next_ != nullptr) return std::exchange(next_, nullptr);
  while (true) {
    if (Warp* warp = first_warp_with(&Warp::runnable)) return warp;
    if (Warp* warp = first_warp_with(&Warp::idle)) {
      warp->runnable = std::exchange(warp->idle, 0);
      return warp;
    }
    if (!program_->finish_awaited_operation()) return nullptr;
  }
}

/// One line for each run of lanes that wait for the same thing.
std::string Scheduler::describe_waits(const Warp& warp) const {
  std::vector<std::string> waits;
  for (const Thread& thread : warp.lanes) {
    if ((warp.alive & thread.bit) == 0) {
      waits.emplace_back("ended");
      continue;
    }
    const std::string site = program_->describe_site(thread);
    waits.push_back(program_->describe_wait(thread) + (site.empty() ? "" : "\n    at " + site));
  }
  std::string text;
  std::size_t first = 0;
  for (std::size_t last = 0; last < waits.size(); ++last) {
    if (last + 1 < waits.size() && waits[last + 1] == waits[first]) continue;
    const std::string threads = first == last
                                    ? fmt::format("thread {}", warp.lanes[first].index)
                                    : fmt::format("threads {} to {}", warp.lanes[first].index, warp.lanes[last].index);
    text += fmt::format("\n  block {}, warp {}, {}: {}", block_of(warp), warp.index, threads, waits[first]);
    first = last + 1;
  }
  return text;
}

void Scheduler::report_deadlock() const {
  std::string waits;
  for (const Warp& warp : warps_) waits += describe_waits(warp);
  throw Finding(Finding::Kind::deadlock, "deadlock: no thread can go on" + waits);
}

void Scheduler::report_fault() const {
  try {
    std::rethrow_exception(fault_);
  } catch (const Fault& fault) {
    const std::string site = program_->describe_site(*current_);
    throw Finding(fault.kind(),
                  fmt::format("{}: {}{}", name_of(*current_), fault.what(), site.empty() ? "" : "\n  at " + site));
  }
}

std::string Scheduler::name_of(const Thread& thread) const {
  return fmt::format("block {}, thread {}", block_of(*thread.warp), thread.index);
}

}  // namespace kachel::detail::sim
