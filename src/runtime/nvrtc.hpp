// Compiles kernels for NVIDIA GPUs. None of this needs a GPU.
#pragma once

#include <filesystem>
#include <string_view>

#include "runtime/compiled_kernel.hpp"
#include "runtime/target.hpp"

namespace kachel::detail {

/// `gpu_arch` is such as "sm_90a" or "sm_80". Goes through the disk cache. Throws Unavailable without NVRTC, BadCall
/// for an architecture that NVRTC does not know, and Error with the log for a source that does not compile.
CompiledKernel compile_cuda(const KernelSource& source, std::string_view gpu_arch);

KernelResources parse_resources(std::string_view log);

/// One more folder to look for NVRTC in, after the usual ones. It has no effect once NVRTC has been found.
void add_nvrtc_folder(const std::filesystem::path& folder);

}  // namespace kachel::detail
