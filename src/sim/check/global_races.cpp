#include "sim/check/global_races.hpp"

#include <fmt/format.h>

namespace kachel::detail::sim {

GlobalRaces::Cell& GlobalRaces::cell_at(std::uintptr_t address) {
  const std::uintptr_t cell = address / kCellBytes;
  if (last_page_ == nullptr || last_page_number_ != cell / kCellsInPage) {
    last_page_number_ = cell / kCellsInPage;
    last_page_ = &pages_[last_page_number_];
  }
  return (*last_page_)[cell % kCellsInPage];
}

void GlobalRaces::access(const Thread& thread, const Extent& extent, const Use& use) {
  Current current = histories_->begin(thread, Space::global, thread.warp->rank, extent, use);
  Histories::for_each_cell(current, [&](std::uintptr_t address, Histories::Change& last) {
    Cell& cell = cell_at(address);
    if (cell.footprints != 0 && check_footprints(cell, address, current)) return;
    if (cell.history == 0) touched_.push_back(&cell);
    histories_->touch(cell.history, address, current, last);
  });
}

/// Returns true if the access needs no record, since whatever races with it races with a footprint too.
bool GlobalRaces::check_footprints(const Cell& cell, std::uintptr_t address, const Current& current) const {
  const Record& now = current.record;
  // Bytes that this cluster has written as a twin of earlier ones hold the same value whichever block comes first.
  u32 settled = now.writes || now.atomic ? 0 : histories_->written_bytes(cell.history);
  u32 alike = 0;
  const auto is_twin = [&](const Footprint& earlier) { return current.same_value && earlier.site == now.site; };
  for (FootprintId id = cell.footprints; id != 0 && current.same_value; id = footprints_[id].next) {
    if (is_twin(footprints_[id])) settled |= footprints_[id].bytes;
  }
  for (FootprintId id = cell.footprints; id != 0; id = footprints_[id].next) {
    const Footprint& earlier = footprints_[id];
    if (!earlier.writes && !now.writes && earlier.atomic == now.atomic) {
      alike |= earlier.bytes;
    } else if (const u32 both = earlier.bytes & now.bytes & ~settled; both != 0) {
      report(current, earlier, first_byte(address, both));
    }
  }
  return (now.bytes & ~alike) == 0 && (now.bytes & settled) == 0;
}

void GlobalRaces::end_cluster() {
  for (Cell* cell : touched_) leave_footprints(*cell);
  touched_.clear();
}

void GlobalRaces::leave_footprints(Cell& cell) {
  Footprint gathered;
  for (const Record& record : histories_->records(cell.history)) {
    const auto block = static_cast<std::int32_t>(scheduler_->block_at(scheduler_->warp(record.warp).rank));
    if (gathered.site != record.site || gathered.block != block) {
      cell.footprints = prepend(cell.footprints, gathered);
      gathered = {.block = block, .site = record.site, .writes = record.writes, .atomic = record.atomic};
    }
    gathered.bytes |= record.bytes;
  }
  cell = {.footprints = prepend(cell.footprints, gathered)};
}

/// Leaves out the bytes that the list has for the same kind of access, which keeps it short.
GlobalRaces::FootprintId GlobalRaces::prepend(FootprintId list, Footprint footprint) {
  for (FootprintId id = list; id != 0; id = footprints_[id].next) {
    const Footprint& older = footprints_[id];
    if (older.writes == footprint.writes && older.atomic == footprint.atomic) footprint.bytes &= ~older.bytes;
  }
  if (footprint.bytes == 0) return list;
  footprint.next = list;
  const u64 key = (u64{list} << 32) + (u64{footprint.site} << 16) + footprint.bytes;
  FootprintId& id = recent_[(key * 0x9e3779b97f4a7c15 >> 40) % recent_.size()];
  if (footprints_[id] != footprint) {
    id = static_cast<FootprintId>(footprints_.size());
    footprints_.push_back(footprint);
  }
  return id;
}

void GlobalRaces::report(const Current& current, const Footprint& earlier, std::uintptr_t byte) const {
  const std::string_view other = sites_->instruction(earlier.site);
  throw Finding(Finding::Kind::race,
                fmt::format("{} {} byte {:#x}, which a {} of another block {}: blocks run in any order\n  at {}"
                            "\n  the {} is by block {}, at {}",
                            histories_->describe(current), verb_of(current.record.writes, current.record.atomic), byte,
                            other, verb_of(earlier.writes, earlier.atomic), sites_->describe(current.record.site),
                            other, earlier.block, sites_->describe(earlier.site)));
}

}  // namespace kachel::detail::sim
