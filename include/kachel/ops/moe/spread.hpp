// Copies each token's row to the sorted places of its slots. Only experts that each order x's columns in their own way
// need that, as all others read the tokens where they lie.
#pragma once

#include "kachel/gemm/routed_view.hpp"
#include "kachel/ops/moe/spread_arguments.hpp"
#include "kachel/tile/sync.hpp"

namespace kachel::detail {

template <SpreadConfig C>
struct SpreadKernel {
  using Arguments = SpreadArguments;
  static constexpr int kThreads = Arguments::kThreads;
  static constexpr int kBlocksPerSm = 4;

  static KACHEL_DEVICE void run(const Arguments& arguments) {
    constexpr Distribution kPiece = Distribution{}.spread(Axis::col, kThreads).repeat(Axis::col, 8);
    wait_for_previous_kernel();
    let_next_kernel_start();
    const int place = block_index();
    const int token = RowOfToken<Routing::by_order>{&arguments.routes, arguments.to.rows}(place);
    KACHEL_NO_UNROLL
    for (i64 col = 0; col < arguments.to.cols; col += kPiece.shape().col) {
      const auto from = make_window<kPiece>(GlobalView<C.type>(arguments.from), {token, static_cast<int>(col)});
      store_tile(make_window<kPiece>(GlobalView<C.type>(arguments.to), {place, static_cast<int>(col)}),
                 loaded<kPiece>(from));
    }
  }
};

}  // namespace kachel::detail
