// Merges the dimensions that several arrays walk through together, so that a kernel sees as few as possible.
#pragma once

#include <array>
#include <optional>
#include <span>

#include "op/tensor.hpp"

namespace kachel::detail::op {

inline constexpr std::size_t kMostMergedArrays = 12;

/// Holds a number of elements for each of the arrays that are merged.
using Steps = std::array<std::int64_t, kMostMergedArrays>;

/// One dimension, and how far a step along it moves in each array.
struct Walk {
  std::int64_t extent = 1;
  Steps strides = {};
};

using Walks = PerDimension<Walk>;

/// `strides` has an entry for each array, with at least as many dimensions as the shape. The result visits the same
/// elements, though in any order. It has no extent of 1, and no extent of 2^31 or more.
Walks merge_dimensions(const Extents& shape, std::span<const Extents> strides);

/// Lengthens `walk` by all the others that continue it, or that it continues, and removes those.
Walk absorb(Walk walk, Walks& others);

/// Adds a dimension that has elements, merged with those that it can be.
inline void add_merged(Walks& walks, const Walk& walk) {
  if (walk.extent != 1) walks.push_back(absorb(walk, walks));
}

/// Removes and returns the longest walk. Without any it returns one of a single step.
Walk take_longest(Walks& walks);

/// The strides with which the tensor's first `rank` dimensions broadcast to `to_rank` dimensions, as in NumPy.
Extents broadcast_strides(const ConstTensor& tensor, std::size_t rank, std::size_t to_rank);

/// The tensor as one matrix, if a single stride walks through all dimensions but its last in row-major order.
std::optional<Matrix> as_one_matrix(const Tensor& tensor);

/// Calls body(offsets) at each step of the walks, with each array's offset in elements.
template <class Body>
void for_each_step(const Walks& walks, const Body& body) {
  if (std::ranges::find(walks, 0, &Walk::extent) != walks.end()) return;
  Steps offsets = {};
  std::array<std::int64_t, kMaxTensorRank> index = {};
  const auto move = [&](std::size_t dim, std::int64_t steps) {
    index[dim] += steps;
    for (std::size_t i = 0; i < offsets.size(); ++i) offsets[i] += steps * walks[dim].strides[i];
  };
  while (true) {
    body(offsets);
    std::size_t dim = walks.size();
    for (; dim > 0 && index[dim - 1] == walks[dim - 1].extent - 1; --dim) move(dim - 1, -index[dim - 1]);
    if (dim == 0) return;
    move(dim - 1, 1);
  }
}

/// The matrix of `rows` rows that starts `offset` elements into the tensor. Its columns are dimension `dim`. If the
/// tensor has no such dimension, there is one column.
Matrix matrix_in(const Tensor& tensor, std::size_t dim, std::int64_t offset, std::int64_t rows, std::int64_t stride);

}  // namespace kachel::detail::op
