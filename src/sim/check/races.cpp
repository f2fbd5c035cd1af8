#include "sim/check/races.hpp"

#include <fmt/format.h>

#include <bit>
#include <utility>

namespace kachel::detail::sim {
namespace {

/// A cell's reads are searched beyond the newest warp's only once they are this many.
constexpr std::size_t kManyReads = 24;
constexpr std::size_t kUsualRecords = 5;  // a store of each word, and a read
constexpr u16 kWholeCell = 0xffff;

u32 first_byte(u32 cell_address, u32 bytes) { return cell_address + static_cast<u32>(std::countr_zero(bytes)); }

}  // namespace

Races::Races(const Scheduler& scheduler, Order& order, Sites& sites, u32 end_address)
    : scheduler_(&scheduler), order_(&order), sites_(&sites), blocks_(scheduler.block_count()), histories_(1) {
  for (Block& block : blocks_) block.cells.resize(ceil_div(end_address, kCellBytes));
}

void Races::restart() {
  for (Block& block : blocks_) {
    block.cells.assign(block.cells.size(), {});
    block.ending = {};
    block.visits.assign(blocks_.size() > 1 ? scheduler_->thread_count() : 0, {});
    block.loads.clear();
  }
  histories_[0].cells = static_cast<std::uint32_t>(1 + (blocks_.size() * blocks_[0].cells.size()));
  unused_.clear();
  for (auto id = static_cast<HistoryId>(histories_.size() - 1); id > 0; --id) unused_.push_back(id);
}

// ---- Histories

/// It has stale contents, and no cell.
Races::HistoryId Races::new_history() {
  if (unused_.empty()) {
    histories_.emplace_back().records.reserve(kUsualRecords);
    return static_cast<HistoryId>(histories_.size() - 1);
  }
  const HistoryId id = unused_.back();
  unused_.pop_back();
  histories_[id].cells = 0;
  return id;
}

inline void Races::move(HistoryId& cell, HistoryId to) {
  ++histories_[to].cells;
  if (--histories_[cell].cells == 0) unused_.push_back(cell);
  cell = to;
}

inline void Races::touch(HistoryId& cell, u32 address, const Current& current, Change& last) {
  if (cell == last.from) {
    move(cell, last.to);
  } else {
    change(cell, address, current, last);
  }
}

void Races::change(HistoryId& cell, u32 address, const Current& current, Change& last) {
  const HistoryId from = cell;
  check(histories_[from], address, current);
  if (last.to != 0 && current.record.writes && current.record.bytes == kWholeCell && !current.same_value) {
    last.from = from;  // a write of a whole cell leaves the same history, whatever was before
    move(cell, last.to);
    return;
  }
  if (histories_[from].cells > 1) {
    const HistoryId id = new_history();
    History& copy = histories_[id];
    copy = histories_[from];
    copy.cells = 0;
    move(cell, id);
  }
  last = {from, cell};
  if (current.record.writes) {
    add_write(histories_[cell], current);
  } else {
    add_read(histories_[cell], current);
  }
}

// ---- Accesses

inline Reach Races::needed(const Record& earlier, const Record& later) {
  if (!earlier.writes) return Reach::ended;
  return later.other_proxy && !earlier.other_proxy ? Reach::fenced : Reach::visible;
}

inline LaneMask Races::unknown_lanes(const Thread& thread, const Record& record, Reach reach) const {
  if (record.ticket != kNoTicket) return order_->knows(thread, record.ticket, reach) ? 0 : record.lanes;
  if (order_->knows_warp(thread, record.warp, record.time, reach)) return 0;
  LaneMask unknown = 0;
  for (LaneMask rest = record.lanes; rest != 0; rest &= rest - 1) {
    const Thread& lane = first_of(record, rest);
    if (!order_->knows(thread, {lane.id, record.time}, reach)) unknown |= lane.bit;
  }
  return unknown;
}

const Thread& Races::first_of(const Record& record, LaneMask lanes) const {
  return scheduler_->warp(record.warp).lanes[static_cast<std::size_t>(std::countr_zero(lanes))];
}

Races::Current Races::begin(const Thread& thread, const SharedBytes& bytes, const Use& use) const {
  const Record record{.lanes = thread.bit,
                      .time = order_->time_of(thread),
                      .ticket = use.ticket,
                      .site = thread.site,
                      .warp = static_cast<u16>(thread.warp->id),
                      .bytes = kWholeCell,
                      .writes = use.writes,
                      .other_proxy = use.other_proxy};
  return {&thread, bytes, record, use.same_value};
}

void Races::note_visit(const Current& current) {
  Block& block = blocks_[current.bytes.rank];
  if (current.record.writes && current.record.other_proxy) {
    block.loads.push_back({current.record, current.bytes.address});
  } else if (current.bytes.rank != current.thread->warp->rank) {
    block.visits[current.thread->id] = {current.record, current.bytes.address};
  }
}

void Races::access(const Thread& thread, const SharedBytes& bytes, const Use& use) {
  Current current = begin(thread, bytes, use);
  note_visit(current);
  std::vector<HistoryId>& cells = blocks_[bytes.rank].cells;
  Change last;
  const u32 end = bytes.address + bytes.count;
  for (u32 address = bytes.address / kCellBytes * kCellBytes; address < end; address += kCellBytes) {
    const u32 from = greater(address, bytes.address) - address;
    const u32 to = lesser(end - address, kCellBytes);
    const auto covered = static_cast<u16>((1U << to) - (1U << from));
    if (std::exchange(current.record.bytes, covered) != covered) last = {};
    touch(cells[address / kCellBytes], address, current, last);
  }
}

void Races::read_pieces(const Thread& thread, std::span<const u32> addresses, const Use& use) {
  Current current = begin(thread, {thread.warp->rank, 0, kCellBytes}, use);
  std::vector<HistoryId>& cells = blocks_[thread.warp->rank].cells;
  Change last;
  // Where threads stored the tile, each cell has a history of its own, and fetching those is most of the cost.
  for (const u32 address : addresses) __builtin_prefetch(&histories_[cells[address / kCellBytes]]);
  for (const u32 address : addresses) {
    const std::vector<Record>& records = histories_[cells[address / kCellBytes]].records;
    __builtin_prefetch(records.data());
    __builtin_prefetch(records.data() + records.size());
  }
  for (const u32 address : addresses) {
    current.bytes.address = address;
    touch(cells[address / kCellBytes], address, current, last);
  }
}

void Races::use_atomically(const Thread& thread, const SharedBytes& bytes, Reach reach) {
  Current current = begin(thread, bytes, {});
  note_visit(current);
  const u32 offset = bytes.address % kCellBytes;
  current.record.bytes = static_cast<u16>(((1U << bytes.count) - 1) << offset);
  const History& history = histories_[blocks_[bytes.rank].cells[bytes.address / kCellBytes]];
  for (const Record& earlier : std::span(history.records).first(history.writes)) {
    if ((earlier.bytes & current.record.bytes) == 0 || unknown_lanes(thread, earlier, reach) == 0) continue;
    const bool ordered = unknown_lanes(thread, earlier, Reach::ended) == 0;
    throw Finding(ordered ? Finding::Kind::missing_fence : Finding::Kind::race,
                  fmt::format("{}: {} uses {} with no {} since a {} wrote there\n  at {}{}",
                              scheduler_->name_of(thread), sites_->instruction(thread.site), describe_place(current),
                              ordered ? "fence" : "barrier", sites_->instruction(earlier.site),
                              sites_->describe(thread.site), describe_earlier(earlier, earlier.lanes)));
  }
}

inline void Races::check(const History& history, u32 address, const Current& current) {
  const Record& now = current.record;
  if (const u32 missing = now.bytes & ~history.written; missing != 0 && !now.writes && !unwritten_) {
    unwritten_ = current;
    first_unwritten_ = first_byte(address, missing);
  }
  for (const Record& earlier : std::span(history.records).first(now.writes ? history.records.size() : history.writes)) {
    if ((earlier.bytes & now.bytes) == 0) continue;
    // Threads that hold copies of a tile all store it, which does no harm.
    if (current.same_value && earlier.site == now.site) continue;
    const Reach reach = needed(earlier, now);
    if (unknown_lanes(*current.thread, earlier, reach) != 0) report(current, earlier, reach, address);
  }
}

// A read stands in for those of its warp that came before it, since whatever is ordered after it is after them too.
inline void Races::add_read(History& history, const Current& current) const {
  const Record& now = current.record;
  std::vector<Record>& records = history.records;
  const bool search_all = records.size() >= kManyReads;
  for (std::size_t i = records.size(); i-- > history.writes;) {
    Record& earlier = records[i];
    if (earlier.warp != now.warp && !search_all) break;
    if (earlier.warp != now.warp || (earlier.bytes & ~now.bytes) != 0) continue;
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

// The write stands in for all that it is ordered after.
inline void Races::add_write(History& history, const Current& current) const {
  const Record& now = current.record;
  std::vector<Record>& records = history.records;
  std::size_t kept = 0;
  history.writes = 0;
  for (Record earlier : records) {
    const bool is_twin = current.same_value && earlier.site == now.site && (earlier.bytes & now.bytes) != 0 &&
                         unknown_lanes(*current.thread, earlier, Reach::visible) != 0;
    if (!is_twin) earlier.bytes &= static_cast<u16>(~now.bytes);
    if (earlier.bytes == 0) continue;
    if (earlier.writes) ++history.writes;
    records[kept++] = earlier;
  }
  records.resize(kept);
  records.insert(records.begin() + history.writes++, now);
  history.written |= now.bytes;
}

// ---- Ends

void Races::end_thread(const Thread& thread) {
  order_->arrive(thread, blocks_[thread.warp->rank].ending, Reach::ended);
}

void Races::end_block(std::size_t rank) {
  const Block& block = blocks_[rank];
  for (const std::vector<Visit>* visits : {&block.loads, &block.visits}) {
    for (const auto& [record, address] : *visits) {
      if (record.lanes == 0) continue;
      const bool copies = record.ticket != kNoTicket;
      const Stamp stamp =
          copies ? order_->stamp_of(record.ticket) : Stamp{first_of(record, record.lanes).id, record.time};
      if (order_->has_ended(block.ending, stamp)) continue;
      throw Finding(copies ? Finding::Kind::unfinished : Finding::Kind::race,
                    fmt::format("block {} may end before {} at its shared address {:#x}: none of its threads waits for "
                                "that{}",
                                scheduler_->block_at(rank), sites_->instruction(record.site), address,
                                describe_earlier(record, record.lanes)));
    }
  }
}

void Races::end_cluster() {
  if (!unwritten_) return;
  throw Finding(Finding::Kind::unwritten,
                fmt::format("{} reads byte {:#x}, which nothing has written\n  at {}", describe(*unwritten_),
                            first_unwritten_, sites_->describe(unwritten_->record.site)));
}

// ---- Reports

std::string Races::describe_place(const Current& current) const {
  const bool own = current.bytes.rank == current.thread->warp->rank;
  return fmt::format("shared address {:#x}{}", current.bytes.address,
                     own ? "" : fmt::format(" of block {}", scheduler_->block_at(current.bytes.rank)));
}

std::string Races::describe(const Current& current) const {
  return fmt::format("{}: {} of {} bytes at {}", scheduler_->name_of(*current.thread),
                     sites_->instruction(current.record.site), current.bytes.count, describe_place(current));
}

std::string Races::describe_earlier(const Record& earlier, LaneMask lanes) const {
  return fmt::format("\n  the {} is by {}, at {}", sites_->instruction(earlier.site),
                     scheduler_->name_of(first_of(earlier, lanes)), sites_->describe(earlier.site));
}

void Races::report(const Current& current, const Record& earlier, Reach reach, u32 cell_address) const {
  const Thread& thread = *current.thread;
  const std::string_view other = sites_->instruction(earlier.site);
  const u32 byte = first_byte(cell_address, earlier.bytes & current.record.bytes);
  const auto finding = [&](Finding::Kind kind, const std::string& what) {
    return Finding(kind, fmt::format("{} {}\n  at {}{}", describe(current), what, sites_->describe(thread.site),
                                     describe_earlier(earlier, unknown_lanes(thread, earlier, reach))));
  };
  const char* verb = current.record.writes ? "writes" : "reads";
  if (reach == Reach::fenced && unknown_lanes(thread, earlier, Reach::visible) == 0) {
    throw finding(Finding::Kind::missing_fence,
                  fmt::format("{} byte {:#x} with no proxy fence since a {} wrote it", verb, byte, other));
  }
  if (earlier.writes && earlier.ticket != kNoTicket) {
    throw finding(Finding::Kind::unfinished,
                  fmt::format("{} byte {:#x}, which a {} may still be writing", verb, byte, other));
  }
  if (!earlier.writes && (earlier.ticket != kNoTicket || current.record.ticket != kNoTicket)) {
    throw finding(Finding::Kind::early_overwrite,
                  fmt::format("writes byte {:#x}, which a {} may still be reading", byte, other));
  }
  throw finding(Finding::Kind::race, fmt::format("{} byte {:#x}, and no barrier orders it with a {} that {} it", verb,
                                                 byte, other, earlier.writes ? "writes" : "reads"));
}

}  // namespace kachel::detail::sim
