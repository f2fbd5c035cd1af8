// The checker's parts for one launch. They know no instruction set, and no width of a warp: a machine tells them what
// its instructions do.
#pragma once

#include <optional>

#include "sim/check/counter.hpp"
#include "sim/check/global_races.hpp"
#include "sim/check/order.hpp"
#include "sim/check/registers.hpp"
#include "sim/check/shared_races.hpp"
#include "sim/check/sites.hpp"

namespace kachel::detail::sim {

struct CheckOptions {
  bool checks = false;
  bool counts = false;
  DebugBuild debug_build;
};

struct Checker {
  /// Shared memory's addresses end at `end_address`.
  Checker(const Scheduler& scheduler, const CheckOptions& options, const MemoryGeometry& geometry, u32 end_address)
      : sites(options.debug_build),
        order(scheduler),
        histories(scheduler, order, sites),
        shared(scheduler, order, histories, sites, end_address),
        global(scheduler, histories, sites),
        registers(scheduler, sites) {
    if (options.counts) counter.emplace(scheduler, geometry);
  }
  Checker(const Checker&) = delete;
  Checker& operator=(const Checker&) = delete;

  void start_cluster() {
    order.restart();
    histories.restart();
    shared.restart();
    registers.restart();
  }

  void end_cluster() {
    if (counter) counter->flush();
    histories.end_cluster();
    global.end_cluster();
  }

  /// All lanes are at one instruction, which orders their accesses.
  void meet(const Warp& warp) {
    order.meet(warp);
    if (counter) counter->meet(warp);
  }

  void end_thread(const Thread& thread) {
    registers.end_thread(thread);
    shared.end_thread(thread);
  }

  Sites sites;
  Order order;
  Histories histories;
  SharedRaces shared;
  GlobalRaces global;
  Registers registers;
  std::optional<Counter> counter;
};

}  // namespace kachel::detail::sim
