// Remembers who wrote each byte of a memory and who has read it since, and throws a Finding for an access that is not
// ordered after those. It covers one cluster. Memory comes in cells of 16 bytes, whose owner keeps a HistoryId for
// each.
#pragma once

#include <bit>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "sim/check/counter.hpp"
#include "sim/check/order.hpp"
#include "sim/check/sites.hpp"
#include "sim/finding.hpp"

namespace kachel::detail::sim {

inline constexpr u32 kCellBytes = 16;

/// 0 is the history of a cell that nothing has touched.
using HistoryId = std::uint32_t;

struct Use {
  bool writes = false;
  bool atomic = false;        ///< an update that races with reads and writes, but not with its like
  Ticket ticket = kNoTicket;  ///< of an access that lasts until that operation finishes
  bool other_proxy = false;   ///< sees ordinary writes only after a proxy fence
  bool same_value = false;    ///< a write of what was there already
};

/// The accesses that some lanes of a warp made to the same bytes of a cell, at one time and site.
struct Record {
  LaneMask lanes = 0;
  Time time = 0;
  Ticket ticket = kNoTicket;
  Site site = 0;
  u16 bytes = 0;  ///< a bit for each
  u8 warp = 0;    ///< a cluster has at most 8 blocks of 32
  bool writes : 1 = false;
  bool atomic : 1 = false;
  bool other_proxy : 1 = false;
};

/// The access that is being checked.
struct Current {
  const Thread* thread = nullptr;
  Space space = Space::shared;
  std::size_t rank = 0;  ///< of the block whose shared memory it is
  Extent extent;
  Record record;  ///< with the bytes of the cell at hand
  bool same_value = false;
};

class Histories {
 public:
  /// What the current access made of the last cell's history.
  struct Change {
    HistoryId from = ~HistoryId{0};
    HistoryId to = 0;
  };

  Histories(const Scheduler& scheduler, const Order& order, Sites& sites)
      : scheduler_(&scheduler), order_(&order), sites_(&sites), histories_(1) {}

  /// All ids but 0 become invalid.
  void restart();

  /// At the thread's current site. The access is to whole cells, until the record says otherwise.
  Current begin(const Thread& thread, Space space, std::size_t rank, const Extent& extent, const Use& use) const {
    const Record record{.lanes = thread.bit,
                        .time = order_->time_of(thread),
                        .ticket = use.ticket,
                        .site = thread.site,
                        .bytes = kWholeCell,
                        .warp = static_cast<u8>(thread.warp->id),
                        .writes = use.writes,
                        .atomic = use.atomic,
                        .other_proxy = use.other_proxy};
    return {&thread, space, rank, extent, record, use.same_value};
  }

  /// Calls visit(address of the cell, last) for each cell of the access, with the record's bytes set.
  template <class Visit>
  static void for_each_cell(Current& current, const Visit& visit) {
    Change last;
    const std::uintptr_t first = current.extent.address;
    const std::uintptr_t end = first + current.extent.bytes;
    for (std::uintptr_t address = first / kCellBytes * kCellBytes; address < end; address += kCellBytes) {
      const auto covered = static_cast<u16>((1U << lesser<std::uintptr_t>(end - address, kCellBytes)) -
                                            (1U << (greater(address, first) - address)));
      if (current.record.bytes != covered) last = {};
      current.record.bytes = covered;
      visit(address, last);
    }
  }

  /// Checks the access to one cell, and records it.
  void touch(HistoryId& cell, std::uintptr_t address, const Current& current, Change& last) {
    if (cell == last.from) {
      move(cell, last.to);
    } else {
      change(cell, address, current, last);
    }
  }

  /// The writes, and then the other accesses with the newest last.
  std::span<const Record> records(HistoryId id) const { return histories_[id].records; }
  std::span<const Record> writes(HistoryId id) const { return records(id).first(histories_[id].writes); }
  u16 written_bytes(HistoryId id) const { return histories_[id].written; }
  void prefetch(HistoryId id) const { __builtin_prefetch(&histories_[id]); }

  bool is_known(const Thread& thread, const Record& record, Reach reach) const;
  const Thread& first_of(const Record& record, LaneMask lanes) const;

  /// Throws for the first read of shared memory that nothing had written. It is held back until now, because a write
  /// that comes later without a barrier between makes it a race, which says more.
  void end_cluster() const;

  std::string describe_place(const Current& current) const;
  std::string describe(const Current& current) const;
  std::string describe_earlier(const Record& earlier, LaneMask lanes) const;

 private:
  static constexpr u16 kWholeCell = 0xffff;

  /// What has happened to a cell. Cells with the same past share one, so that an access to a whole tile is checked and
  /// recorded once, and not for each of its cells.
  struct History {
    std::vector<Record> records;
    std::uint32_t cells = 0;
    u16 writes : 15 = 0;
    bool has_atomics : 1 = false;
    u16 written = 0;  ///< a bit for each byte
  };

  void move(HistoryId& cell, HistoryId to) {
    ++histories_[to].cells;
    if (--histories_[cell].cells == 0) unused_.push_back(cell);
    cell = to;
  }

  void change(HistoryId& cell, std::uintptr_t address, const Current& current, Change& last);
  HistoryId new_history(Space space);
  /// Those of the record's lanes whose access the thread does not know.
  LaneMask unknown_lanes(const Thread& thread, const Record& record, Reach reach) const;
  u16 check(const History& history, std::uintptr_t address, const Current& current);
  bool is_twin(const Record& earlier, const Current& current) const;
  bool can_be_ordered(const Record& earlier, const Current& current) const;
  bool is_ordered(const Record& earlier, const Current& current) const;
  u16 bytes_known_to_be_written(const History& history, const Current& current) const;
  void add_read(History& history, const Current& current) const;
  void add_write(History& history, const Current& current, u16 twin_bytes) const;
  [[noreturn]] void report(const Current& current, const Record& earlier, std::uintptr_t byte) const;

  const Scheduler* scheduler_;
  const Order* order_;
  Sites* sites_;
  std::vector<History> histories_;
  std::vector<HistoryId> unused_;
  std::optional<Current> unwritten_;
  std::uintptr_t first_unwritten_ = 0;
};

/// The address of the lowest of a cell's bytes whose bits are set.
inline std::uintptr_t first_byte(std::uintptr_t cell_address, u32 bytes) {
  return cell_address + static_cast<u32>(std::countr_zero(bytes));
}

/// "reads", "writes" or "updates".
inline const char* verb_of(bool writes, bool atomic) { return atomic ? "updates" : writes ? "writes" : "reads"; }

}  // namespace kachel::detail::sim
