// Turns a lack of memory into a refusal.
#pragma once

#include <cstddef>
#include <memory>

#include "runtime/target.hpp"

namespace kachel::detail::cli {

class OutOfMemory : public BadCall {
 public:
  using BadCall::BadCall;
};

/// Target::allocate, but it throws OutOfMemory.
std::shared_ptr<void> allocate(Target& target, std::size_t bytes);

/// Throws OutOfMemory unless the target has that much to spare. A double, as sums of sizes can pass 2^64.
void check_memory(Target& target, double bytes);

}  // namespace kachel::detail::cli
