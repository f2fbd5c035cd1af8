// dequantize_tile, its fine twin and centre_tile for every code of every narrow type, against the host's encode() and
// decode().
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <random>

#include "kachel/core/scaling.hpp"
#include "tile/harness.hpp"

namespace kachel::detail::test {
namespace {

constexpr const char* kText = R"(
constexpr Distribution kWide = kFragment.repeat(kCol, 2).repeat(kRow, 2);

KACHEL_DEVICE Coord corner() { return {32 * block_index(), 0}; }

/// They come one to a byte.
template <Type T>
KACHEL_DEVICE auto codes(const Arguments& a) {
  constexpr Distribution kOrder = bits_of(T) == 4 ? interleaved(kWide) : kWide;
  Tile<Type::uint8, kOrder> bytes;
  load_tile(bytes, make_window<kOrder>(Plain<Type::uint8>(a.in), corner()));
  Tile<T, kOrder> tile;
  KACHEL_UNROLL
  for (int e = 0; e < tile.kElements; ++e) tile.set_code(e, bytes.code(e));
  return tile;
}

/// One for each Rows x 16 codes, or with 0 rows none.
template <Type T, int Rows>
KACHEL_DEVICE auto of_blocks(const StridedArray& array) {
  if constexpr (Rows == 0) {
    return Absent{};
  } else {
    constexpr Coord kBlock{Rows, 16};
    constexpr Distribution kValues = kWide.one_per_row().one_per(kBlock).repeat(kCol, 2);
    Tile<T, kValues> values;
    load_tile(values, make_window<kValues>(Plain<T>(array), {corner().row / Rows, 0}));
    return per_block<kBlock>(values);
  }
}

template <Type To, Type From, Type Scale, int ScaleRows, int ZeroRows, bool Fine>
KACHEL_DEVICE void dequantize(const Arguments& a) {
  Tile<To, kWide> values;
  const auto scales = of_blocks<Scale, ScaleRows>(a.other);
  const auto zeros = of_blocks<Type::uint8, ZeroRows>(a.annex);
  if constexpr (Fine) {
    dequantize_tile_finely(values, codes<From>(a), scales, zeros);
  } else {
    dequantize_tile(values, codes<From>(a), scales, zeros);
  }
  store_tile(make_window<kWide>(GlobalView<To, kVectors>(a.out), corner()), values);
}

template <Type To, Type From, int ZeroRows>
KACHEL_DEVICE void centre(const Arguments& a) {
  Tile<To, kWide> values;
  centre_tile(values, codes<From>(a), of_blocks<Type::uint8, ZeroRows>(a.annex));
  store_tile(make_window<kWide>(GlobalView<To, kVectors>(a.out), corner()), values);
}
)";

constexpr int kBlocks = 32;
constexpr int kSide = 32;
constexpr int kGroup = 16;
constexpr Coord kShape{kBlocks * kSide, kSide};

struct Case {
  Type to = Type::bf16;
  Type from = Type::int4;
  Type scale = Type::bf16;
  int scale_rows = 0;  ///< that share one, or 0 for none
  int zero_rows = 0;
  bool centres = false;
  bool fine = false;

