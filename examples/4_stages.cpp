// Step 4 computes the same product in a multistage loop, whose asynchronous copies keep a ring of stages full.
#include "kachel/tile/mma.hpp"
#include "kachel/tile/sync.hpp"
#include "support.hpp"

using namespace kachel;
using namespace tutorial;

struct StagedGemm {
  struct Arguments {
    StridedArray a, b, c;  // They are [M, K], [N, K] and [M, N].
  };
  static constexpr int kThreads = 4 * kLanes;
  static constexpr int kBlocksPerSm = 2;
  static constexpr int kStages = 3;

  using Stage = SharedView<Type::bf16, operand_layout(kArch, Type::bf16, {64, 64})>;
  static constexpr int kSharedBytes = 2 * kStages * Stage::kBytes;
  static KACHEL_DEVICE Stage a_stage(int step) { return Stage(shared_memory() + step % kStages * Stage::kBytes); }
  static KACHEL_DEVICE Stage b_stage(int step) {
    return Stage(shared_memory() + (kStages + step % kStages) * Stage::kBytes);
  }

  static KACHEL_DEVICE void run(const Arguments& arguments) {
    constexpr Instruction kOne = warp_instruction(kArch, Type::bf16);
    constexpr Shape kRepeats{2, 32 / kOne.shape.n, 64 / kOne.shape.k};
    constexpr TiledMma kMma{.instruction = kOne, .repeats = kRepeats, .groups_m = 2, .groups_n = 2};
    constexpr Distribution kRuns = coalesced({64, 64}, 8, kThreads);
    using Input = GlobalView<Type::bf16, Access{.vector_bytes = 16}>;

    const int across = ceil_div(arguments.c.cols, 64);
    const Coord corner{block_index() / across * 64, block_index() % across * 64};
    const auto a = make_window<kRuns>(Input(arguments.a), {corner.row, 0});
    const auto b = make_window<kRuns>(Input(arguments.b), {corner.col, 0});
    const int steps = ceil_div(arguments.a.cols, 64);

    // Each step commits one group of copies, even an empty one, so that the count in the wait below always holds.
    const auto fetch = [&](int step) {
      if (step < steps) {
        async_load_tile(make_window<kRuns>(a_stage(step)), a.moved({0, 64 * step}));
        async_load_tile(make_window<kRuns>(b_stage(step)), b.moved({0, 64 * step}));
      }
      commit_async_loads();
    };
    for (int step = 0; step < kStages - 1; ++step) fetch(step);

    Tile<Type::fp32, kMma.c()> sums;
    for (int step = 0; step < steps; ++step) {
      wait_async_loads<kStages - 2>();  // This thread's copies for this step have landed.
      sync_threads(kThreads);           // Everyone's have landed, and nobody still reads the previous step's stage.
      fetch(step + kStages - 1);        // This refills the previous step's stage.
      Tile<Type::bf16, kMma.a()> a_tile;
      Tile<Type::bf16, kMma.b()> b_tile;
      load_tile(a_tile, make_window<kMma.a()>(a_stage(step)));  // On NVIDIA this is ldmatrix.
      load_tile(b_tile, make_window<kMma.b()>(b_stage(step)));
      mma<kMma>(sums, a_tile, b_tile);
    }
    finish_mma<kMma>(sums);
    convert_and_store_tile(make_window<kMma.c()>(GlobalView<Type::bf16>(arguments.c), corner), sums);
  }
};

int main() {
  return run_step([] {
    const Array a = random_array(70, 328);
    const Array b = random_array(91, 328);
    const Array c{a.rows, b.rows};
    const int blocks = ceil_div(c.rows, 64) * ceil_div(c.cols, 64);
    launch<StagedGemm>(kernel_device(), {.blocks = blocks, .shared_bytes = StagedGemm::kSharedBytes},
                       {a.strided(), b.strided(), c.strided()});
    check(c, product(a, b), kAsBf16Rounds);
  });
}
