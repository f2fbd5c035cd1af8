#include "op/merge.hpp"

namespace kachel::detail::op {
namespace {

/// Whether `outer` goes on where `inner` ends, in every array.
bool continues(const Walk& outer, const Walk& inner) {
  return std::ranges::equal(outer.strides, inner.strides,
                            [&](std::int64_t coarse, std::int64_t fine) { return coarse == fine * inner.extent; });
}

}  // namespace

Walk absorb(Walk walk, Walks& others) {
  for (Walk* other = others.begin(); other != others.end();) {
    const bool is_outer = continues(*other, walk);
    if (walk.extent * other->extent > kLargestDimension || !(is_outer || continues(walk, *other))) {
      ++other;
      continue;
    }
    walk = {walk.extent * other->extent, is_outer ? walk.strides : other->strides};
    others.erase(other);
    other = others.begin();
  }
  return walk;
}

Walks merge_dimensions(const Extents& shape, std::span<const Extents> strides) {
  if (has_no_elements(shape)) return {Walk{.extent = 0}};
  Walks walks;
  for (std::size_t dim = 0; dim < shape.size(); ++dim) {
    Walk walk{.extent = shape[dim]};
    for (std::size_t i = 0; i < strides.size(); ++i) walk.strides.at(i) = strides[i][dim];
    add_merged(walks, walk);
  }
  return walks;
}

Walk take_longest(Walks& walks) {
  if (walks.empty()) return {};
  Walk* longest = std::ranges::max_element(walks, {}, &Walk::extent);
  const Walk taken = *longest;
  walks.erase(longest);
  return taken;
}

Extents broadcast_strides(const ConstTensor& tensor, std::size_t rank, std::size_t to_rank) {
  Extents strides;
  strides.resize(to_rank - rank);
  const bool is_empty = has_no_elements(tensor.shape);  // Frameworks leave any strides on an array without elements.
  for (std::size_t dim = 0; dim < rank; ++dim) {
    strides.push_back(tensor.shape[dim] == 1 || is_empty ? 0 : tensor.strides[dim]);
  }
  return strides;
}

std::optional<Matrix> as_one_matrix(const Tensor& tensor) {
  if (tensor.rank() == 0) return std::nullopt;
  const std::size_t last = tensor.rank() - 1;
  const Extents leading = tensor.shape.first(last);
  if (has_no_elements(tensor.shape)) return matrix_in(tensor, last, 0, count_elements(leading), tensor.shape[last]);
  // Only dimensions that are in row-major order also merge in a dense array.
  const Walks walks = merge_dimensions(leading, std::array{tensor.strides, dense_strides(leading)});
  if (walks.size() > 1) return std::nullopt;
  const Walk rows = walks.empty() ? Walk{} : walks[0];
  return matrix_in(tensor, last, 0, rows.extent, rows.strides[0]);
}

Matrix matrix_in(const Tensor& tensor, std::size_t dim, std::int64_t offset, std::int64_t rows, std::int64_t stride) {
  const std::int64_t cols = dim < tensor.rank() ? tensor.shape[dim] : 1;
  return {
      advanced(tensor.data, offset, tensor.type),    tensor.type, tensor.device, rows, cols, rows == 1 ? cols : stride,
      cols > 1 && rows > 0 ? tensor.strides[dim] : 1};
}

}  // namespace kachel::detail::op
