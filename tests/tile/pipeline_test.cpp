// The parts of kachel/pipeline in kernels that are not the GEMM's.
#include <fmt/format.h>

#include <set>

#include "kachel/pipeline/tile_order.hpp"
#include "kachel/pipeline/warp_split.hpp"
#include "tile/harness.hpp"

namespace kachel::detail::test {
namespace {

constexpr const char* kText = R"(
#include "kachel/pipeline/warp_specialisation.hpp"

constexpr WarpSplit kSplit = split_warps(kArch, 128, 128, 1);

/// A[64, 192] times B[64, 192] transposed. A comes by cp.async, and B by TMA from one matrix of five dimensions.
template <int Swizzle, Axis Contiguous>
KACHEL_DEVICE void product(const Arguments& a) {
  using A = SharedView<Type::bf16, swizzled_layout(Type::bf16, {64, 64}, kCol, Swizzle)>;
  using B = SharedView<Type::bf16, swizzled_layout(Type::bf16, {64, 64}, Contiguous, Swizzle)>;
  constexpr SharedBuffers kOfA{0, A::kBytes, 2};
  constexpr SharedBuffers kOfB = kOfA.then(B::kBytes, 2, 1024);
  constexpr SharedBuffers kBarriers = kOfB.then(StageRing<2>::kBytes, 2);
  constexpr TiledMma kMma{wgmma(Type::bf16, 64), {1, 1, 4}};
  TileRing<A, kOfA> left(shared_memory() + kBarriers.at(0));
  TileRing<B, kOfB> right(shared_memory() + kBarriers.at(1));
  left.initialise(kSplit.all, kSplit.producers, 4);
  right.initialise(kSplit.all, 1, 4);
  const auto produce = [&](int /*warp*/) {
    const int thread = thread_index() - kSplit.consumers;
    auto from = make_window<coalesced({64, 64}, 8, 128)>(GlobalView<Type::bf16, kVectors>(a.other), {}, thread);
    for (int k = 0; k < 192; k += 64, from.move({0, 64})) {
      left.load(from, thread);
      if (thread == 0) right.load(matrix_of(a.in_map, 1, 0, 2), {0, k});
    }
    commit_async_loads();
    wait_async_loads<0>();
  };
  specialise_warps<kSplit>(produce, [&] {
    Tile<Type::fp32, kMma.c()> sums;
    for (int k = 0; k < 192; k += 64) {
      const A of_a = left.acquire();
      publish_to_async_units();
      mma<kMma>(sums, SharedOperand(of_a, {}), SharedOperand(right.acquire(), {}));
      finish_mma<kMma>(sums);
      left.release_previous();
      right.release_previous();
    }
    store_tile(make_window<kMma.c()>(Plain<Type::fp32>(a.out)), sums);
  });
}
)";

constexpr std::array kSwizzles{16, 32, 64, 128};

std::string function_for(int swizzle, bool k_major) {
  return fmt::format("product<{}, {}>", swizzle, k_major ? "kCol" : "kRow");
}

Kernels kernels() {
  Kernels all{kText, {}, Arch::sm90};
  for (const int swizzle : kSwizzles) {
    all.functions.insert(all.functions.end(), {function_for(swizzle, true), function_for(swizzle, false)});
  }
  return all;
}

TEST(Pipeline, MultipliesUnderEverySwizzleFromAMapOfRankFive) {
  const Matrix a = small_integers(Type::bf16, {64, 192}, 1);
  for (const bool k_major : {true, false}) {
    // There are 2 x 2 x 3 matrices, whose rows and whose K end inside the tile.
    const Coord one = k_major ? Coord{56, 176} : Coord{176, 56};
    const Matrix all = small_integers(Type::bf16, {12 * one.row, one.col}, 2);
    const Matrix b = make_matrix(Type::bf16, {64, 192}, [&](int n, int k) {
      return n >= 56 || k >= 176 ? 0 : all.code((8 * one.row) + (k_major ? n : k), k_major ? k : n);
    });
    const u64 line = u64{2} * one.col;
    const u64 matrix = line * one.row;
    for (const int swizzle : kSwizzles) {
      const TensorMapSpec map{.element_bytes = 2,
                              .rank = 5,
                              .extents = {static_cast<u64>(one.col), static_cast<u64>(one.row), 3, 2, 2},
                              .stride_bytes = {line, matrix, 3 * matrix, 6 * matrix},
                              .box = {static_cast<u32>(swizzle / 2), 64, 1, 1, 1},
                              .swizzle_bytes = swizzle == 16 ? 0 : swizzle};
      expect_output(kernels(),
                    {.function = function_for(swizzle, k_major), .threads = 256, .in = all, .other = a, .in_map = map},
                    product(a, b), Match::value);
    }
  }
}

TEST(Pipeline, CompilesForGpus) { expect_compiles_for_gpus(kernels().source(), Arch::sm90); }

TEST(Pipeline, RasterisesEachTileOnceAndBandAfterBand) {
  for (const u32 band : {1, 3, 4, 7}) {
    std::set<std::pair<int, int>> seen;
    for (u32 index = 0; index < 7 * 5; ++index) {
      const Coord tile = rasterise(index, 7, 5, band);
      EXPECT_EQ(tile.row / band, index / (5 * band));
      if (tile.row < 7 && tile.col < 5) seen.emplace(tile.row, tile.col);
    }
    EXPECT_EQ(seen.size(), 7 * 5);
  }
}

TEST(Pipeline, SplitsRegistersAsFlashAttentionDoes) {
  const auto registers = [](int consumers, int kept) {
    const WarpSplit split = split_warps(Arch::sm90, consumers, 128, 1, kept);
    return std::array{split.registers, split.consumer_registers, split.producer_registers};
  };
  EXPECT_EQ(registers(256, 24), (std::array{168, 240, 24}));
  EXPECT_EQ(registers(384, 32), (std::array{128, 160, 32}));
  EXPECT_EQ(registers(256, 0), (std::array{168, 168, 168}));
}

}  // namespace
}  // namespace kachel::detail::test
