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
  swiglu,      ///< Computes silu(gate) * up from a gated weight's two halves.
  geglu_tanh,  ///< Computes gelu_tanh(gate) * up, as Gemma does.
  /// Computes g * sigmoid(1.702 g) * (u + 1), as gpt-oss does. g is the gate up to 7, and u is up from -7 to 7.
  swiglu_oai,
};

namespace detail {

inline constexpr int kActivationCount = static_cast<int>(Activation::swiglu_oai) + 1;

/// Whether the activation makes one result of a gated weight's two halves.
KACHEL_CONSTEXPR bool is_gate(Activation activation) {
  return activation == Activation::swiglu || activation == Activation::geglu_tanh ||
         activation == Activation::swiglu_oai;
}

KACHEL_CONSTEXPR const char* name_of(Activation activation) {
  switch (activation) {
    case Activation::none: return "none";
    case Activation::relu: return "relu";
    case Activation::gelu: return "gelu";
    case Activation::gelu_tanh: return "gelu_tanh";
    case Activation::silu: return "silu";
    case Activation::swiglu: return "swiglu";
    case Activation::geglu_tanh: return "geglu_tanh";
    case Activation::swiglu_oai: return "swiglu_oai";
  }
  return "unknown";
}

}  // namespace detail
}  // namespace kachel
