// Switches the checker on for a kernel of a user's own, and leaves the library's other launches as they were.
#pragma once

#include <utility>

#include "base/environment.hpp"

namespace kachel::detail::sim {

/// While one lives, this thread's launches are checked, unless KACHEL_CHECK is set and so decides.
class CheckedScope {
 public:
  CheckedScope() : outer_(std::exchange(checks, !environment("KACHEL_CHECK"))) {}
  CheckedScope(const CheckedScope&) = delete;
  CheckedScope& operator=(const CheckedScope&) = delete;
  ~CheckedScope() { checks = outer_; }

  static bool is_checking() { return checks; }

 private:
  static inline thread_local bool checks = false;
  bool outer_;
};

}  // namespace kachel::detail::sim
