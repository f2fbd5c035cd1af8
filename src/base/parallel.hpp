// A loop over all of the machine's cores.
#pragma once

#include <cstddef>
#include <functional>

namespace kachel::detail {

/// How many threads in_parallel uses at most.
std::size_t parallel_workers();

/// Calls `body` for each index below `count`, on threads that have ended when it returns. The first exception, or an
/// interruption of the caller, interrupts the calls that are running, drops the rest, and is thrown here.
void in_parallel(std::size_t count, const std::function<void(std::size_t)>& body);

}  // namespace kachel::detail
