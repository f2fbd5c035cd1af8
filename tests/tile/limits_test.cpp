// Uses at the limits of the tile layer: each must work, or fail to compile with its cause.
#include "tile/misuse.hpp"
#include "tile/packing.hpp"

namespace kachel::detail::test {
namespace {

constexpr const char* kText = R"(
template <Distribution Unit, Distribution D>
KACHEL_DEVICE void unpack(const Arguments& a) {
  Tile<Type::bf16, D> tile;
  load_tile(tile, make_window<D>(packed_view<Type::bf16, Unit>(a.in), a.in_origin).moved(a.step));
  store_tile(make_window<D>(Plain<Type::bf16>(a.out)), tile);
}

KACHEL_DEVICE void unpack_fragments(const Arguments& a) { unpack<kFragment, kFragment.repeat(kRow, 2)>(a); }
KACHEL_DEVICE void unpack_column(const Arguments& a) { unpack<kFragment.one_per_row(), kFragment.one_per_row()>(a); }

KACHEL_DEVICE void walk_shared(const Arguments& a) {
  const SharedView<Type::bf16, Layout::strided(16, 32, 32)> stage(arch::shared_memory());
  copy<coalesced({16, 32}, 8, 32)>(stage, {}, Plain<Type::bf16>(a.in), {});
  sync_threads(32);
  auto window = make_window<kFragment>(stage);
  for (int col = 0; col < 32; col += 16, window.move({0, 16})) {
    Tile<Type::bf16, kFragment> tile;
    load_tile(tile, window);
    store_tile(make_window<kFragment>(Plain<Type::bf16>(a.out), {0, col}), tile);
  }
}
)";

const Kernels kKernels{kText, {"unpack_fragments", "unpack_column", "walk_shared"}};

void expect_unpacked(Coord origin, Coord step) {
  const Matrix plain = random_codes(Type::bf16, {64, 64});
  expect_output(
      kKernels,
      {.function = "unpack_fragments", .threads = 32, .in = pack_fragments(plain), .in_origin = origin, .step = step},
      window_of(plain, origin + step, {32, 16}));
}

TEST(Limits, APackedWindowMovesBackwards) { expect_unpacked({32, 32}, {-16, -16}); }

TEST(Limits, APackedWindowStartsAboveTheMatrix) { expect_unpacked({-16, 0}, {}); }

TEST(Limits, APackedColumnLeftOfTheMatrixIsZero) {
  const Matrix plain = random_codes(Type::bf16, {32, 4});
  expect_output(kKernels,
                {.function = "unpack_column", .threads = 32, .in = pack_columns(plain), .in_origin = {16, -1}},
                window_of(plain, {16, -1}, {16, 1}));
}

TEST(Limits, ASharedWindowMovesPastTheEndAfterItsLastLoad) {
  const Matrix in = random_codes(Type::bf16, {16, 32});
  expect_output(kKernels, {.function = "walk_shared", .threads = 32, .in = in}, in);
}

TEST(Limits, RowsOfSeveralWarpsAreReduced) {
  const Kernels kernels{R"(
KACHEL_DEVICE void sum_rows(const Arguments& a) {
  constexpr Distribution kSums = wgmma(Type::bf16, 16).c();
  Tile<Type::fp32, kSums> tile;
  Tile<Type::fp32, kSums.one_per_row()> sums;
  load_tile(tile, make_window<kSums>(Plain<Type::fp32>(a.in)));
  reduce_rows(sums, tile, [](float x, float y) { return x + y; });
  store_tile(make_window<kSums.one_per_row()>(Plain<Type::fp32>(a.out)), sums);
}
)",
                        {"sum_rows"}};
  const Matrix in = small_integers(Type::fp32, {64, 16}, 1);
  const Matrix ones = make_matrix(Type::fp32, {1, 16}, [](int, int) { return encode(Type::fp32, 1); });
  expect_output(kernels, {.function = "sum_rows", .in = in}, product(in, ones), Match::value);
}

const std::vector<Misuse> kBeyondTheLimits = {
    {"constexpr TiledMma kBad{mma_sync(Type::uint8)}; Tile<Type::fp32, kBad.c()> c;"
     "mma<kBad>(c, Tile<Type::uint8, kBad.a()>{}, Tile<Type::uint8, kBad.b()>{});",
     "needs fp16, bf16, fp32 or int8"},
    {"constexpr TiledMma kBad{wgmma(Type::bf16, 24)}; Tile<Type::fp32, kBad.c()> c;"
     "const SharedView<Type::bf16, swizzled_layout(Type::bf16, {24, 64})> s({});"
     "mma<kBad>(c, Tile<Type::bf16, kBad.a()>{}, SharedOperand(s, {}));",
     "wgmma needs a width"},
    {"constexpr Distribution kWide = TiledMma{mma_sync(Type::bf16), {1, 2, 3}}.b(); Tile<Type::bf16, kWide> t;"
     "convert_tile(t, Tile<Type::int4, interleaved(kWide)>{});",
     "elements that come in eights"},
    {"Tile<Type::bf16, kFragment> t; dequantize_tile(t, Tile<Type::int4, interleaved(kFragment)>{},"
     "per_block<Coord{1, 4}>(Tile<Type::bf16, kFragment.one_per_row().repeat(kCol, 4)>{}));",
     "a block must be a multiple of the columns"},
    {"Tile<Type::bf16, kFragment> t; dequantize_tile(t, Tile<Type::int4, interleaved(kFragment)>{},"
     "per_block<Coord{1, 16}>(Tile<Type::bf16, kRuns>{}));",
     "scales and zeros must lie in the threads"},
    {"part_of<Distribution{}.repeat(kCol, 2).spread(kRow, 32)>(Tile<Type::bf16, kFragment>{}, {});",
     "the same threads"},
    {"constexpr Distribution kBad = coalesced({16, 20}, 8, 32);", "a run that divides"},
    {"constexpr Layout kBad = Layout::strided(4, 4, 4).swap(0, 2);", "no such dimension"},
    {"constexpr Layout kBad = swizzled_layout(Type::bf16, {4, 128});", "a multiple of 8 rows"},
    {"constexpr Layout kBad = swizzled_layout(Type::bf16, {16, 32});", "a multiple of swizzle_width"},
};

TEST(Limits, TheHostCompilerRefusesWhatLiesBeyond) {
  for (const Misuse& misuse : kBeyondTheLimits) expect_refused_by_host_compiler({misuse});
}

TEST(Limits, NvrtcRefusesWhatLiesBeyond) {
  for (const Misuse& misuse : kBeyondTheLimits) expect_refused_by_nvrtc({misuse});
}

}  // namespace
}  // namespace kachel::detail::test
