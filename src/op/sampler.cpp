#include "op/sampler.hpp"

#include <cmath>

namespace kachel::detail::op {

std::int64_t Sampler::draw_extent(const Range& range) {
  if (is_large()) {
    constexpr std::int64_t kSteps = 1 << 20;
    const double ratio = static_cast<double>(range.large_most) / static_cast<double>(range.large_least);
    const double factor = std::pow(ratio, static_cast<double>(between(0, kSteps)) / kSteps);
    return round_up<std::int64_t>(std::llround(static_cast<double>(range.large_least) * factor), range.large_multiple);
  }
  if (one_in(8)) return between(0, 1);
  const std::int64_t any = between(1, range.small_most);
  // Half of them are whole vectors, which the fast kernels need.
  return any >= 16 && one_in(2) ? any / 16 * 16 : any;
}

Extents Sampler::leading(const Range& rows) {
  const std::int64_t count = extent(rows);
  if (is_large() || one_in(2)) return {count};
  // What is drawn after these must not depend on the count.
  const std::int64_t few = between(1, 3);
  const bool has_two = one_in(2);
  if (count == 1) return {};
  const std::int64_t many = ceil_div(count, few);
  return has_two ? Extents{few, many} : Extents{many, 1, few};
}

Array Sampler::array(Type type, Extents leading, const Extents& others) {
  for (const std::int64_t extent : others) leading.push_back(extent);
  return ConstTensor(nullptr, type, Device::cpu(), leading);
}

}  // namespace kachel::detail::op
