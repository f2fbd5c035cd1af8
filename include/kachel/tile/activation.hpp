// The activation functions work in fp32, and need no maths library.
#pragma once

#include "kachel/arch/arch.hpp"
#include "kachel/core/activation.hpp"
#include "kachel/core/distribution.hpp"

namespace kachel {
namespace detail {

KACHEL_DEVICE float exponential(float x) { return arch::exp2(x * 1.442695041F); }

KACHEL_DEVICE float sigmoid(float x) { return arch::reciprocal(1 + exponential(-x)); }

/// This is a Chebyshev fit for x >= 0. Its error of about 1e-7 is relative, so gelu's negative tail keeps its digits.
KACHEL_DEVICE float erfc_of_positive(float x) {
  const float t = arch::reciprocal(1 + x / 2);
  const float high = 0.27886807F + t * (-1.13520398F + t * (1.48851587F + t * (-0.82215223F + t * 0.17087277F)));
  const float fit =
      -1.26551223F + t * (1.00002368F + t * (0.37409196F + t * (0.09678418F + t * (-0.18628806F + t * high))));
  return t * exponential(fit - x * x);
}

inline constexpr float kOaiLimit = 7;

/// Returns the factor that a gate's result is multiplied by.
template <Activation A>
KACHEL_DEVICE float gated_factor(float up) {
  if constexpr (A == Activation::swiglu_oai) {
    return (up > kOaiLimit ? kOaiLimit : up < -kOaiLimit ? -kOaiLimit : up) + 1;
  }
  return up;
}

}  // namespace detail

/// NaN stays NaN. For a gated activation it is the gate's function. Only a kernel can run it, but a KACHEL_FUNCTION,
/// which is checked as host code, may name it.
template <Activation A>
KACHEL_HOST_DEVICE float activate(float x) {
  if constexpr (A == Activation::relu) {
    return x < 0 ? 0 : x;
  } else if constexpr (A == Activation::gelu) {
    const float tail = detail::erfc_of_positive((x < 0 ? -x : x) * 0.7071067812F) / 2;
    return x * (x < 0 ? tail : 1 - tail);
  } else if constexpr (A == Activation::gelu_tanh || A == Activation::geglu_tanh) {
    // (1 + tanh(u)) / 2 is sigmoid(2 u), which does not cancel.
    return x * detail::sigmoid(1.595769122F * (x + 0.044715F * x * x * x));
  } else if constexpr (A == Activation::silu || A == Activation::swiglu) {
    return x * detail::sigmoid(x);
  } else if constexpr (A == Activation::swiglu_oai) {
    const float gate = x > detail::kOaiLimit ? detail::kOaiLimit : x;
    return gate * detail::sigmoid(1.702F * gate);
  } else {
    return x;
  }
}

}  // namespace kachel
