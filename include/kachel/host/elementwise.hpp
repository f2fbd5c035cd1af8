// A caller's own functions of single elements, which become part of a GEMM's kernel.
#pragma once

#include <string_view>
#include <vector>

#include "kachel/host/types.hpp"

/// Takes a lambda from floats to a float, with no captures. Your compiler checks it, and its text is then compiled into
/// the kernel. So it can use only the language itself and kachel::activate (kachel/tile/activation.hpp).
#define KACHEL_FUNCTION(...) ::kachel::ElementFunction(+(__VA_ARGS__), #__VA_ARGS__)

namespace kachel {

/// Made by KACHEL_FUNCTION.
class ElementFunction {
 public:
  ElementFunction() = default;

  template <class... Floats, std::size_t Size>
  // NOLINTNEXTLINE(*-avoid-c-arrays): only a literal
  ElementFunction(float (* /*function*/)(Floats...), const char (&source)[Size])
      : source_(source), arguments_(sizeof...(Floats)) {
    static_assert((std::is_same_v<Floats, float> && ...), "an element function takes floats");
  }

  std::string_view source() const { return source_; }
  std::size_t arguments() const { return arguments_; }

 private:
  std::string_view source_;
  std::size_t arguments_ = 0;
};

/// function(an element of the matrix that it is for, the same element of each input).
struct Elementwise {
  ElementFunction function = {};
  /// Up to four, in that matrix's shape, of fp32, fp16, bf16, fp8, bf8, int8 or uint8. Strides of 0 broadcast.
  std::vector<ConstMatrix> inputs = {};
  /// In a batch, the elements from each input's matrix to its next. If empty, all products share them.
  std::vector<std::int64_t> batch_strides = {};
};

}  // namespace kachel
