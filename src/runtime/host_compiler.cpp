#include "runtime/host_compiler.hpp"

#include <fmt/format.h>
#include <sys/utsname.h>

#include <cctype>

namespace kachel::detail {
namespace {

constexpr CompilerNeed kNeed = {
    .need = "the simulator needs a C++20 compiler",
    .remedy = "Install one (on Debian or Ubuntu: sudo apt-get install g++), or set KACHEL_CXX to its path.",
    .oldest_clang = 12};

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

/// Such as "c++ (Debian 12.2.0-14) 12.2.0".
bool is_gcc(const CompilerProgram& compiler) {
  const std::size_t end = compiler.version.find(") ");
  return !clang_version(compiler) && end != std::string::npos && std::isdigit(compiler.version[end + 2]) != 0;
}

Command command_for(const CompilerProgram& compiler, Arch arch, DebugInfo debug_info) {
  // The checker finds an instruction's callers by the frame pointers.
  Command command =
      with(compiler.command, {"-std=c++20", "-O1", "-fPIC", "-shared", "-fvisibility=hidden", "-fno-strict-aliasing",
                              "-ffp-contract=off", "-fno-omit-frame-pointer", "-fno-optimize-sibling-calls",
                              fmt::format("-DKACHEL_ARCH={}", traits_of(arch).name)});
  // These passes take over a tenth of a compile. They gain little, as a simulation spends its time in the library.
  if (is_gcc(compiler)) {
    command = with(command, {"-fno-tree-pta", "-fno-ipa-modref", "-fno-ipa-pure-const", "-fno-tree-dse", "-fno-dse",
                             "-fno-tree-dominator-opts", "-fno-tree-loop-optimize", "-fno-thread-jumps"});
  }
  return debug_info == DebugInfo::lines ? with(command, {"-gdwarf-4", "-g1"}) : command;
}

std::string key_for(const KernelSource& source, const CompilerProgram& compiler, const Command& command) {
  return cache_key(source, compiler.version + " " + processor(), command);
}

}  // namespace

CompilerProgram find_host_compiler() { return identify(find_command(), kNeed); }

std::string simulator_cache_key(const KernelSource& source, Arch arch) {
  const CompilerProgram compiler = find_host_compiler();
  return key_for(source, compiler, command_for(compiler, arch, DebugInfo::none));
}

Compilation compile_for_simulator(const KernelSource& source, Arch arch, DebugInfo debug_info) {
  const CompilerProgram compiler = find_host_compiler();
  const Command command = command_for(compiler, arch, debug_info);
  return cached(key_for(source, compiler, command), [&] { return run_compiler(command, source, "the simulator"); });
}

}  // namespace kachel::detail
