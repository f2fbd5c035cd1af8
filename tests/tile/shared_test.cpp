// Tiles on their way through shared memory. They go in by one distribution and come out by another, so that a wrong
// address on the way in does not cancel on the way out.
#include "tile/harness.hpp"
#include "tile/packing.hpp"

namespace kachel::detail::test {
namespace {

constexpr const char* kText = R"(
constexpr Coord kShape{32, 64};
constexpr Distribution kRuns = coalesced(kShape, 8, 128);
constexpr Distribution kOperand = kFragment.repeat(kCol, 2).spread(kRow, 2).spread(kCol, 2);
constexpr Distribution kTurned = kFragment.transposed().repeat(kCol, 2).spread(kCol, 2).spread(kRow, 2);
constexpr Distribution kSums = mma_sync(Type::bf16).c().repeat(kCol, 2).spread(kCol, 4).repeat(kRow, 2);

constexpr Layout kSpacedRows = Layout::strided(32, 64, 72);
constexpr Layout kColumns = Layout::strided(32, 64, 1, 40);
constexpr Layout kSwizzled = swizzled_layout(Type::bf16, kShape);
constexpr Layout kSwizzledColumns = swizzled_layout(Type::bf16, {32, 64}).swap(0, 1);
constexpr Layout kPanels = swizzled_layout(Type::bf16, {48, 192});
constexpr Layout kBlocks = Layout::linear(32 * 72).unmerge(0, 24).unmerge(0, 32).swap(0, 1).merge(1);
constexpr Layout kPadded = Layout::strided(27, 40, 40).pad(0, 2, 3).pad(1, 8, 16);

template <Layout L, Distribution D>
using Matrices = kachel::detail::MatrixAccess<SharedView<Type::bf16, L>, D>;
static_assert(Matrices<kSwizzled, kOperand>::possible() && !Matrices<kSwizzled, kOperand>::transposes());
static_assert(Matrices<kSwizzled, kTurned>::possible() && Matrices<kSwizzled, kTurned>::transposes());
static_assert(Matrices<kColumns, kOperand>::possible() && Matrices<kColumns, kOperand>::transposes());
static_assert(Matrices<kColumns, kTurned>::possible() && !Matrices<kColumns, kTurned>::transposes());

template <Type T, Layout L, Distribution In, Distribution Out>
KACHEL_DEVICE void through(const Arguments& a) {
  const SharedView<T, L> stage(arch::shared_memory());
  copy<In>(stage, a.step, Plain<T>(a.in), {});
  sync_threads(a.threads);
  copy<Out>(Plain<T>(a.out), {}, stage, a.step);
}

KACHEL_DEVICE void shifted(const Arguments& a) {
  const SharedView<Type::bf16, kPanels> stage(arch::shared_memory());
  copy<kRuns>(stage.from({8, 64}), {3, 8}, Plain<Type::bf16>(a.in), {});
  sync_threads(a.threads);
  Tile<Type::bf16, kOperand> tile;
  load_tile(tile, make_window<kOperand>(stage, {16, 0}).moved({-5, 72}));
  store_tile(make_window<kOperand>(Plain<Type::bf16>(a.out)), tile);
}

KACHEL_DEVICE void broadcast(const Arguments& a) {
  constexpr Layout kLine = Layout::linear(64);
  const SharedView<Type::bf16, kLine.replicate(0, 1)> one_row(arch::shared_memory());
  const SharedView<Type::bf16, kLine.replicate(0, 32)> all_rows(arch::shared_memory());
  copy<coalesced({1, 64}, 8, 128)>(one_row, {}, Plain<Type::bf16>(a.in), {});
  sync_threads(a.threads);
  copy<kOperand>(Plain<Type::bf16>(a.out), {}, all_rows, {});
}

/// The second group reads nothing, and is still in flight when the first is used.
template <Layout L, int VectorBytes>
KACHEL_DEVICE void by_async_copy(const Arguments& a) {
  const SharedView<Type::bf16, L> stage(arch::shared_memory());
  const SharedView<Type::bf16, L> spare(arch::shared_memory() + 8192);
  const auto source = make_window<kRuns>(GlobalView<Type::bf16, Access{VectorBytes}>(a.in), a.in_origin);
  async_load_tile(make_window<kRuns>(stage), source);
  commit_async_loads();
  async_load_tile(make_window<kRuns>(spare), source.moved({1000, 0}));
  commit_async_loads();
  wait_async_loads<1>();
  sync_threads(a.threads);
  copy<kOperand>(Plain<Type::bf16>(a.out), {}, stage, {});
  wait_async_loads<0>();
}

KACHEL_DEVICE void packed(const Arguments& a) {
  const SharedPackedView<Type::bf16, kFragment, kShape> stage(arch::shared_memory());
  constexpr Distribution kCopy = kFragment.spread(kCol, 4).repeat(kRow, 2);
  async_load_tile(make_window<kCopy>(stage), make_window<kCopy>(packed_view<Type::bf16, kFragment>(a.in), a.in_origin));
  commit_async_loads();
  wait_async_loads<0>();
  sync_threads(a.threads);
  copy<kOperand>(Plain<Type::bf16>(a.out), {}, stage, {});
}
)";

constexpr Coord kShape{32, 64};

struct Passage {
  std::string function;
  Type type = Type::bf16;
  Coord origin = {};  ///< in shared memory
  Coord shape = kShape;
};

const std::vector<Passage> kPassages = {
    {"through<Type::bf16, kSpacedRows, kRuns, kOperand>"},
    {"through<Type::bf16, kSwizzled, kRuns, kTurned>"},
    {"through<Type::bf16, kSwizzled, kSums, kRuns>"},
    {"through<Type::bf16, kSwizzled, kTurned, kRuns>"},
    {"through<Type::bf16, kColumns, kRuns, kOperand>"},
    {"through<Type::bf16, kColumns, kTurned, kRuns>"},
    {"through<Type::bf16, kSwizzledColumns, kSums.transposed(), coalesced({64, 32}, 8, 128)>",
     Type::bf16,
     {},
     {64, 32}},
    {"through<Type::fp16, kPanels, kRuns, kOperand>", Type::fp16, {13, 104}},
    {"through<Type::bf16, kBlocks, kRuns, kSums>", Type::bf16, {0, 8}},
    {"through<Type::bf16, Layout::strided(32, 64, 65), kRuns, kOperand>"},
    {"through<Type::fp32, swizzled_layout(Type::fp32, kShape), kSums, kRuns>", Type::fp32},
    {"through<Type::fp8, swizzled_layout(Type::fp8, {32, 256}), kRuns, kOperand>", Type::fp8, {0, 96}},
    {"through<Type::int4, swizzled_layout(Type::int4, {32, 256}), kRuns, kOperand>", Type::int4, {0, 168}},
};

constexpr const char* kThroughPadding = "through<Type::bf16, kPadded, kRuns, kOperand>";
constexpr const char* kAsyncIntoPadding = "by_async_copy<kPadded, 16>";
const std::vector<std::string> kAsyncCopies = {"by_async_copy<kSwizzled, 16>", "by_async_copy<kSpacedRows, 8>",
                                               "by_async_copy<kBlocks, 4>"};

Kernels kernels() {
  Kernels all{kText, functions_of(kPassages)};
  all.functions.insert(all.functions.end(), kAsyncCopies.begin(), kAsyncCopies.end());
  all.functions.insert(all.functions.end(), {kThroughPadding, kAsyncIntoPadding, "shifted", "broadcast", "packed"});
  return all;
}

TEST(SharedView, GivesBackWhatWasStored) {
  for (const Passage& each : kPassages) {
    const Matrix in = random_codes(each.type, each.shape);
    expect_output(kernels(), {.function = each.function, .in = in, .step = each.origin}, in);
  }
}

TEST(SharedView, DropsWritesToPaddingAndReadsItAsZero) {
  const Matrix in = random_codes(Type::bf16, kShape);
  const Matrix expected = window_of(window_of(in, {2, 8}, {27, 40}), {-2, -8}, kShape);
  for (const char* function : {kThroughPadding, kAsyncIntoPadding}) {
    expect_output(kernels(), {.function = function, .in = in}, expected);
  }
}

TEST(SharedView, AShiftedViewAgreesWithAMovedWindow) {
  const Matrix in = random_codes(Type::bf16, kShape);
  expect_output(kernels(), {.function = "shifted", .in = in}, in);
}

TEST(SharedView, AReplicatedRowFillsATile) {
  const Matrix in = random_codes(Type::bf16, {1, 64});
  expect_output(kernels(), {.function = "broadcast", .in = in},
                make_matrix(in.type, kShape, [&](int, int col) { return in.code(0, col); }));
}

TEST(AsyncCopy, LoadsWithZerosBeyondEachEdge) {
  const Matrix in = random_codes(Type::bf16, {45, 80}, {.gap = 8});
  for (const std::string& function : kAsyncCopies) {
    for (const Coord origin : {Coord{5, 8}, {-7, -16}, {30, 40}}) {
      expect_output(kernels(), {.function = function, .in = in, .in_origin = origin}, window_of(in, origin, kShape));
    }
  }
}

TEST(AsyncCopy, LoadsAPackedMatrix) {
  const Matrix plain = random_codes(Type::bf16, {48, 96});
  for (const Coord origin : {Coord{16, 16}, {32, 64}}) {
    expect_output(kernels(), {.function = "packed", .in = pack_fragments(plain), .in_origin = origin},
                  window_of(plain, origin, kShape));
  }
}

TEST(SharedView, CompilesForGpus) { expect_compiles_for_gpus(kernels().source()); }

}  // namespace
}  // namespace kachel::detail::test
