// AMD's matrix instructions for one wave, written from the register tables of its manuals. They share nothing with the
// tile layer's distributions, which they are there to check.
#pragma once

#include <span>

#include "kachel/core/distribution.hpp"
#include "kachel/core/hardware.hpp"

namespace kachel::detail::sim {

/// One lane's operands.
struct WaveOperands {
  void* c = nullptr;  ///< floats, or for int8 words
  const void* a = nullptr;
  const void* b = nullptr;
  u32 places = 0;
};

class MatrixCore {
 public:
  /// Fails unless the target has such an instruction.
  MatrixCore(Arch arch, const WaveMmaForm& form);

  /// How many values along K a lane has of B. It has as many of A, or of a sparse A two of every four.
  int values() const { return form_.side * form_.k / lanes_; }
  int sums() const { return form_.side * form_.side / lanes_; }

  /// As (row of A or column of B, k).
  Coord place_of_value(int lane, int index) const;
  /// The same for a sparse A, given the lane's register of indices. Fails if they are not valid.
  Coord place_of_kept_value(int lane, int index, u32 places) const;
  Coord place_of_sum(int lane, int index) const;

  void multiply(std::span<WaveOperands* const> lanes) const;

 private:
  Arch arch_;
  WaveMmaForm form_;
  int lanes_;
};

}  // namespace kachel::detail::sim
