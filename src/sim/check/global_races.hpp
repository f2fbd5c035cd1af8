// Races in global memory. Within a cluster it has histories, as shared memory does. Nothing orders two clusters, so of
// those that have ended it is enough to know which bytes they touched, and how.
#pragma once

#include <array>
#include <cstdint>
#include <unordered_map>
#include <vector>

#include "sim/check/histories.hpp"

namespace kachel::detail::sim {

class GlobalRaces {
 public:
  GlobalRaces(const Scheduler& scheduler, Histories& histories, Sites& sites)
      : scheduler_(&scheduler), histories_(&histories), sites_(&sites), footprints_(1) {}

  /// At the thread's current site.
  void access(const Thread& thread, const Extent& extent, const Use& use);

  /// Comes before the histories restart.
  void end_cluster();

 private:
  static constexpr std::size_t kCellsInPage = 64;
  using FootprintId = std::uint32_t;

  /// What a block that has ended did to a cell at one site. Lists of them never change, so cells can share one.
  struct Footprint {
    FootprintId next = 0;  ///< 0 ends the list
    std::int32_t block = 0;
    Site site = 0;
    u16 bytes = 0;
    bool writes = false;
    bool atomic = false;

    bool operator==(const Footprint&) const = default;
  };

  struct Cell {
    HistoryId history = 0;
    FootprintId footprints = 0;
  };

  using Page = std::array<Cell, kCellsInPage>;

  Cell& cell_at(std::uintptr_t address);
  bool check_footprints(const Cell& cell, std::uintptr_t address, const Current& current) const;
  void leave_footprints(Cell& cell);
  FootprintId prepend(FootprintId list, Footprint footprint);
  [[noreturn]] void report(const Current& current, const Footprint& earlier, std::uintptr_t byte) const;

  const Scheduler* scheduler_;
  Histories* histories_;
  Sites* sites_;
  std::unordered_map<std::uintptr_t, Page> pages_;
  std::uintptr_t last_page_number_ = 0;
  Page* last_page_ = nullptr;
  std::vector<Cell*> touched_;  ///< by this cluster
  std::vector<Footprint> footprints_;
  std::array<FootprintId, 1024> recent_ = {};  ///< by hash, since many cells get the same footprints
};

}  // namespace kachel::detail::sim