  std::string function() const {
    if (centres) return fmt::format("centre<Type::{}, Type::{}, {}>", name_of(to), name_of(from), zero_rows);
    return fmt::format("dequantize<Type::{}, Type::{}, Type::{}, {}, {}, {}>", name_of(to), name_of(from),
                       name_of(scale), scale_rows, zero_rows, fine);
  }
};

std::vector<Case> dequantizing_cases() {
  std::vector<Case> cases;
  for (const Type to : {Type::bf16, Type::fp16}) {
    for (const Type from : {Type::fp8, Type::bf8, Type::int8, Type::int4, Type::fp4}) {
      cases.insert(cases.end(), {{to, from}, {to, from, to, 1}});
    }
    cases.insert(cases.end(), {{to, Type::fp4, Type::e8m0, 1},
                               {to, Type::fp4, Type::fp8, 1},
                               {to, Type::fp8, Type::fp32, 16},
                               {to, Type::int8, to, 32},
                               {to, Type::int4, to, 1, 1},
                               {to, Type::int4, Type::fp32, 16, 16},
                               {to, Type::int4, to, 0, 1}});
  }
  return cases;
}

std::vector<Case> fine_cases() {
  std::vector<Case> cases{{.from = Type::fp4, .scale = Type::e8m0, .scale_rows = 1},
                          {.from = Type::fp8, .scale = Type::fp32, .scale_rows = 16},
                          {.scale = Type::bf16, .scale_rows = 1}};
  for (const Type scale : {Type::fp16, Type::fp32}) {
    cases.push_back({.scale = scale, .scale_rows = 1, .zero_rows = 1});
    for (const Type from : {Type::fp8, Type::bf8, Type::int8, Type::int4}) {
      cases.push_back({.from = from, .scale = scale, .scale_rows = 1});
    }
  }
  for (Case& each : cases) each.fine = true;
  return cases;
}

std::vector<Case> centring_cases() {
  std::vector<Case> cases;
  for (const Type to : {Type::bf16, Type::fp16, Type::fp8}) {
    cases.push_back({.to = to, .zero_rows = 1, .centres = true});
    for (const Type from : {Type::fp8, Type::bf8, Type::int8, Type::int4, Type::fp4}) {
      if (is_half(to) || bits_of(from) == 4) cases.push_back({.to = to, .from = from, .centres = true});
    }
  }
  return cases;
}

Kernels kernels() {
  Kernels all{.text = kText, .functions = {}, .portable = true};
  for (const auto& cases : {dequantizing_cases(), fine_cases(), centring_cases()}) {
    for (const Case& each : cases) all.functions.push_back(each.function());
  }
  return all;
}

/// Every code comes in every block, and over the blocks in every column.
Matrix all_codes(const Case& each) {
  return make_matrix(each.from, kShape, [&](int row, int col) {
    const u32 code = (row * kGroup + col + row / kSide) & unwritten(each.from);
    return each.centres || is_finite(decode(each.from, code)) ? code : 0;
  });
}

/// By rising size.
std::vector<float> accepted_scales(const Case& each) {
  const Type source = each.scale == Type::fp32 ? each.to : each.scale;
  std::vector<float> scales;
  std::mt19937 random(1);
  for (u32 code = 0; code <= unwritten(source); ++code) {
    const bool has_low_bits = each.fine && each.scale == Type::fp32;
    const float scale = has_low_bits ? decode(Type::fp32, code << 16 | random() % 0x10000) : decode(source, code);
    const bool accepted = each.fine ? is_finite(scale) && can_dequantize_finely_with(scale, each.from)
                                    : can_dequantize_with(each.to, scale, each.from, each.zero_rows > 0);
    if (scale != 0 && accepted) scales.push_back(scale);
  }
  std::ranges::sort(scales, {}, [](float scale) { return std::abs(scale); });
  return scales;
}

/// The first two blocks have the smallest and the largest, so that these meet every code.
Matrix sample_scales(const Case& each) {
  if (each.scale_rows == 0) return {};
  const std::vector<float> scales = accepted_scales(each);
  EXPECT_GT(scales.size(), 30U) << each.function();
  std::mt19937 random(1);
  return make_matrix(each.scale, {kShape.row / each.scale_rows, kSide / kGroup}, [&](int row, int /*group*/) {
    const int block = row * each.scale_rows / kSide;
    return encode(each.scale, scales.at(block < 2 ? block * (scales.size() - 1) : random() % scales.size()));
  });
}

Matrix sample_zeros(const Case& each) {
  if (each.zero_rows == 0) return {};
  return make_matrix(Type::uint8, {kShape.row / each.zero_rows, kSide / kGroup},
                     [](int row, int group) { return (row + 5 * group) % 17; });
}

void expect_singly_rounded(const Case& each) {
  const Matrix codes = all_codes(each);
  const Matrix scales = sample_scales(each);
  const Matrix zeros = sample_zeros(each);
  // The product is a normal number, and exact in fp32 unless a fine scale has over 16 bits.
  const Matrix expected = make_matrix(each.to, kShape, [&](int row, int col) {
    float value = codes.value(row, col);
    if (each.zero_rows > 0) value += 8 - zeros.value(row / each.zero_rows, col / kGroup);
    if (!each.centres) value /= dequantize_shortfall(each.to);
    if (each.scale_rows > 0) value *= scales.value(row / each.scale_rows, col / kGroup);
    return encode(each.to, value);
  });
  expect_output(kernels(),
                {.function = each.function(),
                 .blocks = kBlocks,
                 .threads = 32,
                 .in = {Type::uint8, kShape, {}, codes.codes},
                 .other = scales,
                 .annex = zeros},
                expected, Match::value);
}

TEST(Dequantize, RoundsEveryCodeOnce) {
  for (const Case& each : dequantizing_cases()) expect_singly_rounded(each);
}

TEST(Dequantize, RoundsEveryCodeOnceWithScalesOfMoreBits) {
  for (const Case& each : fine_cases()) expect_singly_rounded(each);
}

TEST(Centre, IsExactForEveryCode) {
  for (const Case& each : centring_cases()) expect_singly_rounded(each);
}

TEST(Dequantize, CompilesForGpus) { expect_compiles_for_gpus(kernels()); }

}  // namespace
}  // namespace kachel::detail::test
