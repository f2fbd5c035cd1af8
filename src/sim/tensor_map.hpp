// The simulator's tensor maps simply hold their spec. make_tensor_map is declared in simulator.hpp.
#pragma once

#include "gpu/tensor_map_spec.hpp"
#include "kachel/core/hardware.hpp"

namespace kachel::detail::sim {

/// Dimensions beyond the rank have an extent and a box side of 1. Fails for a map that make_tensor_map did not make.
TensorMapSpec spec_of(const TensorMap& map);

}  // namespace kachel::detail::sim
