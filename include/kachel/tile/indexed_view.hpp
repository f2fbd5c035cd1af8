// A matrix in global memory whose rows, or columns, are those of another in any order.
#pragma once

#include "kachel/tile/window.hpp"

namespace kachel::detail {

/// Line i along the axis is the base's line index_of(i). One for which that is negative reads as zeros, and drops
/// writes. Any other must exist in the base, which is a GlobalView that is not buffered.
template <class Base, Axis Along, class IndexOf>
struct IndexedView : Base {
  static constexpr Axis kIndexedAxis = Along;
  static_assert(Base::kVector == 1 || Base::kVectorAxis != Along, "a vector cannot run along the indexed axis");

  IndexOf index_of;

  KACHEL_DEVICE IndexedView(const Base& base, const IndexOf& indices) : Base(base), index_of(indices) {}
};

}  // namespace kachel::detail

/// The window looks up its lines once, and so it moves only along them. It keeps one register for each, where an
/// address would take two.
template <class ViewType, kachel::Distribution D>
  requires kachel::detail::kHasIndices<ViewType>
struct kachel::Window<ViewType, D> {
  using View = ViewType;
  using Address = char*;

  View view;
  Coord position;  ///< This thread's first element lies here in the view.

  KACHEL_DEVICE Window(const View& of, Coord first) : view(of), position(first), base_(view.locate(in_line(first))) {
    KACHEL_UNROLL
    for (int i = 0; i < kCount; ++i)
      indices_[i] = view.index_of((first + detail::place<kLines.element>(i)).along(kAxis));
  }

  KACHEL_DEVICE Coord position_of(int element) const { return position + detail::place<D.element>(element); }

  KACHEL_DEVICE bool contains(int element) const {
    return index_of(element) >= 0 && view.contains(in_line(position_of(element)));
  }

  KACHEL_DEVICE char* address_of(int element) const {
    return view.reach(base_, {}, in_line(detail::place<D.element>(element)) + detail::toward(kAxis, index_of(element)));
  }

  KACHEL_DEVICE void move(Coord step) {
    KACHEL_EXPECT(step.along(kAxis) == 0, "a window on indexed lines cannot move to other lines: make a new one");
    position = position + step;
    base_ = detail::arch::opaque(view.reach(base_, {}, step));
  }

 private:
  static constexpr Axis kAxis = View::kIndexedAxis;
  static constexpr Distribution kLines = D.one_per(kAxis);
  static constexpr int kCount = kLines.elements();

  /// Returns the same place in line 0.
  static KACHEL_DEVICE Coord in_line(Coord where) {
    return kAxis == Axis::row ? Coord{0, where.col} : Coord{where.row, 0};
  }

  KACHEL_DEVICE int index_of(int element) const {
    return indices_[detail::index_at<kLines.element>(detail::place<D.element>(element))];
  }

  char* base_;
  int indices_[kCount];
};
