// Compiles kernels for the simulator with the machine's own C++ compiler.
#pragma once

#include <cstdint>
#include <string>

#include "runtime/cache.hpp"
#include "runtime/compiler_program.hpp"
#include "runtime/target.hpp"

namespace kachel::detail {

/// KACHEL_CXX, else CXX, else the first of c++, g++ and clang++ on the PATH. Throws Unavailable.
CompilerProgram find_host_compiler();

/// Debug information does not change the code, so an offset in one build finds its line in the other.
enum class DebugInfo : std::uint8_t { none, lines };

/// The key of the entry that compile_for_simulator makes without debug information.
std::string simulator_cache_key(const KernelSource& source, Arch arch);

/// A shared library that exports the kernel, from the disk cache or the compiler. Throws Error with the compiler's log.
Compilation compile_for_simulator(const KernelSource& source, Arch arch, DebugInfo debug_info = DebugInfo::none);

}  // namespace kachel::detail
