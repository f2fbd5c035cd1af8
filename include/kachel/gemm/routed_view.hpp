// Lets an experts' product read its tokens, and their scales, where they lie.
#pragma once

#include "kachel/gemm/scheduler.hpp"
#include "kachel/tile/indexed_view.hpp"

namespace kachel::detail {

/// Gives the row of A for each of a tile's own rows of C, and -1 for all others.
template <Routing R>
struct RowOfToken {
  const Routes* routes;
  int end;

  KACHEL_DEVICE int operator()(int row) const {
    int place = row;
    if constexpr (R == Routing::by_order) {
      const GlobalView<Type::int32> order({routes->table.data, 1, end, 0, 1});
      place = static_cast<int>(load_element(order, {0, row}).code(0));
    }
    return below(row, end) ? routes->sharers.quotient(place) : -1;
  }
};

/// The view has A's rows along `Tokens`. Returns one that has C's there.
template <Config C, Axis Tokens, class View>
KACHEL_DEVICE auto routed(const View& view, [[maybe_unused]] const GemmArguments& arguments,
                          [[maybe_unused]] const Work& work) {
  if constexpr (gathers_rows(C)) {
    using Rows = RowOfToken<C.traits.routing>;
    return IndexedView<View, Tokens, Rows>(view, Rows{&of_layer(arguments).routes, work.first_row + work.rows});
  } else {
    return view;
  }
}

template <Config C, Axis Tokens, class View>
using RoutedView = Conditional<gathers_rows(C), IndexedView<View, Tokens, RowOfToken<C.traits.routing>>, View>;

}  // namespace kachel::detail
