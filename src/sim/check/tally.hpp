// Bank conflicts and global-memory sectors for each source line.
#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "sim/check/sites.hpp"

namespace kachel::detail::sim {

/// A request is one instruction of one warp, or one box of a copy engine.
struct Counts {
  std::int64_t shared_requests = 0;
  std::int64_t bank_conflicts = 0;  ///< passes through the banks beyond the one that each part of a request needs
  std::int64_t global_requests = 0;
  std::int64_t sectors = 0;
  std::int64_t fewest_sectors = 0;  ///< that could hold each request's bytes

  Counts& operator+=(const Counts& other);
  bool operator==(const Counts&) const = default;
};

using LineCounts = std::map<SourceLine, Counts>;

/// While it lives, the simulated launches of this host thread are checked and counted. A launch that ends with a
/// finding counts as far as it came.
class Tally {
 public:
  Tally();
  Tally(const Tally&) = delete;
  Tally& operator=(const Tally&) = delete;
  ~Tally();

  /// This host thread's newest, or null.
  static Tally* current();

  void add(const SourceLine& line, const Counts& counts) { lines_[line] += counts; }
  const LineCounts& lines() const { return lines_; }

 private:
  Tally* outer_;
  LineCounts lines_;
};

/// Such as "64 shared requests, 0 bank conflicts; 32 global requests, 256 sectors (128 at best)".
std::string to_string(const Counts& counts);

}  // namespace kachel::detail::sim
