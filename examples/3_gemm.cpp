// Step 3 computes C = A * B^T on the tensor cores, with the fragments straight from global memory.
#include "kachel/tile/mma.hpp"
#include "support.hpp"

using namespace kachel;
using namespace tutorial;

struct Gemm {
  struct Arguments {
    StridedArray a, b, c;  // They are [M, K], [N, K] and [M, N].
  };
  static constexpr int kThreads = 4 * kLanes;
  static constexpr int kBlocksPerSm = 1;

  static KACHEL_DEVICE void run(const Arguments& arguments) {
    // The target's instruction is 16 x 8 x 16 on NVIDIA. A warp repeats it to 32 x 32, and 2 x 2 warps make 64 x 64.
    constexpr Instruction kOne = warp_instruction(kArch, Type::bf16);
    constexpr TiledMma kMma{.instruction = kOne, .repeats = {2, 32 / kOne.shape.n, 1}, .groups_m = 2, .groups_n = 2};
    constexpr int kStep = kOne.shape.k;
    using Input = GlobalView<Type::bf16, Access{.vector_bytes = 4}>;

    const int across = ceil_div(arguments.c.cols, 64);
    const Coord corner{block_index() / across * 64, block_index() % across * 64};
    // The instruction dictates who holds what, so the distributions come from it.
    auto a = make_window<kMma.a()>(Input(arguments.a), {corner.row, 0});
    auto b = make_window<kMma.b()>(Input(arguments.b), {corner.col, 0});

    Tile<Type::fp32, kMma.c()> sums;
    for (int k = 0; k < arguments.a.cols; k += kStep) {
      Tile<Type::bf16, kMma.a()> a_tile;
      Tile<Type::bf16, kMma.b()> b_tile;
      load_tile(a_tile, a);
      load_tile(b_tile, b);
      mma<kMma>(sums, a_tile, b_tile);
      a.move({0, kStep});
      b.move({0, kStep});
    }
    finish_mma<kMma>(sums);
    convert_and_store_tile(make_window<kMma.c()>(GlobalView<Type::bf16>(arguments.c), corner), sums);
  }
};

int main() {
  return run_step([] {
    const Array a = random_array(70, 106);
    const Array b = random_array(91, 106);
    const Array c{a.rows, b.rows};
    const int blocks = ceil_div(c.rows, 64) * ceil_div(c.cols, 64);
    launch<Gemm>(kernel_device(), {.blocks = blocks}, {a.strided(), b.strided(), c.strided()});
    check(c, product(a, b), kAsBf16Rounds);
  });
}
