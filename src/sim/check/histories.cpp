#include "sim/check/histories.hpp"

#include <fmt/format.h>

namespace kachel::detail::sim {
namespace {

/// A cell's reads are searched beyond the newest warp's only once they are this many.
constexpr std::size_t kManyReads = 24;
constexpr std::size_t kUsualSharedRecords = 5;  // a store of each word, and a read
constexpr std::uint32_t kUntouchedCells = 1U << 31;

Reach needed(const Record& earlier, const Current& current) {
  if (!earlier.writes && !earlier.atomic) return Reach::ended;
  if (current.space == Space::global) return Reach::global;
  return current.record.other_proxy && !earlier.other_proxy ? Reach::fenced : Reach::visible;
}

}  // namespace

void Histories::restart() {
  histories_[0].cells = kUntouchedCells;
  unused_.clear();
  for (auto id = static_cast<HistoryId>(histories_.size() - 1); id > 0; --id) unused_.push_back(id);
}

/// It has stale contents, and no cell.
HistoryId Histories::new_history(Space space) {
  if (unused_.empty()) {
    histories_.emplace_back().records.reserve(space == Space::shared ? kUsualSharedRecords : 1);
    return static_cast<HistoryId>(histories_.size() - 1);
  }
  const HistoryId id = unused_.back();
  unused_.pop_back();
  histories_[id].cells = 0;
  return id;
}

// ---- Which accesses are in order

inline LaneMask Histories::unknown_lanes(const Thread& thread, const Record& record, Reach reach) const {
  if (record.ticket != kNoTicket) return order_->knows(thread, record.ticket, reach) ? 0 : record.lanes;
  if (order_->knows_warp(thread, record.warp, record.time, reach)) return 0;
  LaneMask unknown = 0;
  for (LaneMask rest = record.lanes; rest != 0; rest &= rest - 1) {
    const Thread& lane = first_of(record, rest);
    if (!order_->knows(thread, {lane.id, record.time}, reach)) unknown |= lane.bit;
  }
  return unknown;
}

bool Histories::is_known(const Thread& thread, const Record& record, Reach reach) const {
  return unknown_lanes(thread, record, reach) == 0;
}

const Thread& Histories::first_of(const Record& record, LaneMask lanes) const {
  return scheduler_->warp(record.warp).lanes[static_cast<std::size_t>(std::countr_zero(lanes))];
}

// No function of arch/ passes a write to global memory on to another block or another proxy.
inline bool Histories::can_be_ordered(const Record& earlier, const Current& current) const {
  if (current.space == Space::shared || (!earlier.writes && !earlier.atomic)) return true;
  return !earlier.other_proxy && !current.record.other_proxy &&
         scheduler_->warp(earlier.warp).rank == current.thread->warp->rank;
}

inline bool Histories::is_ordered(const Record& earlier, const Current& current) const {
  return can_be_ordered(earlier, current) && unknown_lanes(*current.thread, earlier, needed(earlier, current)) == 0;
}

// Threads that hold copies of a tile all store it, those that wrap around repeat a copy, and a last box may repeat some
// of its neighbour. None of that does harm.
inline bool Histories::is_twin(const Record& earlier, const Current& current) const {
  const Record& now = current.record;
  if (!now.writes || !earlier.writes) return false;
  if (now.other_proxy) return earlier.other_proxy && current.same_value;
  if (earlier.site != now.site) return false;
  return now.ticket == kNoTicket ? current.same_value : order_->is_same_copy(earlier.ticket, now.ticket);
}

u16 Histories::bytes_known_to_be_written(const History& history, const Current& current) const {
  u16 bytes = 0;
  for (const Record& earlier : std::span(history.records).first(history.writes)) {
    if (is_ordered(earlier, current)) bytes |= earlier.bytes;
  }
  return bytes;
}

/// Returns the bytes that the access writes beside a twin, and so does not change.
inline u16 Histories::check(const History& history, std::uintptr_t address, const Current& current) {
  const Record& now = current.record;
  const bool modifies = now.writes || now.atomic;
  if (const u32 missing = now.bytes & ~history.written;
      missing != 0 && !modifies && current.space == Space::shared && !unwritten_) {
    unwritten_ = current;
    first_unwritten_ = first_byte(address, missing);
  }
  u16 twin_bytes = 0;
  const std::size_t rivals = modifies || history.has_atomics ? history.records.size() : history.writes;
  for (const Record& earlier : std::span(history.records).first(rivals)) {
    u32 both = earlier.bytes & now.bytes;
    if (both == 0 || (!earlier.writes && !now.writes && earlier.atomic == now.atomic)) continue;
    if (is_ordered(earlier, current)) continue;
    if (is_twin(earlier, current)) {
      twin_bytes |= both;
      continue;
    }
    // Only twins share a byte among the writes, so it is enough for a read to know one of them.
    if (earlier.writes && !modifies) both &= ~bytes_known_to_be_written(history, current);
    if (!earlier.writes && !earlier.atomic) both &= ~twin_bytes;
    if (both != 0) report(current, earlier, first_byte(address, both));
  }
  return twin_bytes;
}

// ---- Recording

// A read stands in for those of its warp that came before it, since whatever is ordered after it is after them too.
inline void Histories::add_read(History& history, const Current& current) const {
  const Record& now = current.record;
  std::vector<Record>& records = history.records;
  const bool search_all = records.size() >= kManyReads;
  if (now.atomic) history.has_atomics = true;
  for (std::size_t i = records.size(); i-- > history.writes;) {
    Record& earlier = records[i];
    if (earlier.warp != now.warp && !search_all) break;
    if (earlier.warp != now.warp || (earlier.bytes & ~now.bytes) != 0 || earlier.atomic != now.atomic) continue;
    if (earlier.ticket != kNoTicket) {
      earlier.lanes = unknown_lanes(*current.thread, earlier, Reach::ended);
    } else if (earlier.time == now.time && earlier.site == now.site && earlier.bytes == now.bytes) {
      earlier.lanes |= now.lanes;
      return;
    } else {
      earlier.lanes &= earlier.time <= order_->met(*current.thread->warp) ? 0 : ~now.lanes;
    }
    if (earlier.lanes == 0) records.erase(records.begin() + static_cast<std::ptrdiff_t>(i));
  }
  records.push_back(now);
}

// The write stands in for all that it is ordered after. Beside a twin it need not be ordered after anything.
inline void Histories::add_write(History& history, const Current& current, u16 twin_bytes) const {
  const Record& now = current.record;
  std::vector<Record>& records = history.records;
  std::size_t kept = 0;
  std::size_t writes = 0;
  for (Record earlier : records) {
    const bool stays = (earlier.bytes & twin_bytes) != 0 && !is_ordered(earlier, current);
    if (!stays) earlier.bytes &= static_cast<u16>(~now.bytes);
    if (earlier.bytes == 0) continue;
    if (earlier.writes) ++writes;
    records[kept++] = earlier;
  }
  records.resize(kept);
  records.insert(records.begin() + static_cast<std::ptrdiff_t>(writes), now);
  history.writes = writes + 1;
  history.written |= now.bytes;
}

void Histories::change(HistoryId& cell, std::uintptr_t address, const Current& current, Change& last) {
  const HistoryId from = cell;
  const u16 twin_bytes = check(histories_[from], address, current);
  if (last.to != 0 && current.record.writes && current.record.bytes == kWholeCell && twin_bytes == 0) {
    last.from = from;  // a write of a whole cell leaves the same history, whatever was before
    move(cell, last.to);
    return;
  }
  if (histories_[from].cells > 1) {
    const HistoryId id = new_history(current.space);
    History& copy = histories_[id];
    copy = histories_[from];
    copy.cells = 0;
    move(cell, id);
  }
  last = {from, cell};
  if (current.record.writes) {
    add_write(histories_[cell], current, twin_bytes);
  } else {
    add_read(histories_[cell], current);
  }
}

// ---- Reports

void Histories::end_cluster() const {
  if (!unwritten_) return;
  throw Finding(Finding::Kind::unwritten,
                fmt::format("{} reads byte {:#x}, which nothing has written\n  at {}", describe(*unwritten_),
                            first_unwritten_, sites_->describe(unwritten_->record.site)));
}

std::string Histories::describe_place(const Current& current) const {
  const bool own = current.rank == current.thread->warp->rank;
  return fmt::format("{} address {:#x}{}", current.space == Space::shared ? "shared" : "global", current.extent.address,
                     own ? "" : fmt::format(" of block {}", scheduler_->block_at(current.rank)));
}

std::string Histories::describe(const Current& current) const {
  return fmt::format("{}: {} of {} bytes at {}", scheduler_->name_of(*current.thread),
                     sites_->instruction(current.record.site), current.extent.bytes, describe_place(current));
}

std::string Histories::describe_earlier(const Record& earlier, LaneMask lanes) const {
  return fmt::format("\n  the {} is by {}, at {}", sites_->instruction(earlier.site),
                     scheduler_->name_of(first_of(earlier, lanes)), sites_->describe(earlier.site));
}

void Histories::report(const Current& current, const Record& earlier, std::uintptr_t byte) const {
  const Thread& thread = *current.thread;
  const Record& now = current.record;
  const std::string_view other = sites_->instruction(earlier.site);
  const LaneMask unknown = unknown_lanes(thread, earlier, needed(earlier, current));
  const auto finding = [&](Finding::Kind kind, const std::string& what) {
    return Finding(kind, fmt::format("{} {} byte {:#x}{}\n  at {}{}", describe(current),
                                     verb_of(now.writes, now.atomic), byte, what, sites_->describe(thread.site),
                                     describe_earlier(earlier, unknown != 0 ? unknown : earlier.lanes)));
  };
  const bool modified = earlier.writes || earlier.atomic;
  const bool met = modified && unknown_lanes(thread, earlier, Reach::visible) == 0;
  if (met && now.other_proxy && !earlier.other_proxy) {
    throw finding(Finding::Kind::missing_fence,
                  fmt::format(" with no proxy fence{} since a {} wrote it",
                              current.space == Space::global ? " for global memory" : "", other));
  }
  if (earlier.writes && earlier.ticket != kNoTicket) {
    throw finding(Finding::Kind::unfinished, fmt::format(", which a {} may still be writing", other));
  }
  if (!modified && (earlier.ticket != kNoTicket || now.ticket != kNoTicket)) {
    throw finding(Finding::Kind::early_overwrite, fmt::format(", which a {} may still be reading", other));
  }
  throw finding(Finding::Kind::race,
                fmt::format(", and no barrier{} orders it with a {} that {} it", met ? " for global memory" : "", other,
                            verb_of(earlier.writes, earlier.atomic)));
}

}  // namespace kachel::detail::sim
