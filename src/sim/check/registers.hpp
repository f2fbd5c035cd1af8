// The registers that a running matrix instruction owns. The sums are taken aside, and a marked NaN stands in their
// place. A tile reports any use of the mark (see kachel/sim/words.hpp). In a plain array a write removes it, and a read
// carries it along, also through arithmetic, to the next instruction that takes the value.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "sim/check/sites.hpp"

namespace kachel::detail::sim {

class Registers {
 public:
  Registers(const Scheduler& scheduler, Sites& sites) : scheduler_(&scheduler), sites_(&sites) {}

  void restart();

  /// The thread starts an operation on `count` words of sums, and returns where they now lie. `operand` must not change
  /// until the operation finishes.
  void* start(const Thread& thread, void* sums, std::size_t count, bool reads_sums, std::span<const u32> operand);
  /// Operations finish in the order in which they started. After the last one on them, the sums come back.
  void finish_oldest(const Thread& thread);

  /// Whether one of the words came from sums that were not ready.
  bool is_marked(const Thread& thread, std::span<const u32> words) const;
  [[noreturn]] void report_marked(const Thread& thread) const;
  [[noreturn]] void report_use(const Thread& thread, const void* sum) const;

  /// The tile must not change until the thread's next operation has finished, with the others of its group.
  void lend(const Thread& thread, const void* tile);
  bool is_lent(const Thread& thread, const void* tile) const;
  [[noreturn]] void report_lent(const Thread& thread, const void* tile) const;

  void end_thread(const Thread& thread) const;

 private:
  struct Sums {
    void* place = nullptr;
    std::vector<u32> values;
    int operations = 0;
  };

  /// An operand's values, and its metadata if it is sparse.
  using Tiles = std::array<const void*, 2>;

  struct Operation {
    void* sums = nullptr;
    Site site = 0;
    std::span<const u32> operand;
    u64 operand_hash = 0;
    Tiles lent = {};
  };

  struct Lane {
    std::vector<Sums> sums;
    std::vector<Operation> running;
    Tiles lent = {};     ///< to the next operation
    Site last_site = 0;  ///< 0 until the first operation
  };

  const Operation* borrower(const Thread& thread, const void* tile) const;
  void expect_untouched(const Thread& thread, const Sums& sums) const;
  [[noreturn]] void report(const Thread& thread, Site operation, const std::string& what) const;

  const Scheduler* scheduler_;
  Sites* sites_;
  std::vector<Lane> lanes_;
};

}  // namespace kachel::detail::sim
