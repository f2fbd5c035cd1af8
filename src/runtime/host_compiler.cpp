#include "runtime/host_compiler.hpp"

#include <fmt/format.h>
#include <sys/utsname.h>

namespace kachel::detail {
namespace {

constexpr CompilerNeed kNeed = {
    .need = "the simulator needs a C++20 compiler",
    .remedy = "Install one (on Debian or Ubuntu: sudo apt-get install g++), or set KACHEL_CXX to its path."};

Command find_command() {
  for (const char* variable : {"KACHEL_CXX", "CXX"}) {
    if (const auto command = command_in(variable, kNeed)) return *command;
  }
  for (const char* name : {"c++", "g++", "clang++"}) {
    if (const auto program = find_program(name)) return {*program};
  }
  kNeed.refuse("none of c++, g++ and clang++ is on the PATH");
}

/// Machines with different processors can share a home folder and a compiler's version.
std::string processor() {
  utsname system = {};
  uname(&system);
  return system.machine;
}

}  // namespace

CompilerProgram find_host_compiler() { return identify(find_command(), kNeed); }

Compilation compile_for_simulator(const KernelSource& source, Arch arch, DebugInfo debug_info) {
  const CompilerProgram compiler = find_host_compiler();
  // The checker finds an instruction's callers by the frame pointers.
  Command command =
      with(compiler.command, {"-std=c++20", "-O1", "-fPIC", "-shared", "-fvisibility=hidden", "-fno-strict-aliasing",
                              "-ffp-contract=off", "-fno-omit-frame-pointer", "-fno-optimize-sibling-calls",
                              fmt::format("-DKACHEL_ARCH={}", traits_of(arch).name)});
  if (debug_info == DebugInfo::lines) command = with(command, {"-gdwarf-4", "-g1"});
  const std::string key = cache_key(source, compiler.version + " " + processor(), command);
  return cached(key, [&] { return run_compiler(command, source, "the simulator"); });
}

}  // namespace kachel::detail
