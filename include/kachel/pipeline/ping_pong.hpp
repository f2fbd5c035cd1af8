// In ping-pong, groups of warps take turns at the tensor cores, so that one multiplies while another does its other
// work. Without the barriers they would drift into lockstep.
#pragma once

#include "kachel/tile/sync.hpp"

namespace kachel {

/// Lets groups of Threads threads into a section one at a time, round robin. It uses the named barriers from id 8 on,
/// which only NVIDIA's GPUs have. With one group it does nothing.
template <int Groups, int Threads>
class PingPong {
 public:
  KACHEL_DEVICE explicit PingPong(int group) : group_(group) {}

  /// All the groups call this once. It lets group 0 go first.
  KACHEL_DEVICE void start() const {
    if (group_ == Groups - 1) pass_on();
  }

  KACHEL_DEVICE void wait() const {
    if constexpr (Groups > 1) detail::arch::sync_threads(kFirstId + group_, 2 * Threads);
  }

  KACHEL_DEVICE void pass_on() const {
    if constexpr (Groups > 1) {
      detail::arch::pass_threads(kFirstId + (group_ + 1 == Groups ? 0 : group_ + 1), 2 * Threads);
    }
  }

 private:
  static constexpr int kFirstId = 8;
  static_assert(kFirstId + Groups <= 16, "a block has barriers for a ping-pong of up to 8 groups");

  int group_;
};

}  // namespace kachel
