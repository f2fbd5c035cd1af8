#include "sim/arithmetic.hpp"

#include <cmath>

namespace kachel::detail::sim {
namespace {

constexpr u32 kHalfNan = 0x7fff;

u32 drop_bits_to_even(u32 value, int count) {
  return (value + (1U << (count - 1)) - 1 + ((value >> count) & 1)) >> count;
}

u32 narrow_magnitude_to_fp16(float magnitude) {
  if (magnitude >= 0x1p16F) return 0x7c00;
  // Next to 0.5, fp32 has the spacing of fp16's subnormals, so the addition rounds to them.
  if (magnitude < 0x1p-14F) return std::bit_cast<u32>(magnitude + 0.5F) - std::bit_cast<u32>(0.5F);
  return drop_bits_to_even(std::bit_cast<u32>(magnitude) - (112U << 23), 13);
}

template <Type T>
u32 narrow_to(float value) {
  if (std::isnan(value)) return kHalfNan;
  const auto bits = std::bit_cast<u32>(value);
  if constexpr (T == Type::fp16) {
    return ((bits >> 16) & 0x8000U) | narrow_magnitude_to_fp16(std::fabs(value));
  } else {
    return drop_bits_to_even(bits, 16);
  }
}

/// x + y, or of its two neighbours in fp32 the one whose last bit is set. Unlike the nearest, that one never lands on a
/// midpoint of a narrower format, so rounding it again gives what a single rounding would.
float add_rounding_to_odd(double x, double y) {
  const double sum = x + y;
  const double y_in_sum = sum - x;
  const double lost_in_sum = (x - (sum - y_in_sum)) + (y - y_in_sum);
  const auto nearest = static_cast<float>(sum);
  const double excess = (sum - static_cast<double>(nearest)) + lost_in_sum;
  if (excess == 0 || !std::isfinite(nearest)) return nearest;
  const u32 toward_zero = std::bit_cast<u32>(nearest) - (std::signbit(excess) == std::signbit(nearest) ? 0 : 1);
  return std::bit_cast<float>(toward_zero | 1);
}

template <Type T>
u32 multiply_add_pairs(u32 a, u32 b, u32 c) {
  const auto half = [&](int shift) {
    const auto value = [shift](u32 pair) { return static_cast<double>(widen(T, (pair >> shift) & 0xffffU)); };
    return narrow_to<T>(add_rounding_to_odd(value(a) * value(b), value(c))) << shift;  // the product is exact
  };
  return half(0) | half(16);
}

}  // namespace

u32 narrow(Type type, float value) {
  return type == Type::fp16 ? narrow_to<Type::fp16>(value) : narrow_to<Type::bf16>(value);
}

u32 fused_multiply_add(Type type, u32 a, u32 b, u32 c) {
  return type == Type::fp16 ? multiply_add_pairs<Type::fp16>(a, b, c) : multiply_add_pairs<Type::bf16>(a, b, c);
}

}  // namespace kachel::detail::sim
