// Joins packed weights on their device, keeping every value.
#pragma once

#include <vector>

#include "kachel/host/weight.hpp"

namespace kachel {

struct StackOptions {
  Stream stream = nullptr;
  Allocator allocator = {};  ///< It gives the new weight's memory, and scratch for the plain codes and scales.
};

/// Makes the experts [E, N, K] of weights [N, K], or of several sets of experts. They must have been packed with the
/// same options, apart from `group_index`, and lie on one device. It waits for the stream.
PackedWeight stack(const std::vector<PackedWeight>& weights, const StackOptions& options = {});

struct ConcatOptions {
  bool gated = false;  ///< It is as in PackOptions: the first half of the rows is a gate for the others.
  Stream stream = nullptr;
  Allocator allocator = {};
};

/// Joins weights along N, and experts each with their like. They must have been packed with the same options, apart
/// from `gated` and `group_rows`, and lie on one device. It waits for the stream.
PackedWeight concat(const std::vector<PackedWeight>& weights, const ConcatOptions& options = {});

}  // namespace kachel
