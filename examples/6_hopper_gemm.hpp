// Step 6 computes C = A * B^T as Hopper wants it: a producer warp loads by TMA, and two warpgroups multiply by wgmma.
#pragma once

#include "kachel/pipeline/tile_order.hpp"
#include "kachel/pipeline/warp_specialisation.hpp"
#include "kachel/tile/arguments.hpp"
#include "kachel/tile/mma.hpp"

using namespace kachel;

template <int Rows, int Cols>
using Stage = SharedView<Type::bf16, swizzled_layout(Type::bf16, {Rows, Cols})>;

struct HopperGemm {
  static constexpr int kM = 128, kN = 256, kK = 64, kStages = 4;
  struct Arguments {
    InMap<Stage<kM, kK>> a;    // [M, K]
    InMap<Stage<kN, kK>> b;    // [N, K]
    OutMap<Stage<16, 128>> c;  // [M, N]
  };
  // The producer's warpgroup keeps 24 registers a thread, which leaves 240 for the consumers.
  static constexpr WarpSplit kSplit = split_warps(Arch::sm90, 256, 128, 1, 24);
  static constexpr int kThreads = kSplit.all;
  static constexpr int kBlocksPerSm = 1;
  static constexpr SharedBuffers kOfA{0, Stage<kM, kK>::kBytes, kStages};
  static constexpr SharedBuffers kOfB = kOfA.then(Stage<kN, kK>::kBytes, kStages);
  static constexpr SharedBuffers kOfC = kOfB.then(Stage<16, 128>::kBytes, 8);
  static constexpr int kSharedBytes = kOfC.end() + 2 * StageRing<kStages>::kBytes;
  static constexpr TiledMma kMma{wgmma(Type::bf16, kN), {1, 1, kK / 16}};

  static KACHEL_DEVICE void run(const Arguments& arguments) {
    TileRing<Stage<kM, kK>, kOfA> a(shared_memory() + kOfC.end());
    TileRing<Stage<kN, kK>, kOfB> b(shared_memory() + kOfC.end() + a.kBytes);
    a.set_up(1, 8, thread_index());
    b.initialise(kThreads, 1, 8);
    // A persistent block takes tile after tile, so the producer loads the next while the consumers store this one.
    const auto for_each_tile = [&](const auto& body) {
      const int down = ceil_div(arguments.c.rows(), kM), across = ceil_div(arguments.c.cols(), kN);
      for (int index = block_index(); index < down * across; index += block_count()) {
        const Coord tile = rasterise(index, down, across, 16);
        body(Coord{tile.row * kM, tile.col * kN});
      }
    };
    const auto load = [&](Coord corner) {
      for (int k = 0; k < arguments.a.cols(); k += kK) {
        a.load(arguments.a.map(), {corner.row, k});
        b.load(arguments.b.map(), {corner.col, k});
      }
    };
    const auto multiply = [&](Coord corner) {
      Tile<Type::fp32, kMma.c()> sums;
      for (int k = 0; k < arguments.a.cols(); k += kK) {
        const SharedOperand left(a.acquire(), {warp_index() / 4 * 64, 0});
        mma<kMma>(sums, left, SharedOperand(b.acquire(), {}));
        finish_mma<kMma>(sums);  // Meanwhile the other warpgroup keeps the tensor cores busy.
        a.release_previous();
        b.release_previous();
      }
      store(arguments.c.map(), {corner.row + 16 * warp_index(), corner.col}, sums);
    };
    const auto produce = [&](int producer) {
      if (producer == 0 && elect_lane()) for_each_tile(load);
    };
    specialise_warps<kSplit>(produce, [&] {
      for_each_tile(multiply);
      wait_async_stores<0>();
    });
  }

  // Each warp passes its 16 rows through a buffer of its own, a half at a time, and leaves the rest to TMA.
  static KACHEL_DEVICE void store(const TensorMap& c, Coord corner, const Tile<Type::fp32, kMma.c()>& sums) {
    constexpr Distribution kHalf = TiledMma{mma_sync(Type::bf16), {1, 16, 1}}.c();
    const auto buffer = stage_at<Stage<16, 128>, kOfC>(warp_index());
    KACHEL_UNROLL
    for (int col = 0; col < kN; col += 128) {
      wait_async_stores<0>();
      sync_warp();
      convert_and_store_tile(make_window<kHalf>(buffer, {}, lane_index()), part_of<kHalf>(sums, {0, col}));
      publish_to_async_units();
      sync_warp();
      if (lane_index() == 0) async_store_tile(c, {corner.row, corner.col + col}, buffer);
    }
  }
};
