// Computes C = x * weight^T on gfx950. The tokens go by buffer loads straight into shared memory, and the preshuffled
// weight straight into a ring of registers. A wave's loads all complete in order on one counter, so one wait serves
// both.
#include "kachel/tile/mma.hpp"
#include "kachel/tile/sync.hpp"
#include "support.hpp"

using namespace kachel;
using namespace tutorial;

static_assert(kArch == Arch::gfx950, "this example is for gfx950, or sim:gfx950");

// A block has 128 rows of the weight and 64 tokens, and takes 64 of K a step. Each of its four waves has 32 rows.
constexpr int kRows = 128, kTokens = 64, kStep = 64;
constexpr TiledMma kMma{.instruction = mfma(Type::bf16, Type::bf16), .repeats = {2, 4, 2}, .groups_m = 4};

// Every load of a buffered view is one instruction, even beyond the edges. That is what lets a wait count them.
constexpr Access kBuffered{.vector_bytes = 16, .buffered = true};
constexpr Distribution kUnit = TiledMma{.instruction = kMma.instruction}.a();
using Weight = PackedView<Type::bf16, kUnit, kBuffered>;
using Tokens = GlobalView<Type::bf16, kBuffered>;

/// Each block stores what the product loads in one step.
struct Preshuffle {
  struct Arguments {
    StridedArray plain;
    PackedArray packed;
  };
  static constexpr int kThreads = 4 * kLanes;
  static constexpr int kBlocksPerSm = 1;

  static KACHEL_DEVICE void run(const Arguments& arguments) {
    const int steps = ceil_div(arguments.plain.cols, kStep);
    const Coord corner{block_index() / steps * kRows, block_index() % steps * kStep};
    Tile<Type::bf16, kMma.a()> tile;
    load_tile(tile, make_window<kMma.a()>(GlobalView<Type::bf16>(arguments.plain), corner));
    store_tile(make_window<kMma.a()>(Weight(arguments.packed), corner), tile);
  }
};

struct AsyncGemm {
  struct Arguments {
    PackedArray weight;  // It is [N, K].
    StridedArray x, c;   // x is [M, K] with K a multiple of 8, and c is [M, N].
  };
  static constexpr int kThreads = 4 * kLanes;
  static constexpr int kBlocksPerSm = 2;
  static constexpr int kStages = 3;

  using Stage = SharedView<Type::bf16, operand_layout(kArch, Type::bf16, {kTokens, kStep})>;
  static constexpr int kSharedBytes = kStages * Stage::kBytes;
  static KACHEL_DEVICE Stage stage(int slot) { return Stage(shared_memory() + slot % kStages * Stage::kBytes); }

  static KACHEL_DEVICE void run(const Arguments& arguments) {
    const int across = ceil_div(arguments.c.cols, kRows);
    const Coord corner{block_index() / across * kTokens, block_index() % across * kRows};

    // The hardware writes lane after lane, so each lane fetches the piece that the swizzle puts in its place.
    constexpr Distribution kCopy = line_after_line(Type::bf16, {kTokens, kStep}, 16, kThreads);
    const int copier = async_copier<kCopy>(stage(0));
    auto x = make_window<kCopy>(Tokens(arguments.x), {corner.row, 0}, copier);
    const auto fetch = [&](int slot) {
      async_load_tile(make_window<kCopy>(stage(slot), {}, copier), x);
      x.move({0, kStep});
    };

    auto weight = make_window<kMma.a()>(Weight(arguments.weight), {corner.col, 0});
    Tile<Type::bf16, kMma.a()> ring[kStages];
    const auto refill = [&](int slot) {
      load_tile(ring[slot], weight);
      weight.move({0, kStep});
    };

    // From here on refills and fetches alternate. So when a stage is needed, this many loads have followed its fetch.
    constexpr int kLaterLoads = (kStages - 1) * kLoadsOf<Weight, kMma.a()> + (kStages - 2) * kLoadsOf<Tokens, kCopy>;
    refill(0);
    KACHEL_UNROLL
    for (int slot = 1; slot < kStages; ++slot) {
      fetch(slot - 1);
      refill(slot);
    }

    // The loop runs whole rounds, with zeros beyond K. At an exit in mid-round the compiler would wait for all loads,
    // and in steps after the loop it would drop the refills that nothing reads, which the count relies on.
    Tile<Type::fp32, kMma.c()> sums;
    KACHEL_NO_UNROLL
    for (int round = ceil_div(arguments.x.cols, kStages * kStep); round > 0; --round) {
      KACHEL_UNROLL
      for (int slot = 0; slot < kStages; ++slot) {
        // A wave can wait only for its own loads, so the barrier follows.
        wait_async_loads<kStages - 2, kLaterLoads>();
        sync_shared(kThreads);
        fetch(slot + kStages - 1);
        Tile<Type::bf16, kMma.b()> tokens;
        load_tile(tokens, make_window<kMma.b()>(stage(slot)));
        mma<kMma>(sums, ring[slot], tokens);
        refill(slot);
      }
    }
    wait_async_loads<0>();  // Nothing may land in the shared memory of a block that has ended.
    finish_mma<kMma>(sums);
    const GlobalView<Type::bf16> c(arguments.c);
    convert_and_store_tile(make_window<kMma.c().transposed()>(c, corner), transposed(sums));
  }
};

int main() {
  return run_step([] {
    const Array x = random_array(70, 424);
    const Array weight = random_array(150, 424);
    const int slabs = ceil_div(weight.rows, kUnit.shape().row), units = ceil_div(weight.cols, kUnit.shape().col);
    const Array storage{slabs * kUnit.shape().row, units * kUnit.shape().col};
    const PackedArray packed{storage.buffer.data(), slabs, units};
    const int across = ceil_div(weight.rows, kRows);
    launch<Preshuffle>(kernel_device(), {.blocks = across * ceil_div(weight.cols, kStep)}, {weight.strided(), packed});

    const Array c{x.rows, weight.rows};
    launch<AsyncGemm>(kernel_device(),
                      {.blocks = ceil_div(x.rows, kTokens) * across, .shared_bytes = AsyncGemm::kSharedBytes},
                      {packed, x.strided(), c.strided()});
    check(c, product(x, weight), kAsBf16Rounds);
  });
}
