#include "op/axes.hpp"

#include <ranges>

namespace kachel::detail::op {

KACHEL_VALUE_NAMES(Axis, "row", "col")
KACHEL_FIELDS(DescriptorForm, KACHEL_FACT(batch_digits), KACHEL_FACT(row_digits), KACHEL_FACT(col_digits),
              KACHEL_FACT(guards), KACHEL_FACT(gathers), KACHEL_FACT(gathered_axis))

std::int64_t count_steps(AxisWalks walks) {
  Extents extents;
  for (const Walk& walk : walks) extents.push_back(walk.extent);
  return count_elements(extents);
}

TensorDescriptor describe_axes(const ConstTensor& tensor, std::size_t array, AxisWalks rows, AxisWalks cols,
                               AxisWalks batch) {
  ConstTensor slowest_first(tensor.data, tensor.type, tensor.device, {});
  const auto add = [&](AxisWalks walks) {
    const Walk single_step;
    if (walks.empty()) walks = {&single_step, 1};
    for (const Walk& walk : walks | std::views::reverse) {
      slowest_first.shape.push_back(walk.extent);
      slowest_first.strides.push_back(walk.strides[array]);
    }
    return static_cast<int>(walks.size());
  };
  const int of_batch = batch.empty() ? 0 : add(batch);
  const int of_rows = add(rows);
  const int of_cols = add(cols);
  TensorDescriptor descriptor(slowest_first);
  descriptor.merge(of_batch + of_rows, of_cols).merge(of_batch, of_rows);
  if (of_batch > 1) descriptor.merge(0, of_batch);
  return descriptor;
}

}  // namespace kachel::detail::op
