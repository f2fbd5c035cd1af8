// The target that runs kernels on an AMD GPU.
#pragma once

#include "runtime/target.hpp"

namespace kachel::detail {

/// Takes no lock once the device is open. Throws Unavailable, with a message that begins with "no", if the device is
/// missing or Kachel has no kernels for it.
Target& hip_target(int index);

}  // namespace kachel::detail
