// The operands that the kernels of elementwise and permute can have.
#pragma once

namespace kachel::detail {

inline constexpr int kMostMapInputs = 8;
inline constexpr int kMostMapNumbers = 8;

struct MapNumbers {
  float at[kMostMapNumbers] = {};
};

}  // namespace kachel::detail
