// Step 2 transposes a matrix, and introduces shared memory, its layout and a barrier.
#include "kachel/tile/sync.hpp"
#include "support.hpp"

using namespace kachel;
using namespace tutorial;

struct Transpose {
  struct Arguments {
    StridedArray from, to;
  };
  static constexpr int kThreads = 128;
  static constexpr int kBlocksPerSm = 1;

  // The layout has rows of 64, with the 16-byte pieces of each row XORed with the row's number over 8. The threads that
  // read down a column together are 8 rows apart, and this swizzle puts them in different banks.
  using Stage = SharedView<Type::bf16, Layout::linear(64 * 64).swizzle(0, 3, 3, 6).unmerge(0, 64)>;

  static KACHEL_DEVICE void run(const Arguments& arguments) {
    constexpr Distribution kRuns = coalesced({64, 64}, 8, kThreads);
    using View = GlobalView<Type::bf16, Access{.vector_bytes = 16}>;

    const int across = ceil_div(arguments.from.cols, 64);
    const Coord corner{block_index() / across * 64, block_index() % across * 64};
    const Stage stage(shared_memory());

    // Global memory is read and written along its rows. The elements change threads in shared memory.
    Tile<Type::bf16, kRuns> tile;
    load_tile(tile, make_window<kRuns>(View(arguments.from), corner));
    store_tile(make_window<kRuns>(stage), tile);
    sync_threads(kThreads);
    load_tile_transpose(tile, make_window<kRuns.transposed()>(stage));
    store_tile(make_window<kRuns>(View(arguments.to), {corner.col, corner.row}), tile);
  }
};

int main() {
  return run_step([] {
    const Array from = random_array(104, 200);
    const Array to{from.cols, from.rows};
    const int blocks = ceil_div(from.rows, 64) * ceil_div(from.cols, 64);
    launch<Transpose>(kernel_device(), {.blocks = blocks, .shared_bytes = Transpose::Stage::kBytes},
                      {from.strided(), to.strided()});
    check(to, [values = from.download()](int row, int col) { return values(col, row); }, kExactly);
  });
}
