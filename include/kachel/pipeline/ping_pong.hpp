// Ping-pong: groups of warps use the tensor cores one after the other, so that one multiplies while another does the
// rest. Left alone they would fall into step.
#pragma once

#include "kachel/tile/sync.hpp"

namespace kachel {

/// Groups of so many threads enter a section one at a time, round and round. It uses the barriers from id 8 on, which
/// only NVIDIA's GPUs have. With one group it does nothing.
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
