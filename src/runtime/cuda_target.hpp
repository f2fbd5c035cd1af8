// The target that runs kernels on an NVIDIA GPU.
#pragma once

#include "runtime/target.hpp"

namespace kachel::detail {

/// Takes no lock once the device is open. Throws Unavailable, with a message that begins with "no", if the device is
/// missing or too old.
Target& cuda_target(int index);

/// What that device's kernels are compiled for, such as "sm_90a".
const std::string& cuda_gpu_arch(int index);

/// Launches a kernel that was compiled with the program. `find_function` gives its CUfunction in the current context.
void launch_on_cuda(int index, void* (*find_function)(), const Launch& launch);

}  // namespace kachel::detail
