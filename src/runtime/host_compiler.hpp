// Compiles kernels for the simulator with the machine's own C++ compiler.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "runtime/cache.hpp"
#include "runtime/target.hpp"

namespace kachel::detail {

struct HostCompiler {
  std::vector<std::string> command;  ///< the program's path, and any further words of a setting like "ccache g++"
  std::string version;               ///< the first line that --version prints
};

/// KACHEL_CXX, else CXX, else the first of c++, g++ and clang++ on the PATH. Throws Unavailable.
HostCompiler find_host_compiler();

/// Debug information does not change the code, so an offset in one build finds its line in the other.
enum class DebugInfo : std::uint8_t { none, lines };

/// A shared library that exports the kernel, from the disk cache or the compiler. Throws Error with the compiler's log.
Compilation compile_for_simulator(const KernelSource& source, Arch arch, DebugInfo debug_info = DebugInfo::none);

}  // namespace kachel::detail
