// A call of several launches, with arrays between them in its scratch.
#pragma once

#include "op/launcher.hpp"

namespace kachel::detail::op {

class StepLauncher {
 public:
  StepLauncher(const Launcher& launcher, void* arrays)
      : main(launcher), others(launcher.constrained("")), arrays_(arrays) {}

  /// Gives a dense array that lasts until the call ends.
  Tensor take(Type type, Device device, const Extents& shape);

  std::size_t taken_bytes() const { return taken_; }

  Launcher main;    ///< It has the caller's constraints.
  Launcher others;  ///< It has none. The scratch of both serves one step at a time.

 private:
  void* arrays_;
  std::size_t taken_ = 0;
};

/// Rehearses the steps, which finds their scratch and any refusal, and then launches them. `query` names the function
/// that tells a C++ caller how large the workspace must be.
void launch_steps(Launcher& launcher, std::string_view query, const std::function<void(StepLauncher&)>& steps);

}  // namespace kachel::detail::op
