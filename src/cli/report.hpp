// Holds what a subcommand has found, once for people and once for programs.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

namespace kachel::detail::cli {

class Report {
 public:
  using List = std::vector<std::string>;
  using Numbers = std::vector<std::int64_t>;
  using Value = std::variant<std::nullptr_t, bool, std::int64_t, double, std::string, List, Numbers>;

  /// Adds one line to the text.
  void say(std::string label, std::string text) { lines_.emplace_back(std::move(label), std::move(text)); }
  /// Adds text that follows the lines as it is.
  void show(std::string_view picture) { picture_ += picture; }
  /// Sets one value of the JSON object, at a pointer such as "/plan/blocks". A number in the pointer is an index.
  void set(std::string pointer, Value value) { fields_.emplace_back(std::move(pointer), std::move(value)); }
  /// The report is still printed, but the exit code is 1.
  void fail(std::string reason) { failure_ = std::move(reason); }

  std::string text() const;
  /// Bytes that are not UTF-8 become U+FFFD, and numbers that are not finite become null.
  std::string json() const;
  const std::optional<std::string>& failure() const { return failure_; }

 private:
  std::vector<std::pair<std::string, std::string>> lines_;
  std::vector<std::pair<std::string, Value>> fields_;
  std::string picture_;
  std::optional<std::string> failure_;
};

/// Gives a text such as "12 bytes" or "1.5 MiB".
std::string size_text(double bytes);

/// Gives a text such as "1 block" or "4 blocks".
std::string count_text(std::int64_t count, const char* one, const char* many);

}  // namespace kachel::detail::cli
