// Chooses and launches a kernel that makes each element of a result from the same element of its inputs.
#pragma once

#include <span>

#include "op/launcher.hpp"
#include "op/parameter.hpp"

namespace kachel::detail::op {

/// Copies x, which has the shape of out, bit for bit.
void launch_copy(Launcher& launcher, const Array& x, const Array& out);

/// The operands are named numbers, and named arrays that broadcast to out. Throws BadCall if the expression does not
/// compile.
void launch_expression(Launcher& launcher, std::string_view expression, std::span<const Array> operands,
                       const Array& out);

}  // namespace kachel::detail::op
