// Finds out whether views share memory.
//
// Two elements coincide where a sum of strides times bounded integers equals the distance between two addresses. That
// problem is NP-hard, so the search for a solution has a limit, and past it the answer is "yes". Slices and transposes
// of one buffer take a few steps, and their answer is exact.
#pragma once

#include "op/tensor.hpp"

namespace kachel::detail {

/// The tensors must have passed check_layout, and lie on one device.
bool may_overlap(const ConstTensor& a, const ConstTensor& b);

bool may_repeat_elements(const ConstTensor& tensor);

/// Whether each index leads to the same bytes in both.
bool have_same_elements(const ConstTensor& a, const ConstTensor& b);

}  // namespace kachel::detail
