#include "sim/check/shared_races.hpp"

#include <fmt/format.h>

namespace kachel::detail::sim {

SharedRaces::SharedRaces(const Scheduler& scheduler, Order& order, Histories& histories, Sites& sites, u32 end_address)
    : scheduler_(&scheduler), order_(&order), histories_(&histories), sites_(&sites), blocks_(scheduler.block_count()) {
  for (Block& block : blocks_) block.cells.resize(ceil_div(end_address, kCellBytes));
}

void SharedRaces::restart() {
  for (Block& block : blocks_) {
    block.cells.assign(block.cells.size(), {});
    block.ending = {};
    block.visits.assign(blocks_.size() > 1 ? scheduler_->thread_count() : 0, {});
    block.loads.clear();
  }
}

// ---- Accesses

void SharedRaces::note_visit(const Current& current, Reach needed) {
  Block& block = blocks_[current.rank];
  const auto address = static_cast<u32>(current.extent.address);
  if (current.record.writes && current.record.other_proxy) {
    block.loads.push_back({current.record, address});
  } else if (current.rank != current.thread->warp->rank) {
    block.visits[current.thread->id] = {current.record, address, needed};
  }
}

void SharedRaces::access(const Thread& thread, const SharedBytes& bytes, const Use& use) {
  Current current = begin(thread, bytes, use);
  note_visit(current);
  HistoryId* const cells = blocks_[bytes.rank].cells.data();
  Histories::for_each_cell(current, [&](std::uintptr_t address, Histories::Change& last) {
    histories_->touch(cells[address / kCellBytes], address, current, last);
  });
}

void SharedRaces::read_pieces(const Thread& thread, std::span<const u32> addresses, const Use& use) {
  Current current = begin(thread, {thread.warp->rank, 0, kCellBytes}, use);
  HistoryId* const cells = blocks_[thread.warp->rank].cells.data();
  // Where threads stored the tile, each cell has a history of its own, and fetching those is most of the cost.
  if (cells[addresses.front() / kCellBytes] != cells[addresses[1] / kCellBytes]) {
    for (const u32 address : addresses) histories_->prefetch(cells[address / kCellBytes]);
    for (const u32 address : addresses) {
      const std::span<const Record> records = histories_->records(cells[address / kCellBytes]);
      __builtin_prefetch(records.data());
      __builtin_prefetch(records.data() + records.size());
    }
  }
  Histories::Change last;
  for (const u32 address : addresses) {
    current.extent.address = address;
    histories_->touch(cells[address / kCellBytes], address, current, last);
  }
}

void SharedRaces::use_atomically(const Thread& thread, const SharedBytes& bytes, Reach reach, Ticket ticket) {
  const Current current = begin(thread, bytes, {});
  // An operation is done with its barrier when it finishes, which end_block checks with the block's loads.
  // A thread's arrival in another block can queue behind its block's global stores, and only what orders those will do.
  if (ticket == kNoTicket) note_visit(current, Reach::global);
  const u32 used = ((1U << bytes.count) - 1) << (bytes.address % kCellBytes);
  for (const Record& earlier : histories_->writes(blocks_[bytes.rank].cells[bytes.address / kCellBytes])) {
    if ((earlier.bytes & used) == 0 || histories_->is_known(thread, earlier, reach)) continue;
    const bool ordered = histories_->is_known(thread, earlier, Reach::ended);
    throw Finding(
        ordered ? Finding::Kind::missing_fence : Finding::Kind::race,
        fmt::format("{}: {} uses {} with no {} since a {} wrote there\n  at {}{}", scheduler_->name_of(thread),
                    sites_->instruction(thread.site), histories_->describe_place(current),
                    ordered ? "fence" : "barrier", sites_->instruction(earlier.site), sites_->describe(thread.site),
                    histories_->describe_earlier(earlier, earlier.lanes)));
  }
}

// ---- Ends

void SharedRaces::end_thread(const Thread& thread) { order_->arrive(thread, blocks_[thread.warp->rank].ending); }

void SharedRaces::end_block(std::size_t rank) {
  const Block& block = blocks_[rank];
  for (const std::vector<Visit>* visits : {&block.loads, &block.visits}) {
    for (const auto& [record, address, needed] : *visits) {
      if (record.lanes == 0) continue;
      const bool copies = record.ticket != kNoTicket;
      const Stamp stamp =
          copies ? order_->stamp_of(record.ticket) : Stamp{histories_->first_of(record, record.lanes).id, record.time};
      if (order_->has_ended(block.ending, stamp, needed)) continue;
      throw Finding(copies ? Finding::Kind::unfinished : Finding::Kind::race,
                    fmt::format("block {} may end before {} at its shared address {:#x}: none of its threads waits for "
                                "that{}",
                                scheduler_->block_at(rank), sites_->instruction(record.site), address,
                                histories_->describe_earlier(record, record.lanes)));
    }
  }
}

}  // namespace kachel::detail::sim
