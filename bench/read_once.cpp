// A kernel that only reads a weight's bytes, which no product by that weight can beat. bench/floor.py loads it.
#include <cstdio>
#include <exception>

#include "kachel/host/launch.hpp"
#include "kachel/tile/load_store.hpp"
#include "kachel/tile/sync.hpp"

namespace kachel {

struct ReadOnce {
  struct Arguments {
    StridedArray words;   ///< int32, in rows of kCols
    StridedArray folded;  ///< int32, one for each thread of the grid
  };
  static constexpr int kThreads = 512;
  static constexpr int kBlocksPerSm = 2;
  static constexpr int kCols = 4 * kThreads;
  static constexpr int kRows = 8;  // loads that a thread has in flight

  static KACHEL_DEVICE void run(const Arguments& arguments) {
    constexpr Distribution kRuns = coalesced({kRows, kCols}, 4, kThreads);
    const GlobalView<Type::int32, Access{.vector_bytes = 16, .guard_cols = false, .read_once = true}> words(
        arguments.words);
    let_next_kernel_start();
    Tile<Type::int32, Distribution{}> folded;
    for (int row = block_index() * kRows; row < arguments.words.rows; row += block_count() * kRows) {
      Tile<Type::int32, kRuns> tile;
      load_tile(tile, make_window<kRuns>(words, {row, 0}));
      KACHEL_UNROLL
      for (const u32 word : tile.words) folded.words[0] ^= word;
    }
    wait_for_previous_kernel();
    store_element(GlobalView<Type::int32>(arguments.folded), {block_index(), thread_index()}, folded);
  }
};

}  // namespace kachel

/// `words` is [rows, 2048] and `folded` is [blocks, 512]. The XOR of all of either is the same. Returns whether it ran.
extern "C" bool kachel_read_once(void* words, int rows, void* folded, int blocks, bool overlap, void* stream) try {
  using kachel::ReadOnce;
  kachel::launch<ReadOnce>(kachel::kernel_device(),
                           {.blocks = blocks, .stream = stream, .overlap = overlap, .read_early = {words}},
                           {{words, rows, ReadOnce::kCols, ReadOnce::kCols, 1},
                            {folded, blocks, ReadOnce::kThreads, ReadOnce::kThreads, 1}});
  return true;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return false;
}
