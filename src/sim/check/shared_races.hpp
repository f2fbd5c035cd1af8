// Races in the shared memory of one cluster, and between its uses and the end of its block.
#pragma once

#include <span>
#include <vector>

#include "sim/check/histories.hpp"

namespace kachel::detail::sim {

/// Bytes in the shared memory of the cluster's block with this rank.
struct SharedBytes {
  std::size_t rank = 0;
  u32 address = 0;
  u32 count = 0;
};

class SharedRaces {
 public:
  /// Shared memory's addresses end at `end_address`.
  SharedRaces(const Scheduler& scheduler, Order& order, Histories& histories, Sites& sites, u32 end_address);

  void restart();

  /// At the thread's current site.
  void access(const Thread& thread, const SharedBytes& bytes, const Use& use);
  /// The same for many pieces of 16 bytes, each at a multiple of 16, in the thread's own block.
  void read_pieces(const Thread& thread, std::span<const u32> addresses, const Use& use);
  /// For a use that races with no other, as of a barrier in memory: only the write that set it up must be known. With a
  /// ticket, it is that operation which uses the bytes.
  void use_atomically(const Thread& thread, const SharedBytes& bytes, Reach reach, Ticket ticket);

  void end_thread(const Thread& thread);
  /// Its shared memory is gone, so some thread of it must have known that the others were done with it.
  void end_block(std::size_t rank);

 private:
  struct Visit {
    Record record;
    u32 address = 0;
    Reach needed = Reach::ended;
  };

  struct Block {
    std::vector<HistoryId> cells;
    Signal ending;
    std::vector<Visit> visits;  ///< of each thread of another block, the last access
    std::vector<Visit> loads;   ///< that a copy engine makes into this block
  };

  Current begin(const Thread& thread, const SharedBytes& bytes, const Use& use) const {
    return histories_->begin(thread, Space::shared, bytes.rank, {bytes.address, bytes.count}, use);
  }

  void note_visit(const Current& current, Reach needed = Reach::ended);

  const Scheduler* scheduler_;
  Order* order_;
  Histories* histories_;
  Sites* sites_;
  std::vector<Block> blocks_;
};

}  // namespace kachel::detail::sim
