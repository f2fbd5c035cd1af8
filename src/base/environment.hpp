// Reads environment variables.
#pragma once

#include <cstdlib>
#include <optional>
#include <string>

namespace kachel::detail {

/// An empty variable counts as unset, so that `NAME= command` switches a setting off.
inline std::optional<std::string> environment(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

}  // namespace kachel::detail
