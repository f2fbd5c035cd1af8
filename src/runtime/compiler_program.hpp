// Runs a compiler that is a program of its own, on a copy of the embedded headers.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/process.hpp"
#include "runtime/cache.hpp"
#include "runtime/target.hpp"

namespace kachel::detail {

using Command = std::vector<std::string>;

struct CompilerProgram {
  Command command;      ///< the program's path, and any further words of a setting like "ccache g++"
  std::string version;  ///< the first line that --version prints
};

/// The words around the reason why there is no compiler.
struct CompilerNeed {
  std::string_view need;    ///< such as "the simulator needs a C++20 compiler"
  std::string_view remedy;  ///< whole sentences
  int oldest_clang = 0;

  /// Throws Unavailable.
  [[noreturn]] void refuse(std::string_view reason, std::string_view output = {}) const;
};

Command with(Command command, const Command& arguments);

/// Nothing if the variable is unset. It holds a program, whose path may have spaces, or else a program and its first
/// arguments. Throws Unavailable if it holds neither.
std::optional<Command> command_in(const char* variable, const CompilerNeed& need);

/// Asks a compiler about itself. An answer is cut to its first line and remembered, and a failure is neither.
ProcessResult ask(const Command& command, const std::string& question);

/// The 19 of "AMD clang version 19.0.0git". Nothing for another compiler.
std::optional<int> clang_version(const CompilerProgram& compiler);

/// Throws Unavailable if the program does not tell its version, or is too old a clang.
CompilerProgram identify(const Command& command, const CompilerNeed& need);

/// Compiles in a temporary folder, which the log and the binary do not mention. `target` completes "could not compile
/// the kernel for", in the Error that holds the log.
Compilation run_compiler(const Command& command, const KernelSource& source, std::string_view target);

}  // namespace kachel::detail
