// Products on the tensor cores and reductions along rows. Small integers make the results exact.
#include <algorithm>
#include <array>
#include <random>

#include "kachel/core/instruction.hpp"
#include "tile/harness.hpp"

namespace kachel::detail::test {
namespace {

constexpr const char* kCommonText = R"(
template <Type T, Distribution D, Access A = kVectors>
KACHEL_DEVICE Tile<T, D> loaded(const StridedArray& array) {
  Tile<T, D> tile;
  load_tile(tile, make_window<D>(GlobalView<T, A>(array)));
  return tile;
}

/// Multiplies twice, the second time in two ranges of k. The flag says whether that adds to the first product.
template <TiledMma M, class A, class B>
KACHEL_DEVICE void multiply_twice(const Arguments& a, const A& left, const B& right) {
  constexpr Shape kAll = M.repeats;
  constexpr Type kSum = M.instruction.sum_type();
  Tile<kSum, M.c()> sums;
  sums.set(0, 1000);
  clear_for_mma<M>(sums);
  mma<M>(sums, left, right);
  mma<M, Repeats{{}, {kAll.m, kAll.n, 1}}>(sums, left, right, a.flag);
  if constexpr (kAll.k > 1) mma<M, Repeats{{0, 0, 1}, {kAll.m, kAll.n, kAll.k - 1}}>(sums, left, right);
  finish_mma<M>(sums);
  store_tile(make_window<M.c()>(GlobalView<kSum, kVectors>(a.out)), sums);
}

/// Leaves out the first repeat along each of m, n and k.
template <TiledMma M, class A, class B>
KACHEL_DEVICE void multiply_the_rest(const Arguments& a, const A& left, const B& right) {
  constexpr Repeats kRest{{1, 1, 1}, {M.repeats.m - 1, M.repeats.n - 1, M.repeats.k - 1}};
  constexpr Distribution kSums = only(M, kRest).c();
  Tile<Type::fp32, kSums> sums;
  mma<M, kRest>(sums, left, right, false);
  finish_mma<M>(sums);
  store_tile(make_window<kSums>(GlobalView<Type::fp32, kVectors>(a.out)), sums);
}

template <TiledMma M, bool Whole, class A, class B>
KACHEL_DEVICE void multiply(const Arguments& a, const A& left, const B& right) {
  if constexpr (!Whole) {
    multiply_the_rest<M>(a, left, right);
  } else if constexpr (M.instruction.sparse) {
    auto metadata = loaded<Type::uint8, M.metadata(), Access{}>(a.annex);
    multiply_twice<M>(a, SparseOperand<A, decltype(metadata)>{left, metadata}, right);
  } else {
    multiply_twice<M>(a, left, right);
  }
}
)";

constexpr const char* kWarpText = R"(
template <TiledMma M, bool Whole = true>
KACHEL_DEVICE void by_warps(const Arguments& a) {
  multiply<M, Whole>(a, loaded<M.instruction.type, M.a()>(a.in), loaded<M.instruction.b_type, M.b()>(a.other));
}

/// Each row's sum and its maximum. With the flag, as the last lane that holds the row has them, else the first.
template <Distribution D>
KACHEL_DEVICE void reduce(const Arguments& a) {
  constexpr Distribution kRows = D.one_per_row();
  constexpr int kLastCol = D.thread.place(31).col;
  const auto tile = loaded<Type::fp32, D>(a.in);
  Tile<Type::fp32, kRows> sums;
  Tile<Type::fp32, kRows> maxima;
  KACHEL_UNROLL
  for (int e = 0; e < maxima.kElements; ++e) maxima.set(e, -1000);
  reduce_rows(sums, tile, [](float x, float y) { return x + y; });
  reduce_rows(maxima, tile, [](float x, float y) { return x < y ? y : x; });
  if (make_window<D>(Plain<Type::fp32>(a.in)).position_of(0).col != (a.flag ? kLastCol : 0)) return;
  store_tile(make_window<kRows>(Plain<Type::fp32>(a.out), {0, 0}), sums);
  store_tile(make_window<kRows>(Plain<Type::fp32>(a.out), {0, 1}), maxima);
}
)";

constexpr const char* kWarpgroupText = R"(
enum From { kRegisters, kSwizzled, kPacked };

