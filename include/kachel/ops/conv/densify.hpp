// Copies a view into a dense matrix, with zeros for its padding. That puts filters into a product's order, and pads the
// channels of images to whole vectors.
#pragma once

#include "kachel/ops/conv/arguments.hpp"
#include "kachel/pipeline/feed.hpp"
#include "kachel/tile/descriptor_view.hpp"
#include "kachel/tile/load_store.hpp"

namespace kachel::detail {

template <DensifyConfig C>
struct DensifyKernel {
  using Arguments = DensifyArguments;
  static constexpr int kThreads = Arguments::kThreads;
  static constexpr int kBlocksPerSm = 2;

  static KACHEL_DEVICE void run(const Arguments& a) {
    constexpr DescriptorForm kForm = C.form;
    constexpr Distribution kRun = Distribution{}.repeat(Axis::col, Arguments::kRun);
    const int band = a.pieces.quotient(block_index());
    const int line = a.across.quotient(thread_index());
    const int lines = a.across.quotient(kThreads);
    const int run = (block_index() - band * a.pieces.value - line) * a.across.value + thread_index();
    const auto place_of = [&](int pass) KACHEL_INLINE_LAMBDA {
      const u32 row = (static_cast<u32>(band) * Arguments::kRowsOfAThread + pass) * lines + line;
      return Coord{static_cast<int>(row), static_cast<int>(static_cast<u32>(run) * Arguments::kRun)};
    };
    follow_previous_kernel();
    Tile<C.from, kRun> runs[Arguments::kRowsOfAThread];
    KACHEL_UNROLL
    for (int pass = 0; pass < Arguments::kRowsOfAThread; ++pass)
      load_tile(runs[pass], make_window<kRun>(DescriptorView<C.from, kForm>(a.from), place_of(pass), 0));
    const GlobalView<C.to, Access{Arguments::kRun * bits_of(C.to) / 8}> to(a.to);
    KACHEL_UNROLL
    for (int pass = 0; pass < Arguments::kRowsOfAThread; ++pass)
      convert_and_store_tile(make_window<kRun>(to, place_of(pass), 0), runs[pass]);
  }
};

}  // namespace kachel::detail
