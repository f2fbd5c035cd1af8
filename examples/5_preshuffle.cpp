// Step 5 computes out = residual + silu(x * weight^T) for few tokens, where the time goes into reading the weight.
#include "kachel/tile/activation.hpp"
#include "kachel/tile/mma.hpp"
#include "kachel/tile/sync.hpp"
#include "timing.hpp"

using namespace kachel;
using namespace tutorial;

// A unit is one instruction's first operand, 16 x kDepth. Stored lane after lane, it takes one 16-byte load a lane.
constexpr Instruction kOne = warp_instruction(kArch, Type::bf16);
constexpr Distribution kUnit = TiledMma{.instruction = kOne}.a();
constexpr int kDepth = kOne.shape.k;

struct Preshuffle {
  struct Arguments {
    StridedArray plain;
    PackedArray packed;
  };
  static constexpr int kThreads = kLanes, kBlocksPerSm = 1;

  static KACHEL_DEVICE void run(const Arguments& arguments) {
    const Coord corner{block_index() / arguments.packed.units * 16, block_index() % arguments.packed.units * kDepth};
    Tile<Type::bf16, kUnit> unit;
    load_tile(unit, make_window<kUnit>(GlobalView<Type::bf16>(arguments.plain), corner));
    store_tile(make_window<kUnit>(PackedView<Type::bf16, kUnit>(arguments.packed), corner), unit);
  }
};

// A block has 32 rows of the weight and 16 tokens. Each of its warps takes 32 columns of every step along K.
struct Linear {
  struct Arguments {
    PackedArray weight;             // It is [N, K].
    StridedArray x, residual, out;  // x is [M, K] with K a multiple of 8, and the others are [M, N].
  };
  static constexpr int kWarps = 8, kThreads = kLanes * kWarps, kStep = 32 * kWarps, kStages = 4;
  static constexpr int kBlocksPerSm = 2;  // This leaves room for a block of the next launch.
  using Stage = SharedView<Type::bf16, operand_layout(kArch, Type::bf16, {16, kStep})>;
  using Partials = SharedView<Type::fp32, Layout::strided(16 * kWarps, 32, 36)>;
  static constexpr int kSharedBytes = kStages * Stage::kBytes + Partials::kBytes;
  static KACHEL_DEVICE Stage stage(int slot) { return Stage(shared_memory() + slot % kStages * Stage::kBytes); }

  static KACHEL_DEVICE void run(const Arguments& arguments) {
    constexpr TiledMma kMma{.instruction = kOne, .repeats = {2, 16 / kOne.shape.n, 32 / kDepth}};  // The weight is A.
    constexpr Distribution kRuns = coalesced({16, kStep}, 8, kThreads), kPairs = coalesced({16, 32}, 2, kThreads);
    const int across = ceil_div(arguments.out.cols, 32), warp = warp_index();
    const Coord corner{block_index() / across * 16, block_index() % across * 32};
    const auto weight = make_window<kMma.a()>(PackedView<Type::bf16, kUnit>(arguments.weight), {corner.col, 32 * warp});
    const auto x = make_window<kRuns>(GlobalView<Type::bf16, Access{.vector_bytes = 16}>(arguments.x), {corner.row, 0});
    const auto fetch_x = [&](int slot, int k) {
      if (k < arguments.x.cols) async_load_tile(make_window<kRuns>(stage(slot)), x.moved({0, k}));
      commit_async_loads();
    };

    Tile<Type::bf16, kMma.a()> ring[kStages];  // A block has 64 KiB in flight before the previous kernel has ended.
    KACHEL_UNROLL
    for (int slot = 0; slot < kStages; ++slot) load_tile(ring[slot], weight.moved({0, slot * kStep}));
    wait_for_previous_kernel();
    let_next_kernel_start();
    for (int slot = 0; slot < kStages - 1; ++slot) fetch_x(slot, slot * kStep);
    Tile<Type::bf16, kPairs> residual;
    load_tile(residual, make_window<kPairs>(GlobalView<Type::bf16>(arguments.residual), corner));

    Tile<Type::fp32, kMma.c()> sums;
    for (int k = 0; k < arguments.x.cols;) {
      KACHEL_UNROLL  // The ring's index must be a constant, so that the ring stays in registers.
      for (int slot = 0; slot < kStages && k < arguments.x.cols; ++slot, k += kStep) {
        wait_async_loads<kStages - 2>();
        sync_threads(kThreads);
        fetch_x(slot + kStages - 1, k + (kStages - 1) * kStep);
        Tile<Type::bf16, kMma.b()> tokens;
        load_tile(tokens, make_window<kMma.b()>(stage(slot), {0, 32 * warp}));
        mma<kMma>(sums, ring[slot], tokens);
        load_tile(ring[slot], weight.moved({0, k + kStages * kStep}));
      }
    }
    finish_mma<kMma>(sums);
    const Partials partials(shared_memory() + kStages * Stage::kBytes);
    store_tile(make_window<kMma.c().transposed()>(partials, {16 * warp, 0}), transposed(sums));
    sync_threads(kThreads);

    Tile<Type::fp32, kPairs> sum, term;  // In the epilogue each thread adds up two elements of the warps' sums.
    for (int other = 0; other < kWarps; ++other) {
      load_tile(term, make_window<kPairs>(partials, {16 * other, 0}));
      for (int e = 0; e < 2; ++e) sum.set(e, sum.get(e) + term.get(e));
    }
    for (int e = 0; e < 2; ++e) sum.set(e, residual.get(e) + activate<Activation::silu>(sum.get(e)));
    convert_and_store_tile(make_window<kPairs>(GlobalView<Type::bf16>(arguments.out), corner), sum);
  }
};

Layer make_layer(const Array& weight) {
  const int slabs = ceil_div(weight.rows, 16), units = ceil_div(weight.cols, kDepth);
  const Array padded{16 * slabs, kDepth * units};
  const PackedArray packed{padded.buffer.data(), slabs, units};
  launch<Preshuffle>(kernel_device(), {.blocks = slabs * units}, {weight.strided(), packed});
  synchronize(kernel_device());  // What is read early must be complete.
  return [packed, owner = padded](const Array& x, const Array& residual, const Array& out, Stream stream) {
    LaunchOptions options{
        .shared_bytes = Linear::kSharedBytes, .stream = stream, .overlap = true, .read_early = {packed.data}};
    options.blocks = ceil_div(out.rows, 16) * ceil_div(out.cols, 32);
    launch<Linear>(kernel_device(), options, {packed, x.strided(), residual.strided(), out.strided()});
  };
}

int main(int argc, char** argv) {
  return run_step([&] {
    const Array x = random_array(19, 1400), weight = random_array(75, 1400), residual = random_array(19, 75);
    const Array out{x.rows, weight.rows};
    make_layer(weight)(x, residual, out, nullptr);
    check_layer(out, product(x, weight), residual);
    if (asks_for_time(argc, argv)) time_beside_library(make_layer);
  });
}
