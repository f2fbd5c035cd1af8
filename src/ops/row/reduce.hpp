// Plans and launches a reduction, which takes a second pass where its rows alone would not fill the GPU.
#pragma once

#include "ops/row/rows.hpp"

namespace kachel::detail::op {

/// The call has passed its checks.
void launch_reduction(RowOp op, const Tensor& x, const Tensor& out, Launcher& launcher);

}  // namespace kachel::detail::op
