// A window is the region of a view that a distribution covers, as one thread sees it.
#pragma once

#include "kachel/tile/tile.hpp"
#include "kachel/tile/view.hpp"

namespace kachel {
namespace detail {

template <class View>
KACHEL_DEVICE void check_step([[maybe_unused]] Coord step) {
  if constexpr (requires { View::allows(step); }) {
    KACHEL_EXPECT(View::allows(step), "a window on a packed matrix must start, and move, at whole units");
  }
}

/// A view through a descriptor has a Window of its own, in descriptor_view.hpp.
template <class View>
inline constexpr bool kHasCursors = requires { View::kForm; };

/// So has a view of gathered rows, in gathered_rows.hpp.
template <class View>
inline constexpr bool kHasRowsInLanes = requires(View view) { view.own_row; };

/// So has a view of indexed lines, in indexed_view.hpp.
template <class View>
inline constexpr bool kHasIndices = requires { View::kIndexedAxis; };

/// Returns the distance in bytes that a step covers in a buffered view.
template <class View>
KACHEL_DEVICE u32 buffer_offset(const View& view, Coord step) {
  const i64 bytes = view.locate(step) - view.locate({});
  KACHEL_EXPECT(bytes >= 0 && bytes < BufferAddress::kReach,
                "a window on a buffered view must span less than 2 GiB, with no negative stride");
  return static_cast<u32>(bytes);
}

}  // namespace detail

/// A window computes one address when it is made. Every element is a step from there that unrolling makes a constant.
template <class ViewType, Distribution D>
struct Window {
  using View = ViewType;
  using Address = typename View::Address;

  View view;
  Coord position;  ///< This thread's first element lies here in the view.
  Address base;

  /// Returns where one of this thread's elements lies in the view.
  KACHEL_DEVICE Coord position_of(int element) const { return position + detail::place<D.element>(element); }
  KACHEL_DEVICE bool contains(int element) const { return view.contains(position_of(element)); }

  KACHEL_DEVICE Address address_of(int element) const {
    if constexpr (View::kBuffered) {
      return {base.start, base.offset + detail::buffer_offset(view, detail::place<D.element>(element))};
    } else {
      return view.reach(base, position, detail::place<D.element>(element));
    }
  }

  KACHEL_DEVICE void move(Coord step) {
    detail::check_step<View>(step);
    if constexpr (View::kBuffered) {
      base.start = view.reach(base.start, position, step);
    } else if constexpr (View::kInGlobalMemory) {
      base = detail::arch::opaque(view.reach(base, position, step));
    }
    position = position + step;
    if constexpr (!View::kInGlobalMemory) base = view.locate(position);
  }

  KACHEL_DEVICE Window moved(Coord step) const {
    Window result = *this;
    result.move(step);
    return result;
  }
};

/// `thread` is this thread's index in the distribution.
template <Distribution D, class View>
KACHEL_DEVICE auto make_window(const View& view, Coord origin = {}, int thread = thread_index()) {
  const Coord position = origin + detail::place<D.thread>(thread);
  detail::check_step<View>(origin);
  if constexpr (detail::kHasCursors<View> || detail::kHasRowsInLanes<View> || detail::kHasIndices<View>) {
    return Window<View, D>(view, position);
  } else if constexpr (View::kBuffered) {
    return Window<View, D>{
        view, position, {view.locate(origin), detail::buffer_offset(view, detail::place<D.thread>(thread))}};
  } else {
    auto base = view.locate(position);
    if constexpr (View::kInGlobalMemory) base = detail::arch::opaque(base);
    return Window<View, D>{view, position, base};
  }
}

}  // namespace kachel
