// The functions that an expression of `elementwise` can call on every target. They need no maths library, which AMD's
// compiler and the simulator lack, and they hide CUDA's functions of the same names.
#pragma once

#include "kachel/ops/elementwise/operands.hpp"
#include "kachel/tile/activation.hpp"
#include "kachel/tile/arithmetic.hpp"

namespace kachel::detail::expression {

KACHEL_DEVICE float abs(float x) { return bit_cast<float>(bit_cast<u32>(x) & 0x7fffffffU); }
KACHEL_DEVICE float floor(float x) { return arch::round_down(x); }
KACHEL_DEVICE float ceil(float x) { return -arch::round_down(-x); }
KACHEL_DEVICE float sqrt(float x) { return arch::root(x); }
KACHEL_DEVICE float rsqrt(float x) { return arch::reciprocal_root(x); }
KACHEL_DEVICE bool isnan(float x) { return (bit_cast<u32>(x) << 1) > 0xff000000U; }

/// These pass a NaN on, as PyTorch's maximum and minimum do.
KACHEL_DEVICE float max(float a, float b) { return a > b || isnan(a) ? a : b; }
KACHEL_DEVICE float min(float a, float b) { return a < b || isnan(a) ? a : b; }
KACHEL_DEVICE float clamp(float x, float least, float most) { return min(max(x, least), most); }

KACHEL_DEVICE float exp(float x) { return exponential(x); }

/// The hardware's logarithm has an absolute error near 1, so a series takes over there.
KACHEL_DEVICE float log(float x) {
  const float t = (x - 1) * fast_reciprocal(x + 1);
  const float s = t * t;
  const float series = t * (2 + s * (2.0F / 3 + s * (2.0F / 5 + s * (2.0F / 7 + s * (2.0F / 9)))));
  return abs(x - 1) < 0.25F ? series : fast_log2(x) * 0.6931471806F;
}

/// The quotient of exponentials would cancel near 0, so a series takes over there.
KACHEL_DEVICE float tanh(float x) {
  const float s = x * x;
  const float series = x * (1 + s * (-1.0F / 3 + s * (2.0F / 15 + s * (-17.0F / 315 + s * (62.0F / 2835)))));
  return abs(x) < 0.3F ? series : 1 - 2 * fast_reciprocal(exponential(2 * x) + 1);
}

using detail::sigmoid;
KACHEL_DEVICE float relu(float x) { return activate<Activation::relu>(x); }
KACHEL_DEVICE float gelu(float x) { return activate<Activation::gelu>(x); }
KACHEL_DEVICE float gelu_tanh(float x) { return activate<Activation::gelu_tanh>(x); }
KACHEL_DEVICE float silu(float x) { return activate<Activation::silu>(x); }

}  // namespace kachel::detail::expression
