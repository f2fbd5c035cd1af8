// Step 1 copies a matrix, and introduces views, distributions, windows and tiles.
#include "support.hpp"

using namespace kachel;
using namespace tutorial;

struct Copy {
  struct Arguments {
    StridedArray from, to;
  };
  static constexpr int kThreads = 128;
  static constexpr int kBlocksPerSm = 1;

  static KACHEL_DEVICE void run(const Arguments& arguments) {
    // The threads hold a 32 x 64 tile in runs of 8 elements, with neighbouring threads on neighbouring runs.
    constexpr Distribution kRuns = coalesced({32, 64}, 8, kThreads);
    // The view promises that rows are aligned to 16 bytes and made of such pieces, so that a run is one access.
    using View = GlobalView<Type::bf16, Access{.vector_bytes = 16}>;

    const int across = ceil_div(arguments.from.cols, 64);
    const Coord corner{block_index() / across * 32, block_index() % across * 64};

    // There is no code for the edges: beyond them, a window reads zeros and drops writes.
    Tile<Type::bf16, kRuns> tile;
    load_tile(tile, make_window<kRuns>(View(arguments.from), corner));
    store_tile(make_window<kRuns>(View(arguments.to), corner), tile);
  }
};

int main() {
  return run_step([] {
    const Array from = random_array(100, 200);
    const Array to{from.rows, from.cols};
    const int blocks = ceil_div(from.rows, 32) * ceil_div(from.cols, 64);
    launch<Copy>(kernel_device(), {.blocks = blocks}, {from.strided(), to.strided()});
    check(to, from.download(), kExactly);
  });
}
