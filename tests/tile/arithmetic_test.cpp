// Maps, broadcasts, masks and reductions of tiles in registers.
#include <cmath>

#include "tile/harness.hpp"

namespace kachel::detail::test {
namespace {

constexpr const char* kText = R"(
#include "kachel/tile/arithmetic.hpp"

/// The sums of the target's own instruction, 32 x 32 in one warp.
constexpr Instruction kOne = warp_instruction(kArch, Type::bf16);
constexpr Distribution kSums = TiledMma{kOne, {2, 32 / kOne.shape.n, 1}}.c();
using Sums = Tile<Type::fp32, kSums>;
using Rows = Tile<Type::fp32, kSums.one_per(kRow)>;
using Cols = Tile<Type::fp32, kSums.one_per(kCol)>;

/// Each element times its row's largest, plus its column's sum, less its row's number, and 7 above the diagonal.
KACHEL_DEVICE void broadcast(const Arguments& a) {
  if (!takes_part<kSums>()) return;
  auto x = loaded<kSums>(make_window<kSums>(Plain<Type::fp32>(a.in)));
  Rows largest;
  Cols sums;
  fill_tile(largest, -kInfinity);
  reduce_rows(largest, x, Maximum{});
  reduce_cols(sums, x, Plus{});
  map_tile(x, [](float own, float row, float col, Coord at) { return own * row + col - at.row; }, x, largest, sums,
           positions<kSums>({3, 0}));
  mask_tile(x, [](Coord at) { return at.col <= at.row; }, 7, {0, -1});
  Tile<Type::bf16, kSums> rounded;
  map_tile(rounded, Plus{}, x, x);
  store_tile(make_window<kSums>(Plain<Type::bf16>(a.out)), rounded);
}

/// The base-2 log-sum-exp of each row, over the columns up to twice its number, by an online softmax.
KACHEL_DEVICE void log_sum_exp(const Arguments& a) {
  if (!takes_part<kSums>()) return;
  Rows top;
  Rows total;
  fill_tile(top, -kInfinity);
  for (int col = 64; col >= 0; col -= 32) {
    auto scores = loaded<kSums>(make_window<kSums>(Plain<Type::fp32>(a.in), {0, col}));
    mask_tile(scores, [](Coord at) { return at.col <= 2 * at.row; }, -kInfinity, {0, col});
    const auto weight = [](float score, float most) { return most == -kInfinity ? 0 : fast_exp2(score - most); };
    Rows factor = top;
    reduce_rows(top, scores, Maximum{});
    map_tile(factor, weight, factor, top);
    map_tile(scores, weight, scores, top);
    map_tile(total, Times{}, total, factor);
    fold_rows(total, scores, Plus{});
  }
  join_rows<kSums>(total, Plus{});
  map_tile(top, [](float most, float sum) { return most - fast_log2(fast_reciprocal(sum)); }, top, total);
  convert_and_store_tile(make_window<kSums.one_per(kRow)>(Plain<Type::bf16>(a.out)), top);
}
)";

const Kernels kKernels{.text = kText, .functions = {"broadcast", "log_sum_exp"}, .portable = true};

TEST(Arithmetic, BroadcastsAlongRowsAndColumnsAndMasks) {
  const Matrix in = make_matrix(Type::fp32, {32, 32}, [](int row, int col) {
    return encode(Type::fp32, static_cast<float>((((row * 7) + (col * col)) % 11) - row));
  });
  const auto expected = [&](int row, int col) {
    float largest = in.value(row, 0);
    float sum = 0;
    for (int i = 0; i < 32; ++i) {
      largest = std::max(largest, in.value(row, i));
      sum += in.value(i, col);
    }
    const float value = col - 1 <= row ? (in.value(row, col) * largest) + sum - static_cast<float>(row + 3) : 7;
    return encode(Type::bf16, 2 * value);
  };
  expect_output(kKernels, {.function = "broadcast", .in = in}, make_matrix(Type::bf16, in.shape, expected),
                Match::value);
}

TEST(Arithmetic, MakesAnOnlineSoftmax) {
  const Matrix in = small_integers(Type::fp32, {32, 96}, 3);
  const auto expected = [&](int row, int) {
    double sum = 0;
    for (int col = 0; col <= 2 * row; ++col) sum += std::exp2(in.value(row, col));
    return encode(Type::bf16, static_cast<float>(std::log2(sum)));
  };
  expect_output(kKernels, {.function = "log_sum_exp", .in = in}, make_matrix(Type::bf16, {32, 1}, expected),
                Match::value);
}

TEST(Arithmetic, CompilesForGpus) { expect_compiles_for_gpus(kKernels); }

}  // namespace
}  // namespace kachel::detail::test
