#include "base/process.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <csignal>
#include <filesystem>
#include <sstream>
#include <system_error>
#include <thread>

#include "base/environment.hpp"
#include "base/file_descriptor.hpp"
#include "base/interrupt.hpp"
#include "kachel/host/types.hpp"

namespace kachel::detail {
namespace {

bool is_executable(const std::string& path) {
  std::error_code ignored;
  return std::filesystem::is_regular_file(path, ignored) && access(path.c_str(), X_OK) == 0;
}

[[noreturn]] void throw_cannot_start(const std::string& program, int error) {
  throw Error(fmt::format("cannot start {}: {}", program, std::generic_category().message(error)));
}

/// Returns 0 or an errno value.
int spawn(std::vector<std::string>& command, int output, pid_t& child) {
  std::vector<char*> words;
  words.reserve(command.size() + 1);
  for (std::string& word : command) words.push_back(word.data());
  words.push_back(nullptr);

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, output, STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&actions, output, STDERR_FILENO);
  posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  // In a group of its own, the program can be ended with all that it starts. Ctrl-C in a terminal does not reach it, so
  // it does not fail under a caller that handles the signal and goes on.
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
  const int error = posix_spawn(&child, words.front(), &actions, &attributes, words.data(), environ);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  return error;
}

/// In a host program that ignores SIGCHLD there is no status to be had, and the result is that of success.
bool has_ended(pid_t child, int& status) { return waitpid(child, &status, WNOHANG) != 0; }

/// A compiler removes its temporary files on SIGTERM, so it gets a moment for that.
void end_group(pid_t child) {
  constexpr int kMostMilliseconds = 200;
  kill(-child, SIGTERM);
  int status = 0;
  for (int waited = 0; waited < kMostMilliseconds; ++waited) {
    if (has_ended(child, status)) return;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  kill(-child, SIGKILL);
  waitpid(child, &status, 0);
}

int wait_for(pid_t child) {
  int status = 0;
  try {
    wait_until([&] { return has_ended(child, status); });
  } catch (...) {
    end_group(child);
    throw;
  }
  return status;
}

}  // namespace

std::optional<std::string> find_program(const std::string& name) {
  if (name.find('/') != std::string::npos) return is_executable(name) ? std::optional(name) : std::nullopt;
  std::istringstream folders(environment("PATH").value_or("/usr/bin:/bin"));
  for (std::string folder; std::getline(folders, folder, ':');) {
    std::string path = std::filesystem::path(folder) / name;
    if (is_executable(path)) return path;
  }
  return std::nullopt;
}

ProcessResult run_process(std::vector<std::string> command) {
  // A pipe would not reach its end while a child that another thread forked meanwhile held a copy of it.
  const FileDescriptor log(memfd_create("kachel-output", MFD_CLOEXEC));
  if (!log.is_open()) throw_cannot_start(command.front(), errno);
  pid_t child = 0;
  if (const int error = spawn(command, log.number(), child)) throw_cannot_start(command.front(), error);
  const int status = wait_for(child);
  std::string output = log.read_all().value_or("");
  if (WIFSIGNALED(status)) output += fmt::format("{} was ended by signal {}\n", command.front(), WTERMSIG(status));
  return {status == 0, std::move(output)};
}

}  // namespace kachel::detail
