// How any part of the simulator refuses what a kernel asks of it.
#pragma once

#include <fmt/format.h>

#include <utility>

#include "sim/finding.hpp"

namespace kachel::detail::sim {

/// Out of a kernel's thread, the scheduler makes a Finding of it, with the block, the thread and the source line.
class Fault : public Error {
 public:
  Fault(Finding::Kind kind, const std::string& message) : Error(message), kind_(kind) {}

  Finding::Kind kind() const { return kind_; }

 private:
  Finding::Kind kind_;
};

template <class... Args>
[[noreturn, gnu::cold, gnu::noinline]] void fail_as(Finding::Kind kind, fmt::format_string<Args...> format,
                                                    Args&&... args) {
  throw Fault(kind, fmt::format(format, std::forward<Args>(args)...));
}

template <class... Args>
[[noreturn, gnu::cold, gnu::noinline]] void fail(fmt::format_string<Args...> format, Args&&... args) {
  throw Fault(Finding::Kind::misuse, fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace kachel::detail::sim
