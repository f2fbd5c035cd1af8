// The target that runs kernels on an AMD GPU.
#pragma once

#include "runtime/target.hpp"

namespace kachel::detail {

/// Takes no lock once the device is open. Throws Unavailable, with a message that begins with "no", if the device is
/// missing or Kachel has no kernels for it.
Target& hip_target(int index);

/// Loads a kernel of a code object that lies in the program. It is remembered by the object's digest, and not by its
/// address, which another library may get once this one is unloaded.
const Kernel& hip_kernel_in(int index, std::string_view code_object, const char* digest, const std::string& symbol);

}  // namespace kachel::detail
