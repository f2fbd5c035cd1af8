// The groups of 8-bit activations that share a scale, as `quantize` makes them and `linear` takes them.
#pragma once

#include <fmt/format.h>

#include "op/results.hpp"

namespace kachel::detail::op {

/// As a group's size, it gives each row one scale.
inline constexpr std::int64_t kWholeRow = -1;

inline void check_group_size(std::string_view name, std::int64_t size) {
  if (size == kWholeRow || (size > 0 && size % 32 == 0 && size <= kLargestDimension)) return;
  throw BadCall(fmt::format("{} is {}. Use a positive multiple of 32 below 2^31, or -1 for a whole row", name, size));
}

inline Size count_groups(const Size& cols, std::int64_t size) { return size == kWholeRow ? 1 : divide_up(cols, size); }

}  // namespace kachel::detail::op
