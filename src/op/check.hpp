// Checks of the arrays that callers pass. Each throws BadCall with the argument's name, its value and the fix.
#pragma once

#include <initializer_list>
#include <string_view>

#include "op/tensor.hpp"

namespace kachel::detail {

/// The name of an argument, or of one array in a list. It becomes a string only when a check fails.
struct ArgumentName {
  ArgumentName() = default;
  template <std::convertible_to<std::string_view> Text>
  // NOLINTNEXTLINE(google-explicit-constructor): any text is a name
  ArgumentName(const Text& name, int place = -1) : base(name), index(place) {}

  std::string text() const;

  std::string_view base;
  int index = -1;
};

void check_type(ArgumentName name, Type type, std::initializer_list<Type> allowed);

inline void check_float(ArgumentName name, Type type) { check_type(name, type, {Type::bf16, Type::fp16, Type::fp32}); }

/// Checks that the extents and strides are in range, and that the tensor lies on the device where `owner` does.
void check_layout(ArgumentName name, const ConstTensor& tensor, Device device, ArgumentName owner);

/// Checks that the address is not null, and is aligned to an element.
void check_address(ArgumentName name, const ConstTensor& tensor);

inline void check_array(ArgumentName name, const ConstTensor& tensor, Device device,
                        ArgumentName owner = "the weight") {
  check_layout(name, tensor, device, owner);
  check_address(name, tensor);
}

/// `because` completes the sentence "it must be (2, 3), ...".
void check_shape(ArgumentName name, const ConstTensor& tensor, const Extents& shape, std::string_view because);

inline void check_shape(ArgumentName name, const ConstTensor& tensor, std::int64_t rows, std::int64_t cols,
                        std::string_view because) {
  check_shape(name, tensor, {rows, cols}, because);
}

void check_rank(ArgumentName name, const ConstTensor& tensor, std::size_t rank);

/// Checks that the tensor has its last `kept` dimensions, and that those before them count fewer than 2^31 together.
void check_leading(ArgumentName name, const ConstTensor& tensor, std::size_t kept);

/// Checks that no two elements of an output share memory.
void check_writable(ArgumentName name, const ConstTensor& out);

/// Slices of one buffer that interleave without touching, such as its left and right columns, pass.
void check_apart(ArgumentName out_name, const ConstTensor& out, ArgumentName other_name, const ConstTensor& other);

/// The target for arrays on a device is the named one, which must run there, or else the device's own.
Target& target_named(std::string_view name, Device device);

}  // namespace kachel::detail