template <class Stage, Coord Shape>
KACHEL_DEVICE Stage staged(const Arguments& a, const StridedArray& array, int offset) {
  const Stage stage(arch::shared_memory() + offset);
  copy<coalesced(Shape, 8, 128)>(stage, {}, GlobalView<Stage::kType, kVectors>(array), {});
  publish_to_async_units();
  sync_threads(a.threads);
  return stage;
}

template <Type T, int Rows, int Cols>
KACHEL_DEVICE auto swizzled(const Arguments& a, const StridedArray& array, int offset) {
  constexpr Coord kShape{Rows, round_up(Cols, swizzle_width(T))};
  return staged<SharedView<T, swizzled_layout(T, kShape)>, kShape>(a, array, offset);
}

template <TiledMma M, From A, bool Whole = true>
KACHEL_DEVICE void by_warpgroups(const Arguments& a) {
  constexpr Type kType = M.instruction.type;
  constexpr Coord kLeft = M.a().shape();
  constexpr int kWidth = M.c().shape().col;
  const int group = warp_index() / 4;
  const Coord own{group % M.groups_m * (kLeft.row / M.groups_m), 0};
  const auto b_stage = swizzled<M.instruction.b_type, kWidth, M.instruction.shape.k * M.repeats.k>(a, a.other, 0);
  const SharedOperand right(b_stage, {group / M.groups_m * (kWidth / M.groups_n), 0});
  if constexpr (A == kSwizzled) {
    multiply<M, Whole>(a, SharedOperand(swizzled<kType, kLeft.row, kLeft.col>(a, a.in, b_stage.kBytes), own), right);
  } else if constexpr (A == kPacked) {
    using Stage = SharedPackedView<kType, core_matrix_unit(kType, 64), kLeft>;
    multiply<M, Whole>(a, PackedOperand(staged<Stage, kLeft>(a, a.in, b_stage.kBytes), own), right);
  } else {
    multiply<M, Whole>(a, loaded<kType, M.a()>(a.in), right);
  }
}
)";

struct Product {
  std::string function;
  Type type = Type::bf16;
  Shape shape = {};
  int threads = 0;
  Type b_type = type;

  bool is_sparse() const { return function.find("sparse(") != std::string::npos; }
};

const std::vector<Product> kByWarps = {
    {"by_warps<TiledMma{mma_sync(Type::bf16)}>", Type::bf16, {16, 8, 16}, 32},
    {"by_warps<TiledMma{mma_sync(Type::fp16), {2, 3, 2}}>", Type::fp16, {32, 24, 32}, 32},
    {"by_warps<TiledMma{mma_sync(Type::bf16), {1, 2, 3}, 4, 1}>", Type::bf16, {64, 16, 48}, 128},
    {"by_warps<TiledMma{mma_sync(Type::fp16), {2, 2, 2}, 2, 3}>", Type::fp16, {64, 48, 32}, 192},
    {"by_warps<TiledMma{mma_sync(Type::int8), {2, 2, 2}}>", Type::int8, {32, 16, 64}, 32},
    {"by_warps<TiledMma{mma_sync(Type::fp8, Type::bf8), {1, 2, 2}}>", Type::fp8, {16, 16, 64}, 32, Type::bf8},
    {"by_warps<TiledMma{mma_sync(Type::bf8, Type::fp8), {2, 1, 2}}>", Type::bf8, {32, 8, 64}, 32, Type::fp8},
    {"by_warps<TiledMma{mma_sync(Type::fp32), {2, 2, 3}}>", Type::fp32, {32, 16, 24}, 32},
    {"by_warps<TiledMma{scalar_fma(), {2, 2, 3}}>", Type::fp32, {32, 16, 12}, 32},
    {"by_warps<TiledMma{sparse(mma_sync(Type::bf16)), {2, 2, 4}}>", Type::bf16, {32, 16, 128}, 32},
    {"by_warps<TiledMma{sparse(mma_sync(Type::fp16)), {1, 1, 2}, 2, 2}>", Type::fp16, {32, 16, 64}, 128},
};

