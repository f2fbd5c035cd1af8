// The checks of a launch whose sizes a user has chosen, which are the same for every target and language.
#pragma once

#include "kachel/host/launch.hpp"
#include "runtime/target.hpp"

namespace kachel::detail {

/// Gives the launch without its arguments and regions. Throws BadCall for options that the target cannot take.
Launch checked_launch(const KernelClass& kernel, const LaunchOptions& options, const Target& target);

}  // namespace kachel::detail
