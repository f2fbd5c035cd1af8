// Runs other programs. No shell is involved, so no argument needs quoting.
#pragma once

#include <optional>
#include <string>
#include <vector>

namespace kachel::detail {

/// `name` itself if it has a slash, else its first match on the PATH. Nothing if that is no executable file.
std::optional<std::string> find_program(const std::string& name);

struct ProcessResult {
  bool succeeded = false;
  std::string output;  ///< stdout and stderr together, and the signal if one ended the program
};

/// Waits for the program, whose path is the command's first word. Throws Error if it cannot be started. An
/// interruption ends the program too.
ProcessResult run_process(std::vector<std::string> command);

}  // namespace kachel::detail
