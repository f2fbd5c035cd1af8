// Counts one launch's requests to memory. Lanes run one after another, so their accesses are put together afterwards:
// the n-th of each lane at a site, since the warp last met, make one request.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "sim/check/tally.hpp"

namespace kachel::detail::sim {

struct MemoryGeometry {
  u32 read_banks = 32;  ///< for reads of 8 bytes or more
  u32 banks = 32;
  u32 bank_bytes = 4;
  u32 sector_bytes = 0;
  /// Reads of 16 bytes are served as on gfx9: not neighbours, but fours from each half of 32 lanes go together.
  bool pairs_wide_reads = false;
};

enum class Space : std::uint8_t { shared, global };

/// Bytes that are asked for. A lane that sits a request out asks for none.
struct Extent {
  std::uintptr_t address = 0;
  u32 bytes = 0;
};

class Counter {
 public:
  Counter(const Scheduler& scheduler, const MemoryGeometry& geometry);

  /// At the thread's current site.
  void add(const Thread& thread, Space space, const Extent& extent, bool writes);
  /// A request to global memory that one thread makes alone.
  void add_whole(const Thread& thread, std::span<const Extent> extents);

  void meet(const Warp& warp);
  /// Counts what the warps have asked for since they last met.
  void flush();

  void add_to(Tally& tally, Sites& sites);

 private:
  struct Pending {
    Site site = 0;
    Space space = Space::shared;
    bool writes = false;
    std::vector<std::vector<Extent>> lanes;
  };

  struct WarpRequests {
    std::vector<Pending> pending;
    std::size_t used = 0;  ///< the others are kept for their memory
  };

  Counts& counts_at(Site site);
  void count(const Pending& pending);
  void count_shared(std::span<const Extent> lanes, bool writes, Counts& counts);
  void count_global(std::span<const Extent> extents, Counts& counts);

  const Scheduler* scheduler_;
  MemoryGeometry geometry_;
  std::vector<WarpRequests> warps_;
  std::vector<Counts> sites_;
  std::vector<Extent> request_;
  std::vector<Extent> sorted_;
  std::vector<std::uintptr_t> words_;
  std::vector<std::int64_t> per_bank_;
};

}  // namespace kachel::detail::sim
