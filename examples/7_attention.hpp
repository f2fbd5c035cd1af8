// Step 7 computes causal attention on Hopper. The scores never leave the registers.
#pragma once

#include "kachel/pipeline/ping_pong.hpp"
#include "kachel/pipeline/warp_specialisation.hpp"
#include "kachel/tile/arguments.hpp"
#include "kachel/tile/arithmetic.hpp"
#include "kachel/tile/mma.hpp"
#include "kachel/tile/reduce.hpp"

using namespace kachel;

struct CausalAttention {
  // A step takes 128 queries and 128 keys, of a head size of 128. wgmma reads the values' stage as its transpose.
  using Stage = SharedView<Type::bf16, swizzled_layout(Type::bf16, {128, 128})>;
  using Transposed = SharedView<Type::bf16, swizzled_layout(Type::bf16, {128, 128}, Axis::row)>;
  using Buffer = SharedView<Type::bf16, swizzled_layout(Type::bf16, {16, 128})>;
  struct Arguments {
    InMap<Stage, 3> q, k, v;  // All four are [heads, tokens, 128].
    OutMap<Buffer, 3> out;
    float scale;  // It is positive, and brings a score to units of log 2.
  };
  static constexpr WarpSplit kSplit = split_warps(Arch::sm90, 256, 128, 1, 24);
  static constexpr SharedBuffers kOfQ{0, Stage::kBytes}, kOfK = kOfQ.then(Stage::kBytes, 2);
  static constexpr SharedBuffers kOfV = kOfK.then(Stage::kBytes, 2), kOfOut = kOfV.then(Buffer::kBytes, 8);
  static constexpr int kThreads = kSplit.all, kBlocksPerSm = 1, kSharedBytes = kOfOut.end() + 3 * 32;
  static constexpr TiledMma kMma{wgmma(Type::bf16, 128), {1, 1, 8}};

  // NOLINTNEXTLINE(readability-function-size): it reads from top to bottom
  static KACHEL_DEVICE void run(const Arguments& a) {
    TileRing<Stage, kOfQ> queries(shared_memory() + kOfOut.end());
    TileRing<Stage, kOfK> keys(shared_memory() + kOfOut.end() + 32);
    TileRing<Transposed, kOfV> values(shared_memory() + kOfOut.end() + 64);
    queries.set_up(1, 8, thread_index());
    keys.set_up(1, 8, thread_index());
    values.initialise(kThreads, 1, 8);
    // A job is a tile of queries from the end and one from the start, so that all jobs take equally long.
    const auto for_each_tile = [&](const auto& body) {
      const int tiles = ceil_div(a.q.rows(), 128), pairs = ceil_div(tiles, 2);
      for (int turn = 0, job = block_index(); job < a.q.extent(0) * pairs; job += turn * block_count(), turn ^= 1) {
        const int early = job % pairs, late = tiles - 1 - early;
        if (turn == 0 || early < late) body(job / pairs, 128 * (turn == 0 ? late : early));
      }
    };
    const auto load = [&](int head, int row) {
      queries.load(a.q.map(head), {row, 0});
      for (int key = row; key >= -128; key -= 128) {  // The keys are a step ahead of the values.
        if (key >= 0) keys.load(a.k.map(head), {key, 0});
        if (key < row) values.load(a.v.map(head), {0, key + 128});
      }
    };
    const int warp = warp_index(), first_row = warp / 4 * 64, thread = thread_index() % 128;
    const PingPong<2, 128> turns(warp / 4);
    const auto attend = [&](int head, int row) {
      Tile<Type::bf16, kMma.a()> q, weights;
      Tile<Type::fp32, kMma.c()> scores, exact, sums;
      Tile<Type::fp32, kMma.c().one_per_row()> top, total, added, factor;
      const auto weight = [&](float x, float most) { return fast_exp2(multiply_add(x, a.scale, -most * a.scale)); };
      const auto weigh = [&] {
        map_tile(exact, weight, scores, top);
        convert_tile(weights, exact);
        fill_tile(added, 0);
        fold_rows(added, exact, Plus{});
      };
      const auto raise_top_and_weigh = [&] {
        factor = top;
        reduce_rows(top, scores, Maximum{});
        map_tile(factor, weight, factor, top);
        map_tile(total, Times{}, total, factor);
        map_tile(sums, Times{}, sums, factor);
        weigh();
      };
      load_tile(q, make_window<kMma.a()>(queries.acquire(), {first_row, 0}, thread));
      // The keys go backwards from the diagonal, so only the first step needs a mask.
      mma<kMma>(scores, q, SharedOperand(keys.acquire(), {}), false);
      finish_mma<kMma>(scores);
      queries.release_previous();  // Only a use of q shows that its loads have ended.
      keys.release_previous();
      mask_tile(scores, [](Coord at) { return at.col <= at.row; }, -kInfinity, {first_row, 0}, thread);
      fill_tile(top, -kInfinity);
      raise_top_and_weigh();
      total = added;
      for (int key = row - 128; key >= 0; key -= 128) {
        const SharedOperand next_keys(keys.acquire(), {});
        turns.wait();  // One warpgroup multiplies while the other does its softmax.
        mma<kMma>(scores, q, next_keys, false);
        mma<kMma>(sums, weights, SharedOperand(values.acquire(), {}));
        turns.pass_on();
        finish_mma<kMma, 1>(scores);
        keys.release_previous();
        finish_mma<kMma>(sums);
        values.release_previous();
        weigh();  // A stale top will do, unless the weights grow too large.
        if (any_lane(added.get(0) + added.get(1) > 0x1p20F)) raise_top_and_weigh();
        map_tile(total, Plus{}, total, added);
      }
      mma<kMma>(sums, weights, SharedOperand(values.acquire(), {}));
      join_rows<kMma.c()>(total, Plus{});
      wait_async_stores<0>();
      finish_mma<kMma>(sums);
      values.release_previous();
      map_tile(sums, [](float sum, float by) { return sum * fast_reciprocal(by); }, sums, total);
      const auto buffer = stage_at<Buffer, kOfOut>(warp);
      convert_and_store_tile(make_window<kMma.c()>(buffer, {}, lane_index()), sums);
      publish_to_async_units();
      sync_warp();
      if (lane_index() == 0) async_store_tile(a.out.map(head), {row + 16 * warp, 0}, buffer);
    };
    const auto produce = [&](int producer) {
      if (producer == 0 && elect_lane()) for_each_tile(load);
    };
    specialise_warps<kSplit>(produce, [&] {
      turns.start();
      for_each_tile(attend);
      wait_async_stores<0>();
    });
  }
};
