// Plans and launches topk. The row kernel selects a few of the largest, and a merge sort finds many.
#pragma once

#include "ops/row/rows.hpp"

namespace kachel::detail::op {

/// The call has passed its checks.
void launch_top(const Tensor& x, const Tensor& values, const Tensor& indices, Launcher& launcher);

}  // namespace kachel::detail::op
