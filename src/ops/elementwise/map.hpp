// Plans and launches the map kernel, which serves elementwise and the permutations that are no plain transpose.
#pragma once

#include <span>

#include "op/launcher.hpp"
#include "op/merge.hpp"
#include "op/parameter.hpp"

namespace kachel::detail::op {

/// `walks` are the result's dimensions, with the strides of `out` first and then those of each input. `function` is the
/// source of a function object's parameters and body, as in "(float a) const { return -a; }". Without one, the only
/// input is copied bit for bit. Throws BadCall if the function does not compile.
void launch_map(Launcher& launcher, const Walks& walks, const Array& out, std::span<const Array> inputs,
                std::string_view function = {});

}  // namespace kachel::detail::op
