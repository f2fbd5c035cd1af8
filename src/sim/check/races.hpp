// Remembers who wrote each byte of shared memory and who has read it since, and throws a Finding for an access that
// is not ordered after those.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "sim/check/order.hpp"
#include "sim/check/sites.hpp"
#include "sim/finding.hpp"

namespace kachel::detail::sim {

/// Bytes in the shared memory of the cluster's block with this rank.
struct SharedBytes {
  std::size_t rank = 0;
  u32 address = 0;
  u32 count = 0;
};

struct Use {
  bool writes = false;
  Ticket ticket = kNoTicket;  ///< of an access that lasts until that operation finishes
  bool other_proxy = false;   ///< sees ordinary writes only after a proxy fence
  bool same_value = false;    ///< a write of what was there already
};

class Races {
 public:
  /// Shared memory's addresses end at `end_address`.
  Races(const Scheduler& scheduler, Order& order, Sites& sites, u32 end_address);

  void restart();

  /// At the thread's current site.
  void access(const Thread& thread, const SharedBytes& bytes, const Use& use);
  /// The same for many pieces of 16 bytes, each at a multiple of 16, in the thread's own block.
  void read_pieces(const Thread& thread, std::span<const u32> addresses, const Use& use);
  /// For a use that races with no other, as of a barrier in memory: only the write that set it up must be known.
  void use_atomically(const Thread& thread, const SharedBytes& bytes, Reach reach);

  void end_thread(const Thread& thread);
  /// Its shared memory is gone, so some thread of it must have known that the others were done with it.
  void end_block(std::size_t rank);
  /// Throws for the first read of bytes that nothing had written. It is held back until now, because a write that
  /// comes later without a barrier between makes it a race, which says more.
  void end_cluster();

 private:
  static constexpr u32 kCellBytes = 16;
  using HistoryId = std::uint32_t;

  /// The accesses that some lanes of a warp made to the same bytes of a cell, at one time and site.
  struct Record {
    LaneMask lanes = 0;
    Time time = 0;
    Ticket ticket = kNoTicket;
    Site site = 0;
    u16 warp = 0;
    u16 bytes = 0;  ///< a bit for each
    bool writes = false;
    bool other_proxy = false;
  };

  /// What has happened to a cell. Cells with the same past share one, so that an access to a whole tile is checked and
  /// recorded once, and not for each of its cells.
  struct History {
    std::vector<Record> records;  ///< the writes, and then the reads with the newest last
    std::uint32_t cells = 0;
    u16 writes = 0;
    u16 written = 0;  ///< a bit for each byte
  };

  /// The access that is being checked.
  struct Current {
    const Thread* thread = nullptr;
    SharedBytes bytes;
    Record record;
    bool same_value = false;
  };

  /// What the current access made of the last cell's history.
  struct Change {
    HistoryId from = ~HistoryId{0};
    HistoryId to = 0;
  };

  struct Visit {
    Record record;
    u32 address = 0;
  };

  struct Block {
    std::vector<HistoryId> cells;
    Signal ending;
    std::vector<Visit> visits;  ///< of each thread of another block, the last access
    std::vector<Visit> loads;   ///< that a copy engine makes into this block
  };

  Current begin(const Thread& thread, const SharedBytes& bytes, const Use& use) const;
  void note_visit(const Current& current);
  void touch(HistoryId& cell, u32 address, const Current& current, Change& last);
  void change(HistoryId& cell, u32 address, const Current& current, Change& last);
  HistoryId new_history();
  void move(HistoryId& cell, HistoryId to);
  void check(const History& history, u32 address, const Current& current);
  void add_read(History& history, const Current& current) const;
  void add_write(History& history, const Current& current) const;
  static Reach needed(const Record& earlier, const Record& later);
  /// Those of the record's lanes whose access the thread does not know.
  LaneMask unknown_lanes(const Thread& thread, const Record& record, Reach reach) const;
  const Thread& first_of(const Record& record, LaneMask lanes) const;
  std::string describe_place(const Current& current) const;
  std::string describe(const Current& current) const;
  std::string describe_earlier(const Record& earlier, LaneMask lanes) const;
  [[noreturn]] void report(const Current& current, const Record& earlier, Reach reach, u32 cell_address) const;

  const Scheduler* scheduler_;
  Order* order_;
  Sites* sites_;
  std::vector<Block> blocks_;
  std::vector<History> histories_;  ///< the first is that of the cells that nothing has touched
  std::vector<HistoryId> unused_;
  std::optional<Current> unwritten_;
  u32 first_unwritten_ = 0;
};

}  // namespace kachel::detail::sim
