// Rotary position embedding. A thread loads one run of a token's angles, and turns that run of a few heads.
#pragma once

#include "kachel/ops/kv_cache/heads.hpp"
#include "kachel/tile/arithmetic.hpp"
#include "kachel/tile/rotary.hpp"
#include "kachel/tile/sync.hpp"

namespace kachel::detail {

template <RopeConfig C>
struct RopeKernel {
  using Arguments = RopeArguments;
  static constexpr int kThreads = C.threads;
  static constexpr int kBlocksPerSm = 512 / C.threads;

  static KACHEL_DEVICE void run(const Arguments& arguments) {
    const TokenWork work = work_of_thread(arguments.grid, kThreads);
    const Places places = places_of(arguments, work);
    wait_for_previous_kernel();
    let_next_kernel_start();
    if (!work.exists) return;

    // The angles take two loads in a row, so the position's comes first, and the heads' travel beside them.
    const bool turns = work.run < arguments.turning_runs;
    const int position = position_of(arguments.positions, work.token);
    Tile<C.type, kOneRun> runs[C.heads][kRuns];
    for_each_run(arguments, arguments.x, work, places,
                 [&](const auto& view, Coord where, int head, int half)
                     KACHEL_INLINE_LAMBDA { runs[head][half] = load_run(view, where); });
    const auto cos = angles_of(arguments.cos, position, work.run);
    const auto sin = angles_of(arguments.sin, position, work.run);
    if (turns) {
      KACHEL_UNROLL
      for (int head = 0; head < C.heads; ++head) turn(runs[head], cos, sin);
    }
    for_each_run(arguments, arguments.out, work, places,
                 [&](const auto& view, Coord where, int head, int half)
                     KACHEL_INLINE_LAMBDA { store_run(view, where, runs[head][half]); });
  }

 private:
  /// A value's partner lies in a second run, unless they are neighbours.
  static constexpr int kRuns = C.interleaved ? 1 : 2;
  static constexpr int kAngles = kHeadRun * kRuns / 2;
  static constexpr Distribution kOfAngles = Distribution{}.repeat(Axis::col, kAngles);
  using Angles = Tile<Type::fp32, kOfAngles>;

  /// Where each of a thread's runs starts in a head, and where the stretch that it belongs to ends.
  struct Places {
    int first[kRuns];
    int end[kRuns];
  };

  static KACHEL_DEVICE Places places_of(const Arguments& arguments, const TokenWork& work) {
    const int turned = 2 * arguments.cos.cols;
    const int beyond = work.run - arguments.turning_runs;
    Places places{};
    KACHEL_UNROLL
    for (int i = 0; i < kRuns; ++i) {
      places.first[i] =
          beyond < 0 ? i * turned / kRuns + work.run * kHeadRun : turned + (beyond * kRuns + i) * kHeadRun;
      places.end[i] = beyond < 0 ? (i + 1) * turned / kRuns : arguments.cols;
    }
    return places;
  }

  template <class Body>
  static KACHEL_DEVICE void for_each_run(const Arguments& arguments, const HeadArray& array, const TokenWork& work,
                                         const Places& places, const Body& body) {
    KACHEL_UNROLL
    for (int head = 0; head < C.heads; ++head) {
      KACHEL_UNROLL
      for (int i = 0; i < kRuns; ++i) {
        body(heads_of<C.type, C.vector>(array, work.token, {arguments.heads, places.end[i]}),
             Coord{work.group + head * arguments.grid.groups.value, places.first[i]}, head, i);
      }
    }
  }

  static KACHEL_DEVICE int position_of(const StridedArray& positions, Coord token) {
    if (positions.data == nullptr) return token.col;
    return static_cast<int>(load_element(GlobalView<Type::int32>(positions), token).code(0));
  }

  /// A position that the table lacks gives NaN, so that it shows in the result.
  static KACHEL_DEVICE Angles angles_of(const StridedArray& table, int position, int run) {
    const float otherwise = bit_cast<float>(kFloatNan);
    const bool exists = below(position, table.rows);
    Angles angles;
    map_tile(
        angles, [=](float value) KACHEL_INLINE_LAMBDA { return exists ? value : otherwise; },
        load_run<kOfAngles>(VectorView<C.table, C.table_vector>(table), {exists ? position : -1, run * kAngles}));
    return angles;
  }

  static KACHEL_DEVICE void turn(Tile<C.type, kOneRun> (&runs)[kRuns], const Angles& cos, const Angles& sin) {
    Tile<Type::fp32, kOneRun> values[kRuns];
    KACHEL_UNROLL
    for (int i = 0; i < kRuns; ++i) convert_tile(values[i], runs[i]);
    if constexpr (C.interleaved) {
      rotate_neighbours(values[0], cos, sin);
    } else {
      rotate_halves(values[0], values[1], cos, sin);
    }
    KACHEL_UNROLL
    for (int i = 0; i < kRuns; ++i) convert_tile(runs[i], values[i]);
  }
};

}  // namespace kachel::detail
