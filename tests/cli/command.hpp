// Runs the kachel command as a user would, but with no shell between.
#pragma once

#include <gmock/gmock.h>

#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "base/files.hpp"

namespace kachel::detail::test {

struct Outcome {
  int exit_code = -1;  ///< -1 after a signal
  std::string out;
  std::string err;

  /// The value at a pointer such as "/plan/blocks": a string as it is, and anything else as JSON.
  /// Throws unless all of `out` is one JSON object that has it.
  std::string at(const std::string& pointer) const;
  double number(const std::string& pointer) const { return std::stod(at(pointer)); }
};

class CommandTest : public testing::Test {
 protected:
  void SetUp() override;

  /// `words` are split at spaces. Each of `exact_words` follows as it is.
  Outcome run(const std::string& words, const std::vector<std::string>& exact_words = {}) const;
  /// Fails the test unless the exit code is 0.
  Outcome succeed(const std::string& words, const std::vector<std::string>& exact_words = {}) const;
  /// Expects exit code 2, an empty stdout, and each of `parts` on stderr.
  void expect_refusal(const std::string& words, const std::vector<std::string>& parts) const;

  bool has_nvrtc() const { return succeed("info --json").at("/nvrtc/problem") == "null"; }
  std::filesystem::path scratch(std::string_view name) const { return folder_.path() / name; }

  std::string program_ = KACHEL_COMMAND;
  /// What the command sees besides this process's own variables.
  std::map<std::string, std::string> environment_ = {{"KACHEL_TARGET", ""}};

 private:
  TemporaryFolder folder_;
};

/// The mock driver runs no kernel, and says that each replay of a graph takes a millisecond.
class MockGpu : public CommandTest {
 protected:
  void SetUp() override;
};

}  // namespace kachel::detail::test
