// What the simulator throws when a kernel is at fault.
#pragma once

#include <cstdint>
#include <string>

#include "kachel/host/types.hpp"

namespace kachel::detail::sim {

class Finding : public Error {
 public:
  /// The simulator always finds the first four. The others need the checker.
  enum class Kind : std::uint8_t {
    misuse,  ///< of an instruction, in any way that has no kind of its own
    out_of_bounds,
    misaligned,
    deadlock,
    unfinished,       ///< a use of memory or a register that an asynchronous operation may still write
    early_overwrite,  ///< a write to what may still be read, where one of the two is asynchronous
    race,
    missing_fence,
    unwritten,
  };

  Finding(Kind kind, const std::string& message) : Error(message), kind_(kind) {}

  Kind kind() const { return kind_; }

 private:
  Kind kind_;
};

using detail::name_of;

constexpr const char* name_of(Finding::Kind kind) {
  switch (kind) {
    case Finding::Kind::misuse: break;
    case Finding::Kind::out_of_bounds: return "out_of_bounds";
    case Finding::Kind::misaligned: return "misaligned";
    case Finding::Kind::deadlock: return "deadlock";
    case Finding::Kind::unfinished: return "unfinished";
    case Finding::Kind::early_overwrite: return "early_overwrite";
    case Finding::Kind::race: return "race";
    case Finding::Kind::missing_fence: return "missing_fence";
    case Finding::Kind::unwritten: return "unwritten";
  }
  return "misuse";
}

}  // namespace kachel::detail::sim
