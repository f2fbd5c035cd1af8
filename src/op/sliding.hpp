// A window that slides over the dimensions of x [N, C, ...] from the third on, as in pooling and convolution.
#pragma once

#include <functional>

#include "op/results.hpp"

namespace kachel::detail::op {

inline constexpr std::size_t kMostSpatialDims = 3;

/// How the window moves along one dimension. A *tap* is one of the window's own places.
struct Slide {
  std::int64_t extent = 1;
  std::int64_t size = 1;
  std::int64_t stride = 1;
  std::int64_t dilation = 1;
  std::int64_t before = 0;  ///< This and the next are the padding.
  std::int64_t after = 0;
  bool ceil_mode = false;

  std::int64_t span() const { return (size - 1) * dilation + 1; }
  /// Counts the windows. `length` is the extent, which may be symbolic.
  Size count_windows(const Size& length) const;
  std::int64_t windows() const { return count_windows(extent).value; }
  std::int64_t coordinate(std::int64_t window, std::int64_t tap) const {
    return window * stride - before + tap * dilation;
  }
};

using Slides = PerDimension<Slide>;

/// An entry's arguments for the window. Each list has a number for each spatial dimension, or one for all.
struct Sliding {
  Extents size = {};
  Extents stride = {};  ///< If it is empty, it is the size.
  Extents padding = {0};
  Extents padding_after = {};  ///< If it is empty, `padding` holds for both sides.
  Extents dilation = {1};
  bool ceil_mode = false;  ///< A last window may hang over the end, if it starts before the padding there.

  /// Puts all of these but ceil_mode between an entry's other parameters.
  static Parameters between(Parameters first, const Parameters& last);

  /// Checks these against x, and returns N, C and the number of windows along each spatial dimension.
  Sizes check_windows(const Results& results, const Array& x) const;

  /// The call has passed that check.
  Slides slides_over(const ConstTensor& x) const;
};

/// Gives one member of each slide.
template <class Member>
Extents each_of(const Slides& slides, const Member& member) {
  Extents values;
  for (const Slide& slide : slides) values.push_back(std::invoke(member, slide));
  return values;
}

/// Whether the channels of x [N, C, ...] are its fastest dimension.
bool is_channels_last(const ConstTensor& x);

/// This is an order in memory, as Results::define takes it.
Extents channels_last_order(std::size_t rank);

/// The order of a result that follows the layout of x.
inline Extents order_like(const ConstTensor& x) {
  return is_channels_last(x) ? channels_last_order(x.rank()) : Extents{};
}

}  // namespace kachel::detail::op
