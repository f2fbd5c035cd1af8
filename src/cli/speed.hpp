// Times the product on a GPU.
#pragma once

#include <vector>

#include "cli/operands.hpp"

namespace kachel::detail::cli {

/// Replays a graph that walks through copies of the weight. With one copy, calls would find it in the L2 cache and
/// seem to beat the memory's limit.
class Stopwatch {
 public:
  /// The operands must outlive it.
  explicit Stopwatch(const Operands& operands);

  int weight_copies() const { return static_cast<int>(copies_.size()); }
  /// Of one call, with the constraints that the operands have now.
  double seconds(Replays replays) const;

 private:
  const Operands* operands_;
  std::vector<Weight> copies_;
};

}  // namespace kachel::detail::cli
