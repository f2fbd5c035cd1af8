// Batch invariance fixes all that decides the order of a product's sums, from N, K and the types alone.
//
// The tensor cores give an element the same bits wherever it lies in a tile, however wide the instruction is, and
// whichever operand comes first. So tiles, stages, feeds, epilogues and persistence stay free.
#pragma once

#include <optional>

#include "kachel/gemm/config_error.hpp"
#include "ops/gemm/config_text.hpp"

namespace kachel::detail {

class SumOrder {
 public:
  /// There is none unless the constraints ask for batch invariance, or where the sums are exact in any order. What the
  /// caller has pinned is the same for every M, so it goes before the usual order.
  static std::optional<SumOrder> of(const Problem& problem, Arch arch, const Constraints& constraints);

  Loop loop() const { return model_.unstable.loop; }
  Scaling scaling() const { return model_.unstable.scaling; }
  int segments() const { return model_.unstable.segments; }

  /// Returns a tile.k with which this oriented() Config has partial sums of the right length.
  int tile_k_for(const Config& config) const;

  /// Says where an oriented() Config would sum in another order.
  ConfigError error_in(const Config& config) const;

 private:
  explicit SumOrder(const Config& model) : model_(model) {}

  Config model_;  ///< It sums in this order.
};

}  // namespace kachel::detail
