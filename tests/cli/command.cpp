#include "cli/command.hpp"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <iterator>
#include <list>
#include <nlohmann/json.hpp>
#include <sstream>
#include <stdexcept>

#include "base/environment.hpp"
#include "support/process.hpp"

namespace kachel::detail::test {
namespace {

int spawn_and_wait(std::vector<std::string> command, const std::string& out, const std::string& err) {
  std::vector<char*> words(command.size() + 1);
  for (std::size_t i = 0; i < command.size(); ++i) words[i] = command[i].data();
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, out.c_str(), O_WRONLY | O_CREAT | O_TRUNC, 0600);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, err.c_str(), O_WRONLY | O_CREAT | O_TRUNC, 0600);
  pid_t child = 0;
  const int error = posix_spawn(&child, words.front(), &actions, nullptr, words.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  int status = 0;
  if (error != 0 || waitpid(child, &status, 0) != child) throw std::runtime_error("cannot run " + command.front());
  return WIFEXITED(status) ? WEXITSTATUS(status) : -1;
}

}  // namespace

std::string Outcome::at(const std::string& pointer) const {
  const nlohmann::json value = nlohmann::json::parse(out).at(nlohmann::json::json_pointer(pointer));
  return value.is_string() ? value.get<std::string>() : value.dump();
}

void CommandTest::SetUp() {
  if (program_.empty()) GTEST_SKIP() << "KACHEL_CLI is off";
}

Outcome CommandTest::run(const std::string& words, const std::vector<std::string>& exact_words) const {
  std::vector<std::string> command = {program_};
  std::istringstream stream(words);
  command.insert(command.end(), std::istream_iterator<std::string>(stream), {});
  command.insert(command.end(), exact_words.begin(), exact_words.end());
  std::list<ScopedVariable> variables;
  for (const auto& [name, value] : environment_) variables.emplace_back(name.c_str(), value);
  const int exit_code = spawn_and_wait(command, scratch("stdout"), scratch("stderr"));
  return {exit_code, read_file(scratch("stdout")).value(), read_file(scratch("stderr")).value()};
}

Outcome CommandTest::succeed(const std::string& words, const std::vector<std::string>& exact_words) const {
  Outcome outcome = run(words, exact_words);
  EXPECT_EQ(outcome.exit_code, 0) << "kachel " << words << "\n" << outcome.out << outcome.err;
  return outcome;
}

void CommandTest::expect_refusal(const std::string& words, const std::vector<std::string>& parts) const {
  SCOPED_TRACE("kachel " + words);
  const Outcome outcome = run(words);
  EXPECT_EQ(outcome.exit_code, 2);
  EXPECT_EQ(outcome.out, "");
  for (const std::string& part : parts) EXPECT_THAT(outcome.err, testing::HasSubstr(part));
}

void MockGpu::SetUp() {
  if (program_.empty() || std::string_view(KACHEL_MOCK_DRIVER).empty() || !has_nvrtc()) {
    GTEST_SKIP() << "this needs the command and the CUDA toolkit";
  }
  std::filesystem::create_symlink(KACHEL_MOCK_DRIVER, scratch("libcuda.so.1"));
  const auto others = environment("LD_LIBRARY_PATH");
  environment_["LD_LIBRARY_PATH"] = scratch("").string() + (others ? ":" + *others : "");
}

}  // namespace kachel::detail::test
