// Holds an array against what a kernel's Arguments declare of it, and describes it to the kernel.
#pragma once

#include "kachel/core/declaration.hpp"
#include "op/check.hpp"

namespace kachel::detail {

/// Checks the type and the rank, which needs no address.
void check_declared_form(ArgumentName name, const ConstTensor& tensor, const Declared& declared);

/// The tensor has passed that check. Checks its alignment and strides, and writes the member's bytes.
void write_declared_array(ArgumentName name, const ConstTensor& tensor, const Declared& declared, void* member);

}  // namespace kachel::detail
