// One launch of a kernel, as a GPU and the simulator both take it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "kachel/host/types.hpp"

namespace kachel::detail {

/// Memory that a launch may touch. The simulator reports any access to global memory outside of these.
struct Region {
  const void* begin = nullptr;
  std::size_t bytes = 0;
  bool writable = false;
  bool readable_early = false;  ///< may be read in an overlapped launch before wait_for_previous_kernel()
};

struct Launch {
  std::int64_t blocks = 1;
  int threads = 0;
  int cluster = 1;  ///< blocks in a cluster; divides `blocks`
  int shared_bytes = 0;
  bool overlap = false;  ///< may start before the previous kernel of the stream has ended; ignored before sm90
  Stream stream = nullptr;
  const void* arguments = nullptr;  ///< the kernel's one parameter
  std::span<const Region> regions = {};
};

/// When the simulator's asynchronous operations take effect: at once, or as late as the kernel's waits allow.
enum class Completion : std::uint8_t { early, late };

}  // namespace kachel::detail
