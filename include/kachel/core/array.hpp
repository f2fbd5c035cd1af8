// A kernel's arguments describe arrays in global memory as strided or as packed.
#pragma once

#include "kachel/core/distribution.hpp"
#include "kachel/core/number.hpp"

namespace kachel {

/// Strides count elements.
struct StridedArray {
  void* data = nullptr;
  int rows = 0;
  int cols = 0;
  detail::i64 row_stride = 0;
  detail::i64 col_stride = 1;
};

/// A packed matrix is stored in the order of a one-warp distribution, the *unit*: lane after lane, each lane's elements
/// as they lie in its registers. Units follow each other along a row of units, a *slab*, and slab follows slab. So a
/// warp loads a unit with one coalesced instruction and has nothing to rearrange.
struct PackedArray {
  void* data = nullptr;
  int slabs = 0;
  int units = 0;  ///< Each slab has this many units.
};

/// Returns the order of 4-bit codes that widens fastest into `wide`, a distribution of 16-bit pairs. Of each eight
/// elements the even ones come first, so that the two of a pair lie 16 bits apart and one mask extracts both.
KACHEL_CONSTEXPR Distribution interleaved(const Distribution& wide) {
  if (!wide.element.splits_at(8)) detail::refuse("interleaved needs elements that come in eights");
  Distribution result{.thread = wide.thread};
  result.element = result.element.then(2, wide.element.place(2)).then(2, wide.element.place(4));
  result.element = result.element.then(2, wide.element.place(1));
  int below = 1;
  for (int i = 0; i < wide.element.count; ++i) {
    const int extent = wide.element.at[i].extent;
    const int first = detail::greater(below, 8);
    below *= extent;
    if (below > 8) result.element = result.element.then(below / first, wide.element.place(first));
  }
  return result;
}

namespace detail {

/// An array of any float type, which is only known at run time. It may be empty.
struct FloatArray {
  StridedArray array = {};
  Type type = Type::fp32;
};

/// Returns matrix `index` of a batch whose matrices lie `stride` elements apart.
template <Type T>
KACHEL_HOST_DEVICE StridedArray in_batch(StridedArray first, i64 stride, int index) {
  constexpr int kBytes = bits_of(T) / 8;
  first.data = static_cast<char*>(first.data) + index * stride * kBytes;
  return first;
}

/// Maps an element's index in a stored unit to its coordinates. Lanes that hold the same elements share their storage.
KACHEL_CONSTEXPR Digits storage_order(const Distribution& unit) {
  Digits order = unit.element;
  for (int i = 0; i < unit.thread.count; ++i) {
    if (!unit.thread.at[i].copies()) order = order.then(unit.thread.at[i].extent, unit.thread.at[i].step);
  }
  return order;
}

/// Copies move 16 bytes at least, so a smaller unit is padded.
KACHEL_CONSTEXPR int unit_bytes(Type type, const Distribution& unit) {
  return greater(storage_order(unit).size() * bits_of(type) / 8, 16);
}

/// Returns `wanted` with each thread's elements in the order in which such units store them, for the widest loads.
KACHEL_CONSTEXPR Distribution as_stored(const Distribution& wanted, const Distribution& unit) {
  const Digits order = storage_order(unit);
  Distribution result{.thread = wanted.thread};
  for (int index = 1; index < order.size(); index *= 2) {
    if (wanted.element.index_at(order.place(index)) != 0) result.element = result.element.then(2, order.place(index));
  }
  const Coord side = unit.shape();
  const Digits units = wanted.element.coarsened(side, false);
  for (int i = 0; i < units.count; ++i) {
    const Digit& digit = units.at[i];
    result.element = result.element.then(digit.extent, {digit.step.row * side.row, digit.step.col * side.col});
  }
  return result;
}

}  // namespace detail
}  // namespace kachel
