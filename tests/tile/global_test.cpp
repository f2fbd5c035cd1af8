// load_tile and store_tile over strided and packed matrices in global memory.
#include "tile/harness.hpp"
#include "tile/packing.hpp"

namespace kachel::detail::test {
namespace {

constexpr const char* kText = R"(
constexpr Access kColumnVectors{.vector_bytes = 16, .vector_axis = kRow};
constexpr Distribution kRuns = coalesced({32, 32}, 8, 128);
constexpr Distribution kQuarters = kFragment.spread(kRow, 2).spread(kCol, 2);

/// Both windows start one step short of their origins.
template <Distribution D, class To, class From>
KACHEL_DEVICE void move_and_copy(const To& to, const From& from, const Arguments& a) {
  const Coord back{-a.step.row, -a.step.col};
  auto source = make_window<D>(from, a.in_origin + back);
  source.move(a.step);
  Tile<To::kType, D> tile;
  load_tile(tile, source);
  store_tile(make_window<D>(to, a.out_origin + back).moved(a.step), tile);
}

template <Type T, Access A, Distribution D>
KACHEL_DEVICE void strided(const Arguments& a) {
  move_and_copy<D>(GlobalView<T, A>(a.out), GlobalView<T, A>(a.in), a);
}

KACHEL_DEVICE void transpose(const Arguments& a) {
  Tile<Type::bf16, kRuns> tile;
  load_tile(tile, make_window<kRuns>(GlobalView<Type::bf16, Access{.vector_bytes = 16, .read_once = true}>(a.in)));
  store_tile(make_window<kRuns.transposed()>(Plain<Type::bf16>(a.out)), transposed(tile));
}

constexpr Distribution kUnits = kFragment.repeat(kCol, 2).repeat(kRow, 2).spread(kRow, 2).spread(kCol, 2);
constexpr Distribution kColumn = kFragment.one_per_row();

template <Type T, Distribution Unit, Distribution D>
KACHEL_DEVICE void unpack(const Arguments& a) {
  move_and_copy<D>(Plain<T>(a.out), packed_view<T, Unit>(a.in), a);
}

/// Loads in the stored order, and leaves it to the conversion to bring the elements into the wanted one.
template <Type T, Distribution Unit, Distribution Wanted>
KACHEL_DEVICE void widen(const Arguments& a) {
  Tile<Type::bf16, Wanted> tile;
  load_and_convert_tile(tile, make_window<as_stored(Wanted, Unit)>(packed_view<T, Unit>(a.in), a.in_origin));
  store_tile(make_window<Wanted>(Plain<Type::bf16>(a.out)), tile);
}

constexpr Distribution kCodeUnit = interleaved(kFragment.repeat(kCol, 4));
constexpr Distribution kPairs = kFragment.repeat(kCol, 8).repeat(kRow, 2);
constexpr Distribution kFours = mma_sync(Type::fp8).a().repeat(kCol, 4).repeat(kRow, 2);

KACHEL_DEVICE void pack(const Arguments& a) {
  move_and_copy<kUnits>(packed_view<Type::bf16, kFragment>(a.out), Plain<Type::bf16>(a.in), a);
}
)";

constexpr Coord kTile{32, 32};

struct Strided {
  std::string function;
  Type type = Type::bf16;
  Storage storage = {};
  Coord grain = {1, 1};  ///< what shapes and origins must be multiples of
};

const std::vector<Strided> kStrided = {
    {"strided<Type::bf16, kVectors, kRuns>", Type::bf16, {.gap = 8}, {1, 8}},
    {"strided<Type::bf16, kVectors, kQuarters>", Type::bf16, {}, {1, 8}},
    {"strided<Type::bf16, kColumnVectors, kRuns.transposed()>", Type::bf16, {Axis::row, 8}, {8, 1}},
    {"strided<Type::bf16, kColumnVectors, kRuns>", Type::bf16, {Axis::row}, {8, 1}},
    {"strided<Type::fp16, Access{}, kRuns>", Type::fp16, {.gap = 1}},
    {"strided<Type::fp32, kVectors, kRuns>", Type::fp32, {.gap = 4}, {1, 4}},
    {"strided<Type::fp32, Access{}, kQuarters>", Type::fp32, {Axis::row, 2, 3}},
    {"strided<Type::fp8, Access{.vector_bytes = 8}, kRuns>", Type::fp8, {}, {1, 8}},
    {"strided<Type::int8, Access{}, kRuns>", Type::int8, {.stride = 2}},
    {"strided<Type::int4, Access{.vector_bytes = 4}, kRuns>", Type::int4, {.gap = 8}, {1, 8}},
    {"strided<Type::fp4, Access{.vector_bytes = 1}, kRuns>", Type::fp4, {.gap = 2}, {1, 2}},
};

constexpr const char* kUnguarded = "strided<Type::bf16, Access{.guard_rows = false, .guard_cols = false}, kRuns>";
constexpr const char* kUnpackFragments = "unpack<Type::bf16, kFragment, kUnits>";
constexpr const char* kUnpackColumns = "unpack<Type::fp16, kColumn, kColumn.repeat(kCol, 3).spread(kRow, 4)>";
constexpr const char* kUnpackRuns = "unpack<Type::bf16, kFragment, kRuns>";
constexpr const char* kWidenCoreMatrices = "widen<Type::int8, core_matrix_unit(Type::int8, 64), kPairs>";
constexpr const char* kWidenInterleaved = "widen<Type::int4, kCodeUnit, kFours>";

Kernels kernels() {
  Kernels all{.text = kText, .functions = functions_of(kStrided), .portable = true};
  all.functions.insert(all.functions.end(), {kUnguarded, "transpose", "pack", kUnpackFragments, kUnpackColumns,
                                             kUnpackRuns, kWidenCoreMatrices, kWidenInterleaved});
  return all;
}

Coord on_grain(Coord where, Coord grain) {
  return {where.row / grain.row * grain.row, where.col / grain.col * grain.col};
}

/// The output has another shape than the input, so that the two have different strides.
void expect_copy(const Strided& each, Coord from, Coord to, Coord step = {}) {
  const Call call{.function = each.function,
                  .in = random_codes(each.type, on_grain({45, 51}, each.grain), each.storage),
                  .in_origin = on_grain(from, each.grain),
                  .out_origin = on_grain(to, each.grain),
                  .step = on_grain(step, each.grain)};
  const Matrix tile = window_of(call.in, call.in_origin, kTile);
  const auto code = [&](int row, int col) {
    const Coord where{row - call.out_origin.row, col - call.out_origin.col};
    return tile.contains(where.row, where.col) ? tile.code(where.row, where.col) : unwritten(each.type);
  };
  expect_output(kernels(), call, make_matrix(each.type, on_grain({53, 43}, each.grain), code, each.storage));
}

constexpr Coord kInside{9, 11};
const std::vector<Coord> kOverEdges = {{-9, 3},    {3, -9},  {29, 3},  {3, 29},
                                       {-17, -25}, {33, 35}, {-64, 0}, {0, 1 << 30}};

TEST(GlobalView, LoadsZerosBeyondEachEdge) {
  for (const Strided& each : kStrided) {
    for (const Coord origin : kOverEdges) expect_copy(each, origin, kInside);
  }
}

TEST(GlobalView, DropsStoresBeyondEachEdge) {
  for (const Strided& each : kStrided) {
    for (const Coord origin : kOverEdges) expect_copy(each, kInside, origin);
  }
}

TEST(GlobalView, WindowsMoveInEveryDirection) {
  for (const Strided& each : kStrided) {
    for (const Coord step : {Coord{0, 75}, {-99, 0}, {41, -27}}) expect_copy(each, {-9, 29}, kInside, step);
  }
}

TEST(GlobalView, NeedsNoGuardsInside) { expect_copy({kUnguarded}, {13, 19}, {21, 11}); }

TEST(Tile, TransposedSwapsRowsAndColumns) {
  const Matrix in = random_codes(Type::bf16, kTile);
  expect_output(kernels(), {.function = "transpose", .in = in},
                make_matrix(in.type, kTile, [&](int row, int col) { return in.code(col, row); }));
}

TEST(PackedView, StoresInFragmentOrderAndDropsUnitsBeyondTheEdges) {
  const Matrix in = random_codes(Type::bf16, {48, 48});
  expect_output(kernels(), {.function = "pack", .in = in}, pack_fragments(in));
}

TEST(PackedView, LoadsUnitsAndZerosBeyondTheEdges) {
  const Matrix plain = random_codes(Type::bf16, {80, 96});
  for (const Coord origin : {Coord{0, 0}, {16, 32}, {48, 64}}) {
    expect_output(kernels(),
                  {.function = kUnpackFragments, .in = pack_fragments(plain), .in_origin = origin, .step = origin},
                  window_of(plain, origin, {64, 64}));
  }
}

TEST(PackedView, GivesLanesOfOneRowTheSameValue) {
  const Matrix plain = random_codes(Type::fp16, {80, 5});
  for (const Coord origin : {Coord{0, 0}, {32, 3}}) {
    expect_output(kernels(),
                  {.function = kUnpackColumns, .in = pack_columns(plain), .in_origin = origin, .step = origin},
                  window_of(plain, origin, {64, 3}));
  }
}

TEST(PackedView, LoadsInAnotherDistributionThanItsUnit) {
  const Matrix plain = random_codes(Type::bf16, {48, 64});
  for (const Coord origin : {Coord{0, 0}, {32, 48}}) {
    expect_output(kernels(), {.function = kUnpackRuns, .in = pack_fragments(plain), .in_origin = origin},
                  window_of(plain, origin, kTile));
  }
}

TEST(PackedView, LoadsAsStoredForAnotherInstruction) {
  const auto expect_widened = [](const char* function, const Matrix& plain, const Matrix& packed) {
    expect_output(kernels(), {.function = function, .threads = 32, .in = packed, .in_origin = {16, 64}},
                  make_matrix(Type::bf16, {32, 128},
                              [&](int row, int col) { return encode(Type::bf16, plain.value(16 + row, 64 + col)); }));
  };
  const Matrix bytes = random_codes(Type::int8, {48, 192});
  expect_widened(kWidenCoreMatrices, bytes, pack_core_matrices(bytes));
  const Matrix nibbles = random_codes(Type::int4, {48, 192});
  expect_widened(kWidenInterleaved, nibbles, pack_interleaved(nibbles));
}

TEST(GlobalView, CompilesForGpus) { expect_compiles_for_gpus(kernels()); }

}  // namespace
}  // namespace kachel::detail::test
