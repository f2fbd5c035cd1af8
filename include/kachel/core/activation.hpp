// A GEMM's epilogue can apply one of these functions to each element of its result.
#pragma once

#include "kachel/core/base.hpp"

namespace kachel {

/// New ones go at the end: the values are part of the library's binary interface.
enum class Activation : detail::u8 {
  none,
  relu,
  gelu,
  gelu_tanh,
  silu,
  swiglu,  ///< Computes silu(gate) * up from a gated weight's two halves.
};

namespace detail {

inline constexpr int kActivationCount = static_cast<int>(Activation::swiglu) + 1;

KACHEL_CONSTEXPR const char* name_of(Activation activation) {
  switch (activation) {
    case Activation::none: return "none";
    case Activation::relu: return "relu";
    case Activation::gelu: return "gelu";
    case Activation::gelu_tanh: return "gelu_tanh";
    case Activation::silu: return "silu";
    case Activation::swiglu: return "swiglu";
  }
  return "unknown";
}

}  // namespace detail
}  // namespace kachel
