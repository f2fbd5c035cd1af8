// What rope and append_kv must give, for their own entries and for any that fuses them.
#pragma once

#include "op/reference.hpp"

namespace kachel::detail::op {

/// Turns a head by the angles of a position.
inline ExpectedRow turned(ExpectedRow head, const Array& cos, const Array& sin, std::int64_t position,
                          bool interleaved) {
  const auto angle = [&](const Array& table, std::int64_t pair) {
    return position >= 0 && position < table.shape[0] ? element_at(table, {position, pair}) : std::nan("");
  };
  const auto sum = [](const Expected& a, double of_a, const Expected& b, double of_b) {
    const auto slack = [](const Expected& e, double factor) {
      return (e.slack + 0x1p-23 * std::abs(e.value)) * std::abs(factor);
    };
    return Expected{a.value * of_a + b.value * of_b, slack(a, of_a) + slack(b, of_b)};
  };
  const std::int64_t half = cos.shape[1];
  for (std::int64_t pair = 0; pair < half; ++pair) {
    Expected& first = head[interleaved ? 2 * pair : pair];
    Expected& second = head[interleaved ? 2 * pair + 1 : pair + half];
    const double c = angle(cos, pair);
    const double s = angle(sin, pair);
    std::tie(first, second) = std::pair(sum(first, c, second, -s), sum(second, c, first, s));
  }
  return head;
}

/// Gives -1 if no row has the slot.
inline std::int64_t last_row_with(const Array& slots, std::int64_t slot) {
  std::int64_t row = slots.shape[0] - 1;
  while (row >= 0 && static_cast<const std::int32_t*>(slots.data)[row * slots.strides[0]] != slot) --row;
  return row;
}

}  // namespace kachel::detail::op
