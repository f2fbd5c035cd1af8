// Products on AMD's matrix cores, and the operations across a wave's lanes. Small integers make the results exact.
#include <fmt/format.h>

#include <array>
#include <random>

#include "kachel/core/instruction.hpp"
#include "tile/harness.hpp"

namespace kachel::detail::test {
namespace {

constexpr const char* kText = R"(
template <Type T, Distribution D>
KACHEL_DEVICE Tile<T, D> loaded(const StridedArray& array) {
  Tile<T, D> tile;
  load_tile(tile, make_window<D>(GlobalView<T, kVectors>(array)));
  return tile;
}

template <Instruction I>
KACHEL_DEVICE void multiply(const Arguments& a) {
  constexpr TiledMma kMma{I, {1, 2, 2}, 2, 1};
  const auto left = loaded<I.type, kMma.a()>(a.in);
  const auto right = loaded<I.b_type, kMma.b()>(a.other);
  Tile<I.sum_type(), kMma.c()> sums;
  if constexpr (I.sparse) {
    Tile<Type::uint8, kMma.metadata()> places;
    load_tile(places, make_window<kMma.metadata()>(Plain<Type::uint8>(a.annex)));
    mma<kMma>(sums, SparseOperand<decltype(left), decltype(places)>{left, places}, right);
  } else {
    mma<kMma>(sums, left, right);
  }
  finish_mma<kMma>(sums);
  store_tile(make_window<kMma.c()>(Plain<I.sum_type()>(a.out)), sums);
}

KACHEL_DEVICE void add_up_rows(const Arguments& a) {
  constexpr Distribution kOperand = warp_instruction(kArch, Type::fp32).a();
  Tile<Type::fp32, kOperand.one_per_row()> sums;
  reduce_rows(sums, loaded<Type::fp32, kOperand>(a.in), [](float x, float y) { return x + y; });
  store_tile(make_window<kOperand.one_per_row()>(Plain<Type::fp32>(a.out)), sums);
}

/// The sum of the values that follow each lane's.
KACHEL_DEVICE void add_up_later_lanes(const Arguments& a) {
  auto value = load_element(Plain<Type::int32>(a.in), {0, thread_index()});
  const int so_far = scan_lanes(static_cast<int>(value.code(0)), [](int x, int y) { return x + y; });
  value.set_code(0, from_one_lane(so_far, kLanes - 1) - so_far);
  store_element(Plain<Type::int32>(a.out), {0, thread_index()}, value);
}

KACHEL_DEVICE void halve(const Arguments& a) {
  constexpr Distribution kRuns = coalesced({4, 256}, 16, 64);
  store_tile(make_window<kRuns>(Plain<Type::fp8_fnuz>(a.out)), halved_into_fnuz(loaded<Type::fp8, kRuns>(a.in)));
}
)";

/// All that the target has.
std::vector<Instruction> instructions_of(Arch arch) {
  const Type e4m3 = arch == Arch::gfx942 ? Type::fp8_fnuz : Type::fp8;
  const Type e5m2 = arch == Arch::gfx942 ? Type::bf8_fnuz : Type::bf8;
  const std::vector<std::pair<Type, Type>> pairs = {{Type::fp16, Type::fp16},
                                                    {Type::bf16, Type::bf16},
                                                    {Type::int8, Type::int8},
                                                    {e4m3, e4m3},
                                                    {e4m3, e5m2},
                                                    {e5m2, e4m3},
                                                    {e5m2, e5m2}};
  std::vector<Instruction> all;
  for (const int side : is_gfx9(arch) ? std::vector{16, 32} : std::vector{16}) {
    for (const auto& [a, b] : pairs) {
      all.push_back(is_gfx9(arch) ? mfma(a, b, side) : wmma(a, b));
      all.push_back(sparse(all.back()));
    }
    if (is_gfx9(arch)) all.push_back(mfma(Type::fp32, Type::fp32, side));
  }
  return all;
}

/// Unless all are asked for, an instruction that both gfx9 targets have runs on one of them.
std::vector<Instruction> sample_for(Arch arch) {
  std::vector<Instruction> all = instructions_of(arch);
  if (test_all() || !is_gfx9(arch)) return all;
  std::erase_if(all, [&](const Instruction& each) {
    const bool differs = !each.sparse && (is_half(each.type) || each.type == Type::int8);
    return !differs && each.shape.m == (arch == Arch::gfx942 ? 16 : 32);
  });
  return all;
}

std::string function_for(const Instruction& instruction) {
  const std::string types = fmt::format("Type::{}, Type::{}", name_of(instruction.type), name_of(instruction.b_type));
  const std::string dense = instruction.kind == Instruction::Kind::mfma
                                ? fmt::format("mfma({}, {})", types, instruction.shape.m)
                                : fmt::format("wmma({})", types);
  return fmt::format("multiply<{}({})>", instruction.sparse ? "sparse" : "", dense);
}

Kernels kernels_for(Arch arch) {
  Kernels kernels{kText, {"add_up_rows", "add_up_later_lanes", "halve"}, arch};
  for (const Instruction& instruction : sample_for(arch)) kernels.functions.push_back(function_for(instruction));
  return kernels;
}

Matrix random_places(Coord shape) {
  constexpr std::array<u32, 6> kAscendingPairs = {0x4, 0x8, 0x9, 0xc, 0xd, 0xe};
  std::mt19937 random(3);
  return make_matrix(Type::uint8, shape, [&](int, int) {
    const u32 low = kAscendingPairs[random() % kAscendingPairs.size()];
    return low | kAscendingPairs[random() % kAscendingPairs.size()] << 4;
  });
}

Matrix with_zeros_between(const Matrix& kept, const Matrix& places) {
  return make_matrix(kept.type, {kept.shape.row, 2 * kept.shape.col}, [&](int row, int k) {
    const u32 nibble = places.code(row, k / 8) >> (k / 4 % 2 * 4) & 0xfU;
    const auto place = static_cast<u32>(k % 4);
    return place == nibble % 4 ? kept.code(row, k / 4 * 2) : place == nibble / 4 ? kept.code(row, (k / 4 * 2) + 1) : 0;
  });
}

class AmdWave : public testing::TestWithParam<Arch> {
 protected:
  Kernels kernels_ = kernels_for(GetParam());
  int lanes_ = traits_of(GetParam()).lanes;
};

void expect_product(const Kernels& kernels, const Instruction& instruction) {
  const int side = 2 * instruction.shape.m;
  const int depth = 2 * instruction.shape.k;
  const Call call{.function = function_for(instruction),
                  .threads = 2 * traits_of(kernels.needs).lanes,
                  .in = small_integers(instruction.type, {side, 2 * instruction.a_cols()}, 1),
                  .other = small_integers(instruction.b_type, {side, depth}, 2),
                  .annex = random_places({side, depth / 8})};
  const Matrix sums = product(instruction.sparse ? with_zeros_between(call.in, call.annex) : call.in, call.other);
  const Matrix whole =
      make_matrix(Type::int32, sums.shape, [&](int m, int n) { return static_cast<int>(sums.value(m, n)); });
  instruction.type == Type::int8 ? expect_output(kernels, call, whole)
                                 : expect_output(kernels, call, sums, Match::value);
}

void expect_row_sums(const Kernels& kernels, int lanes) {
  const Matrix in = small_integers(Type::fp32, {16, lanes / 4}, 1);
  const Matrix ones = make_matrix(Type::fp32, {1, in.shape.col}, [](int, int) { return encode(Type::fp32, 1); });
  expect_output(kernels, {.function = "add_up_rows", .threads = lanes, .in = in}, product(in, ones), Match::value);
}

void expect_sums_of_later_lanes(const Kernels& kernels, int lanes) {
  const Matrix in = random_codes(Type::uint8, {1, 2 * lanes});
  const Matrix later = make_matrix(Type::int32, in.shape, [&](int, int thread) {
    u32 sum = 0;
    for (int other = thread + 1; other % lanes != 0; ++other) sum += in.code(0, other);
    return sum;
  });
  const Matrix words{Type::int32, in.shape, {}, in.codes};
  expect_output(kernels, {.function = "add_up_later_lanes", .threads = 2 * lanes, .in = words}, later);
}

/// Each code lies in each byte of a word, between changing neighbours.
void expect_halves(const Kernels& kernels) {
  const Matrix in =
      make_matrix(Type::fp8, {4, 256}, [](int row, int col) { return ((col * ((126 * row) + 1)) + row) % 256; });
  const Matrix halves = make_matrix(Type::fp8_fnuz, in.shape, [&](int row, int col) {
    for (u32 code = 0; code < 256; ++code) {
      if (decode(Type::fp8_fnuz, code) == in.value(row, col) / 2) return code;
    }
    EXPECT_EQ(in.code(row, col) & 0x7fU, 0x7fU) << "only a NaN has no half";
    return 0x80U;
  });
  expect_output(kernels, {.function = "halve", .threads = 64, .in = in}, halves);
}

TEST_P(AmdWave, MultipliesEachTypeInEachShapeDenseAndSparse) {
  for (const Instruction& instruction : sample_for(GetParam())) expect_product(kernels_, instruction);
}

TEST_P(AmdWave, CombinesAcrossAllItsLanes) {
  expect_row_sums(kernels_, lanes_);
  expect_sums_of_later_lanes(kernels_, lanes_);
}

TEST_P(AmdWave, HalvesEveryFp8CodeIntoFnuz) { expect_halves(kernels_); }

TEST_P(AmdWave, CompilesToACodeObject) { expect_compiles_for_gpus(kernels_); }

INSTANTIATE_TEST_SUITE_P(On, AmdWave, kAmdArchs, name_of_arch);

}  // namespace
}  // namespace kachel::detail::test
