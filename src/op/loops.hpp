// Loops on the host over the dimensions that a kernel cannot take in one launch.
#pragma once

#include "base/interrupt.hpp"
#include "op/launcher.hpp"
#include "op/merge.hpp"

namespace kachel::detail::op {

/// Calls body(launcher, offsets) at each step of the walks. The steps differ in their alignment, so constraints that
/// suit the first may be impossible for a later one. They are rehearsed first, so that a refused call writes nothing.
template <class Body>
void launch_each_step(Launcher& launcher, const Walks& walks, const Body& body) {
  const auto walk_with = [&](Launcher& each) {
    for_each_step(walks, [&](const Steps& offsets) {
      if (!walks.empty()) check_interrupt();
      body(each, offsets);
    });
  };
  if (!walks.empty() && !launcher.constraints().empty()) {
    Rehearsal rehearsal;
    Launcher trial = launcher.rehearsing(rehearsal);
    walk_with(trial);
  }
  walk_with(launcher);
}

/// Serves a kernel that takes matrices and treats each row on its own. The tensors share the first one's leading
/// dimensions, and `body` gets a launcher and an array with a matrix for each, which is empty for a null pointer. If
/// the leading dimensions merge into one, that is a single call.
template <std::size_t Count, class Body>
void for_each_matrix(Launcher& launcher, const std::array<const Tensor*, Count>& tensors, const Body& body) {
  const std::size_t leading = tensors[0]->rank() - 1;
  // Setting up the walks would be a tenth of the host's time in a call on matrices.
  if (leading == 1 && !has_no_elements(tensors[0]->shape)) {
    std::array<Matrix, Count> matrices;
    for (std::size_t i = 0; i < Count; ++i) {
      const Tensor* const tensor = tensors[i];
      if (tensor != nullptr) matrices[i] = matrix_in(*tensor, 1, 0, tensor->shape[0], tensor->strides[0]);
    }
    body(launcher, matrices);
    return;
  }
  Walks walks;
  for (std::size_t dim = 0; dim < leading; ++dim) {
    Walk walk{tensors[0]->shape[dim]};
    for (std::size_t i = 0; i < Count; ++i) {
      if (tensors[i] != nullptr && !has_no_elements(tensors[i]->shape)) walk.strides[i] = tensors[i]->strides[dim];
    }
    if (walk.extent == 0) return;
    add_merged(walks, walk);
  }
  const Walk rows = take_longest(walks);
  launch_each_step(launcher, walks, [&](Launcher& each, const Steps& offsets) {
    std::array<Matrix, Count> matrices;
    for (std::size_t i = 0; i < Count; ++i) {
      if (tensors[i] != nullptr)
        matrices[i] = matrix_in(*tensors[i], leading, offsets[i], rows.extent, rows.strides[i]);
    }
    body(each, matrices);
  });
}

}  // namespace kachel::detail::op