const std::vector<Product> kByWarpgroups = {
    {"by_warpgroups<TiledMma{wgmma(Type::bf16, 8), {1, 1, 2}}, kRegisters>", Type::bf16, {64, 8, 32}, 128},
    {"by_warpgroups<TiledMma{wgmma(Type::fp16, 48), {1, 1, 6}, 2, 1}, kRegisters>", Type::fp16, {128, 48, 96}, 256},
    {"by_warpgroups<TiledMma{wgmma(Type::bf16, 16), {2, 2, 2}, 1, 2}, kRegisters>", Type::bf16, {128, 64, 32}, 256},
    {"by_warpgroups<TiledMma{wgmma(Type::bf16, 32), {1, 1, 8}, 2, 1}, kSwizzled>", Type::bf16, {128, 32, 128}, 256},
    {"by_warpgroups<TiledMma{wgmma(Type::fp16, 16), {2, 2, 2}, 1, 2}, kSwizzled>", Type::fp16, {128, 64, 32}, 256},
    {"by_warpgroups<TiledMma{wgmma(Type::fp8, Type::bf8, 16), {1, 1, 2}}, kRegisters>",
     Type::fp8,
     {64, 16, 64},
     128,
     Type::bf8},
    {"by_warpgroups<TiledMma{wgmma(Type::bf8, Type::fp8, 8), {1, 1, 4}}, kSwizzled>",
     Type::bf8,
     {64, 8, 128},
     128,
     Type::fp8},
    {"by_warpgroups<TiledMma{wgmma(Type::int8, 16), {1, 1, 2}}, kSwizzled>", Type::int8, {64, 16, 64}, 128},
    {"by_warpgroups<TiledMma{wgmma(Type::fp32, 16), {1, 1, 5}}, kSwizzled>", Type::fp32, {64, 16, 40}, 128},
    {"by_warpgroups<TiledMma{wgmma(Type::int8, 8), {1, 1, 4}, 2, 1}, kPacked>", Type::int8, {128, 8, 128}, 256},
    {"by_warpgroups<TiledMma{wgmma(Type::fp8, 16), {2, 1, 2}}, kPacked>", Type::fp8, {128, 16, 64}, 128},
    {"by_warpgroups<TiledMma{sparse(wgmma(Type::bf16, 16)), {2, 1, 4}}, kRegisters>", Type::bf16, {128, 16, 128}, 128},
    {"by_warpgroups<TiledMma{sparse(wgmma(Type::fp8, 16)), {1, 1, 2}, 2, 1}, kPacked>", Type::fp8, {128, 16, 128}, 256},
};

constexpr const char* kRestByWarps = "by_warps<TiledMma{mma_sync(Type::bf16), {3, 3, 3}}, false>";
constexpr const char* kRestByWarpgroups = "by_warpgroups<TiledMma{wgmma(Type::bf16, 8), {2, 3, 3}}, kRegisters, false>";

struct Reduction {
  std::string function;
  Coord shape = {};
};

const std::vector<Reduction> kReductions = {
    {"reduce<TiledMma{mma_sync(Type::bf16), {2, 3, 1}}.c()>", {32, 24}},
    {"reduce<kFragment.transposed()>", {16, 16}},
    {"reduce<Distribution{}.repeat(kCol, 4).spread(kCol, 32).repeat(kRow, 3)>", {3, 128}},
    {"reduce<Distribution{}.repeat(kCol, 4).spread(kRow, 32)>", {32, 4}},
    {"reduce<Distribution{}.spread(kCol, 2).replicate(2).spread(kRow, 2).spread(kCol, 4)>", {2, 8}},
};

Kernels warp_kernels() {
  Kernels all{std::string(kCommonText) + kWarpText, functions_of(kByWarps)};
  all.functions.emplace_back(kRestByWarps);
  for (const Reduction& each : kReductions) all.functions.push_back(each.function);
  return all;
}

Kernels warpgroup_kernels() {
  Kernels all{std::string(kCommonText) + kWarpgroupText, functions_of(kByWarpgroups), Arch::sm90};
  all.functions.emplace_back(kRestByWarpgroups);
  return all;
}

