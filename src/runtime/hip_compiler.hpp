// Compiles kernels for AMD GPUs with clang. None of this needs a GPU, or ROCm's headers and libraries.
#pragma once

#include <optional>
#include <string_view>

#include "runtime/compiled_kernel.hpp"
#include "runtime/compiler_program.hpp"
#include "runtime/target.hpp"

namespace kachel::detail {

/// For "gfx942", "gfx950" or "gfx1201".
std::optional<Arch> amd_arch_named(std::string_view name);

/// KACHEL_HIP_COMPILER, else the first with a linker of clang++-22 and ROCm's clang. Throws Unavailable.
CompilerProgram find_hip_compiler();

/// A code object. Goes through the disk cache. Throws Unavailable without a compiler that knows `arch`, BadCall for an
/// `arch` that is not AMD's, and Error with the log for a source that does not compile.
CompiledKernel compile_hip(const KernelSource& source, Arch arch);

/// From the remarks of -Rpass-analysis=kernel-resource-usage.
KernelResources parse_hip_resources(std::string_view log);

}  // namespace kachel::detail
