// Plans and launches the transposing kernel.
#pragma once

#include "op/launcher.hpp"
#include "op/merge.hpp"
#include "op/parameter.hpp"

namespace kachel::detail::op {

/// `walks` have the strides of `out` and then those of `x`. If they are one batch of large matrices that are to be
/// transposed, this launches that and returns true. It keeps its vectors where rows are not aligned.
bool launch_if_transpose(Launcher& launcher, const Walks& walks, const Array& out, const Array& x);

}  // namespace kachel::detail::op