/// A byte for each eight values along K.
Matrix random_metadata(const Shape& shape) {
  constexpr std::array<u32, 6> kPairs = {0 | 1 << 2, 0 | 2 << 2, 0 | 3 << 2, 1 | 2 << 2, 1 | 3 << 2, 2 | 3 << 2};
  std::mt19937 random(3);
  return make_matrix(Type::uint8, {shape.m, shape.k / 8}, [&](int, int) {
    const u32 low = kPairs.at(random() % kPairs.size());
    return low | kPairs.at(random() % kPairs.size()) << 4;
  });
}

Matrix with_its_zeros(const Matrix& kept, const Matrix& metadata) {
  return make_matrix(kept.type, {kept.shape.row, 2 * kept.shape.col}, [&](int row, int col) {
    const int places = static_cast<int>(metadata.code(row, col / 8)) >> (col & 4);
    if (col % 4 == (places & 3)) return kept.code(row, col / 4 * 2);
    return col % 4 == (places >> 2 & 3) ? kept.code(row, col / 4 * 2 + 1) : 0;
  });
}

void expect_product(const Kernels& kernels, const Product& each) {
  Call call{.function = each.function,
            .threads = each.threads,
            .in = small_integers(each.type, {each.shape.m, each.shape.k / (each.is_sparse() ? 2 : 1)}, 1),
            .other = small_integers(each.b_type, {each.shape.n, each.shape.k}, 2),
            .annex = each.is_sparse() ? random_metadata(each.shape) : Matrix{}};
  const Matrix sums = product(each.is_sparse() ? with_its_zeros(call.in, call.annex) : call.in, call.other);
  const Type sum_type = each.type == Type::int8 ? Type::int32 : Type::fp32;
  for (const bool add : {false, true}) {
    call.flag = add;
    const auto expected = [&](int m, int n) { return encode(sum_type, sums.value(m, n) * (add ? 2.0F : 1.0F)); };
    expect_output(kernels, call, make_matrix(sum_type, sums.shape, expected), Match::value);
  }
}

void expect_product_of_the_rest(const Kernels& kernels, const char* function, Shape all, int threads) {
  const Shape one{threads / 2, 8, 16};
  const Matrix a = small_integers(Type::bf16, {all.m, all.k}, 1);
  const Matrix b = small_integers(Type::bf16, {all.n, all.k}, 2);
  expect_output(kernels, {.function = function, .threads = threads, .in = a, .other = b},
                product(window_of(a, {one.m, one.k}, {all.m - one.m, all.k - one.k}),
                        window_of(b, {one.n, one.k}, {all.n - one.n, all.k - one.k})),
                Match::value);
}

TEST(Mma, MultipliesOnlySomeRepeats) {
  expect_product_of_the_rest(warp_kernels(), kRestByWarps, {48, 24, 48}, 32);
  expect_product_of_the_rest(warpgroup_kernels(), kRestByWarpgroups, {128, 24, 48}, 128);
}

TEST(Mma, MultipliesByWarps) {
  for (const Product& each : kByWarps) expect_product(warp_kernels(), each);
}

TEST(Mma, MultipliesByWarpgroups) {
  for (const Product& each : kByWarpgroups) expect_product(warpgroup_kernels(), each);
}

Matrix sums_and_maxima(const Matrix& matrix) {
  return make_matrix(Type::fp32, {matrix.shape.row, 2}, [&](int row, int which) {
    float result = matrix.value(row, 0);
    for (int col = 1; col < matrix.shape.col; ++col) {
      result = which == 0 ? result + matrix.value(row, col) : std::max(result, matrix.value(row, col));
    }
    return encode(Type::fp32, result);
  });
}

TEST(ReduceRows, GivesEveryLaneOfARowTheResult) {
  for (const Reduction& each : kReductions) {
    const Matrix bytes = random_codes(Type::uint8, each.shape);
    const Matrix in = make_matrix(Type::fp32, each.shape,
                                  [&](int row, int col) { return encode(Type::fp32, bytes.value(row, col) - 300); });
    for (const bool last_lane : {false, true}) {
      expect_output(warp_kernels(), {.function = each.function, .threads = 32, .in = in, .flag = last_lane},
                    sums_and_maxima(in));
    }
  }
}

TEST(Mma, CompilesForGpus) {
  expect_compiles_for_gpus(warp_kernels().source());
  expect_compiles_for_gpus(warpgroup_kernels().source(), Arch::sm90);
}

}  // namespace
}  // namespace kachel::detail::test
