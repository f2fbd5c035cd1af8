// Picks the compiler for a target, or for a GPU that need not be there.
#pragma once

#include <string>
#include <string_view>

#include "runtime/cuda_target.hpp"
#include "runtime/hip_compiler.hpp"
#include "runtime/host_compiler.hpp"
#include "runtime/nvrtc.hpp"

namespace kachel::detail {

/// `gpu_arch` is such as "sm_90a" or "gfx942".
inline CompiledKernel compile_for(std::string_view gpu_arch, const KernelSource& source) {
  const auto amd = amd_arch_named(gpu_arch);
  return amd ? compile_hip(source, *amd) : compile_cuda(source, gpu_arch);
}

/// Gives the bytes that the target loads for this source, which it then finds in the disk cache.
inline std::string binary_for(const Target& target, const KernelSource& source) {
  switch (target.device().kind) {
    case Device::Kind::cuda: return compile_cuda(source, cuda_gpu_arch(target.device().index)).binary;
    case Device::Kind::hip: return compile_hip(source, target.hardware().arch).binary;
    default: return compile_for_simulator(source, target.hardware().arch).binary;
  }
}

}  // namespace kachel::detail
