// Plans and launches a reduction over any dimensions. It takes a second pass where its results alone would not fill the
// GPU.
#pragma once

#include <bitset>

#include "ops/row/rows.hpp"

namespace kachel::detail::op {

using DimSet = std::bitset<kMaxTensorRank>;

/// The call has passed its checks. `out` has the dimensions of x that are not among `dims`. With constraints there is
/// one of those.
void launch_reduction(RowOp op, const Tensor& x, const DimSet& dims, const Tensor& out, Launcher& launcher);

}  // namespace kachel::detail::op
