// The sort of a router's ids, for the operators that have it as a step.
#pragma once

#include "op/launcher.hpp"
#include "op/tensor.hpp"

namespace kachel::detail::op {

/// The kernel's indices run a little past this count, and must still fit an int.
inline constexpr std::int64_t kMostIds = kLargestDimension - (1 << 16);

/// Each array has one row of int32. `inverse`, which may be empty, gets each sorted place's index in the order.
struct SortedIds {
  StridedArray order;
  StridedArray offsets;
  StridedArray inverse = {};
};

std::size_t sort_scratch_bytes(std::int64_t ids, std::int64_t experts);

/// With less scratch than that it is slower.
void launch_sort(Launcher& launcher, const ConstMatrix& ids, const SortedIds& sorted);

}  // namespace kachel::detail::op
