// Describes a call without its memory, and finds out what it would launch and whether it fits a target.
#pragma once

#include <deque>

#include "cli/report.hpp"
#include "op/workbench.hpp"
#include "ops/weight/described.hpp"

namespace kachel::detail::cli {

/// Both kinds of flags end in one of these, and all that follows is the same for every operator.
struct Description {
  op::OwnedCall call;
  ScaleTraits scales = {};
  std::string constraints = {};
  std::string pinned_by = {};  ///< A refusal names these flags, which pin fields without --set.
  bool small_integers = false;
  double reread_bytes = 0;  ///< The call reads so much of its results before it writes them.

  op::WorkbenchOptions workbench_options() const;
};

/// Copies a described call, and gives it weights in a target's order that have no memory behind their addresses.
class ImaginedCall {
 public:
  /// Checks the call, which defines its results. Throws BadCall.
  ImaginedCall(const Description& description, Target& target);
  ImaginedCall(const ImaginedCall&) = delete;
  ImaginedCall& operator=(const ImaginedCall&) = delete;

  const op::CallRef& call() const { return call_; }
  /// Gives a new address, with room after it for any array that the library accepts.
  void* next_address();

 private:
  op::OwnedCall call_;
  std::deque<PackedWeight> weights_;
  std::uintptr_t addresses_ = 0;
};

/// Plans for aligned addresses and all the scratch that the call wants. Throws BadCall as the call would.
op::Rehearsal rehearse(const Description& description, const Hardware& hardware);

/// Like rehearse, but it also refuses a call whose data would not fit the memory of the target or the host.
op::Rehearsal rehearse_on(Target& target, const Description& description, bool verifies);

inline bool is_simulator(const Target& target) { return target.device() == Device::cpu(); }

void report_target(Report& report, const Target& target);

/// Writes the JSON and the plan's lines, and returns a text such as "4 blocks, with 128 threads and ...".
std::string report_step(Report& report, const std::string& pointer, const op::Rehearsal::Step& step);

void report_launches(Report& report, const op::Rehearsal& rehearsal);

}  // namespace kachel::detail::cli
