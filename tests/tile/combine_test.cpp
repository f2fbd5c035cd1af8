// Loads that transpose, gather or combine several windows, and scans over lanes.
#include <array>

#include "tile/harness.hpp"

namespace kachel::detail::test {
namespace {

constexpr const char* kText = R"(
constexpr Distribution kOperand = kFragment.repeat(kRow, 2);

KACHEL_DEVICE void turn_through_shared(const Arguments& a) {
  const SharedView<Type::bf16, swizzled_layout(Type::bf16, {16, 64})> stage(shared_memory());
  copy<coalesced({16, 64}, 8, 32)>(stage, {}, Plain<Type::bf16>(a.in), {});
  sync_threads(32);
  Tile<Type::bf16, kOperand> tile;
  load_tile_transpose(tile, make_window<kOperand.transposed()>(stage, a.in_origin));
  store_tile(make_window<kOperand>(Plain<Type::bf16>(a.out)), tile);
}

KACHEL_DEVICE void turn_and_widen(const Arguments& a) {
  Tile<Type::fp32, kOperand> tile;
  load_and_convert_tile<true>(tile, make_window<kOperand.transposed()>(Plain<Type::fp8>(a.in), a.in_origin));
  store_tile(make_window<kOperand>(Plain<Type::fp32>(a.out)), tile);
}

KACHEL_DEVICE void combine(const Arguments& a) {
  Tile<Type::bf16, kOperand> tile;
  load_tile_with_elementwise(tile, [](float x, float y) { return 2 * x - y + 1; },
                             make_window<kOperand>(Plain<Type::fp16>(a.in)),
                             make_window<kOperand>(Plain<Type::int8>(a.other)));
  store_tile(make_window<kOperand>(Plain<Type::bf16>(a.out)), tile);
}

/// Each thread moves the element at the row and column that its line of `other` holds.
KACHEL_DEVICE void gather(const Arguments& a) {
  const Plain<Type::int32> places(a.other);
  const auto place = [&](int col) { return static_cast<int>(load_element(places, {thread_index(), col}).code(0)); };
  store_element(Plain<Type::fp8>(a.out), {0, thread_index()},
                load_element(Plain<Type::fp8>(a.in), {place(0), place(1)}));
}

/// Each warp has a row. It gets the running sums, the latest values that are not zero, and the row reversed.
KACHEL_DEVICE void scan(const Arguments& a) {
  auto element = load_element(Plain<Type::int32>(a.in), {warp_index(), lane_index()});
  const int value = static_cast<int>(element.code(0));
  const int results[] = {scan_lanes(value, [](int x, int y) { return x + y; }),
                         scan_lanes(value, [](int x, int y) { return y != 0 ? y : x; }),
                         from_lane(value, kLanes - 1 - lane_index())};
  KACHEL_UNROLL
  for (int i = 0; i < 3; ++i) {
    element.set_code(0, results[i]);
    store_element(Plain<Type::int32>(a.out), {3 * warp_index() + i, lane_index()}, element);
  }
}
)";

const Kernels kKernels{kText, {"turn_through_shared", "turn_and_widen", "combine", "gather", "scan"}};

Matrix turned(const Matrix& in, Type type, Coord origin) {
  return make_matrix(type, {32, 16},
                     [&](int row, int col) { return encode(type, in.value(origin.row + col, origin.col + row)); });
}

TEST(Combine, TransposesOutOfSharedMemory) {
  const Matrix in = small_integers(Type::bf16, {16, 64}, 1);
  expect_output(kKernels, {.function = "turn_through_shared", .threads = 32, .in = in, .in_origin = {0, 24}},
                turned(in, Type::bf16, {0, 24}));
}

TEST(Combine, TransposesAndConvertsOverAnEdge) {
  const Matrix in = small_integers(Type::fp8, {17, 30}, 2);
  expect_output(kKernels, {.function = "turn_and_widen", .threads = 32, .in = in, .in_origin = {3, 1}},
                turned(in, Type::fp32, {3, 1}));
}

TEST(Combine, AppliesTheFunctionInsideAndGivesZeroOutside) {
  const Matrix x = small_integers(Type::fp16, {29, 13}, 3);
  const Matrix y = small_integers(Type::int8, {29, 13}, 4);
  const Matrix expected = make_matrix(Type::bf16, {32, 16}, [&](int row, int col) {
    return x.contains(row, col) ? encode(Type::bf16, 2 * x.value(row, col) - y.value(row, col) + 1) : 0;
  });
  expect_output(kKernels, {.function = "combine", .threads = 32, .in = x, .other = y}, expected);
}

TEST(Element, IsLoadedFromAnywhereAndGuardedAtEachEdge) {
  const Matrix in = random_codes(Type::fp8, {5, 7}, {.gap = 2});
  const Matrix places = make_matrix(Type::int32, {128, 2},
                                    [](int thread, int col) { return (col == 0 ? thread / 11 : thread % 11) - 2; });
  expect_output(
      kKernels, {.function = "gather", .in = in, .other = places},
      make_matrix(Type::fp8, {1, 100}, [&](int, int thread) { return in.code(thread / 11 - 2, thread % 11 - 2); }));
}

TEST(Lanes, AreScannedInOrderWithinEachWarp) {
  const Matrix in = make_matrix(Type::int32, {4, 32},
                                [](int warp, int lane) { return (lane + warp) % (3 + 4 * warp) == 1 ? 20 - lane : 0; });
  const Matrix expected = make_matrix(Type::int32, {12, 32}, [&](int row, int lane) {
    u32 sum = 0;
    u32 latest = 0;
    for (int i = 0; i <= lane; ++i) {
      sum += in.code(row / 3, i);
      if (in.code(row / 3, i) != 0) latest = in.code(row / 3, i);
    }
    return std::array{sum, latest, in.code(row / 3, 31 - lane)}.at(row % 3);
  });
  expect_output(kKernels, {.function = "scan", .in = in}, expected);
}

TEST(Combine, CompilesForGpus) { expect_compiles_for_gpus(kKernels.source()); }

}  // namespace
}  // namespace kachel::detail::test
