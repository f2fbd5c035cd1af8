#include "base/process.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <filesystem>
#include <sstream>
#include <system_error>

#include "base/environment.hpp"
#include "kachel/kachel.hpp"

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
  const int error = posix_spawn(&child, words.front(), &actions, nullptr, words.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  return error;
}

std::string read_to_end(int descriptor) {
  std::string text;
  std::array<char, 4096> buffer = {};
  while (true) {
    const ssize_t count = read(descriptor, buffer.data(), buffer.size());
    if (count > 0) {
      text.append(buffer.data(), count);
    } else if (count == 0 || errno != EINTR) {
      return text;
    }
  }
}

/// In a host program that ignores SIGCHLD there is no status to be had, and the result is that of success.
int wait_for(pid_t child) {
  int status = 0;
  while (waitpid(child, &status, 0) < 0) {
    if (errno != EINTR) return 0;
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
  std::array<int, 2> ends = {};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) throw_cannot_start(command.front(), errno);
  const auto [reader, writer] = ends;
  pid_t child = 0;
  const int error = spawn(command, writer, child);
  close(writer);
  std::string output = read_to_end(reader);
  close(reader);
  if (error != 0) throw_cannot_start(command.front(), error);

  const int status = wait_for(child);
  if (WIFSIGNALED(status)) output += fmt::format("{} was ended by signal {}\n", command.front(), WTERMSIG(status));
  return {status == 0, std::move(output)};
}

}  // namespace kachel::detail
