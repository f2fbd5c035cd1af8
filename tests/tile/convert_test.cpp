// Conversions of tiles, against the host's encode() and decode().
#include <fmt/format.h>

#include <array>

#include "kachel/core/scaling.hpp"
#include "tile/harness.hpp"
#include "tile/packing.hpp"

namespace kachel::detail::test {
namespace {

constexpr const char* kText = R"(
constexpr Distribution kLine = coalesced({1, 32}, 4, 8).spread(kCol, 16);

template <Type To, Type From>
KACHEL_DEVICE void load_as(const Arguments& a) {
  const Coord origin{arch::block_index(), 0};
  Tile<To, kLine> tile;
  load_and_convert_tile(tile, make_window<kLine>(GlobalView<From, kVectors>(a.in), origin));
  store_tile(make_window<kLine>(GlobalView<To, kVectors>(a.out), origin), tile);
}

template <Type To, Distribution D = kLine>
KACHEL_DEVICE void store_as(const Arguments& a) {
  const Coord origin{arch::block_index(), 0};
  Tile<Type::fp32, D> tile;
  load_tile(tile, make_window<D>(GlobalView<Type::fp32, kVectors>(a.in), origin));
  convert_and_store_tile(make_window<D>(GlobalView<To, kVectors>(a.out), origin), tile);
}

/// From a column-major matrix to a row-major one.
template <Type To, Type From>
KACHEL_DEVICE void turn(const Arguments& a) {
  constexpr Distribution kDown = transposing_blocks({64, 64}, 4, 128, kRow);
  constexpr Distribution kAcross = transposing_blocks({64, 64}, 4, 128, kCol);
  Tile<From, kDown> loaded;
  load_tile(loaded, make_window<kDown>(GlobalView<From, Access{.vector_bytes = 16, .vector_axis = kRow}>(a.in)));
  Tile<To, kAcross> turned;
  if constexpr (To == From) {
    turned = rearranged<kAcross>(loaded);
  } else {
    convert_tile(turned, loaded);
  }
  store_tile(make_window<kAcross>(GlobalView<To, kVectors>(a.out)), turned);
}

constexpr Distribution kThrees = Distribution{}.repeat(kCol, 3).spread(kCol, 128);
constexpr Distribution kUnit = kFragment.repeat(kCol, 4);

KACHEL_DEVICE auto code_window(const Arguments& a, Coord origin) {
  return make_window<interleaved(kUnit)>(packed_view<Type::int4, interleaved(kUnit)>(a.in), origin);
}

template <Type To>
KACHEL_DEVICE void widen_interleaved(const Arguments& a) {
  const Coord origin{16 * arch::block_index(), 0};
  Tile<To, kUnit> tile;
  load_and_convert_tile(tile, code_window(a, origin));
  store_tile(make_window<kUnit>(GlobalView<To, kVectors>(a.out), origin), tile);
}

/// In two halves, so that the second has a first column.
template <Type To, Type Scale>
KACHEL_DEVICE void dequantize(const Arguments& a) {
  constexpr Distribution kHalf = kFragment.repeat(kCol, 2);
  constexpr Distribution kScales = kFragment.one_per_row().repeat(kCol, 4);
  const int row = 16 * arch::block_index();
  Tile<Type::int4, interleaved(kUnit)> codes;
  Tile<Scale, kScales> scales;
  load_tile(codes, code_window(a, {row, 0}));
  load_tile(scales, make_window<kScales>(Plain<Scale>(a.other), {row, 0}));
  KACHEL_UNROLL
  for (int col = 0; col < 64; col += 32) {
    Tile<To, kHalf> values;
    dequantize_tile(values, part_of<interleaved(kHalf)>(codes, {0, col}), per_block<Coord{1, 16}>(scales, col));
    store_tile(make_window<kHalf>(GlobalView<To, kVectors>(a.out), {row, col}), values);
  }
}
)";

constexpr int kLine = 512;
constexpr std::array kHalves = {Type::bf16, Type::fp16};
constexpr std::array kWideTypes = {Type::fp32, Type::bf16, Type::fp16};
constexpr std::array kFp8Types = {Type::fp8, Type::bf8};
/// To and from.
constexpr std::array kTurns = {std::pair(Type::int8, Type::int8), std::pair(Type::fp16, Type::fp16),
                               std::pair(Type::fp32, Type::fp32), std::pair(Type::bf16, Type::fp8),
                               std::pair(Type::fp16, Type::fp32), std::pair(Type::fp8, Type::fp16)};

std::vector<Type> all_types() {
  std::vector<Type> types(kTypeCount);
  for (int i = 0; i < kTypeCount; ++i) types[i] = static_cast<Type>(i);
  return types;
}

std::string instance(const char* function, Type type) { return fmt::format("{}<Type::{}>", function, name_of(type)); }

std::string instance(const char* function, Type first, Type second) {
  return fmt::format("{}<Type::{}, Type::{}>", function, name_of(first), name_of(second));
}

constexpr const char* kStoreThrees = "store_as<Type::bf16, kThrees>";

Kernels kernels() {
  Kernels all{.text = kText, .functions = {kStoreThrees}, .portable = true};
  for (const Type type : all_types()) {
    all.functions.push_back(instance("store_as", type));
    for (const Type wide : kWideTypes) all.functions.push_back(instance("load_as", wide, type));
  }
  for (const Type half : kHalves) {
    all.functions.push_back(instance("widen_interleaved", half));
    for (const Type scale : kWideTypes) all.functions.push_back(instance("dequantize", half, scale));
    for (const Type fp8 : kFp8Types) all.functions.push_back(instance("load_as", fp8, half));
  }
  for (const auto& [to, from] : kTurns) all.functions.push_back(instance("turn", to, from));
  return all;
}

/// Every code of a type up to 16 bits, in each place of a thread's run if the type is narrower. Of fp32, every upper
/// half, with lower halves at and around the ties of fp16 and bf16.
Matrix sample_codes(Type type) {
  if (bits_of(type) < 16) {
    return make_matrix(type, {4, kLine}, [&](int row, int col) { return (row + col) & unwritten(type); });
  }
  return make_matrix(type, {65536 / kLine, kLine}, [&](int row, int col) {
    constexpr std::array<u32, 7> kLowerHalves = {0, 0x8000, 0x7fff, 0x8001, 0x1000, 0x3000, 0x1001};
    const u32 index = row * kLine + col;
    return type == Type::fp32 ? index << 16 | kLowerHalves[index % kLowerHalves.size()] : index;
  });
}

Matrix converted(const Matrix& matrix, Type type) {
  return make_matrix(type, matrix.shape, [&](int row, int col) { return encode(type, matrix.value(row, col)); });
}

TEST(Convert, LoadsEveryTypeAsFp32Bf16AndFp16) {
  for (const Type type : all_types()) {
    const Matrix in = sample_codes(type);
    for (const Type wide : kWideTypes) {
      expect_output(kernels(), {.function = instance("load_as", wide, type), .blocks = in.shape.row, .in = in},
                    converted(in, wide), Match::bits_or_nan);
    }
  }
}

TEST(Convert, StoresFp32AsEveryType) {
  const Matrix in = sample_codes(Type::fp32);
  for (const Type type : all_types()) {
    expect_output(kernels(), {.function = instance("store_as", type), .blocks = in.shape.row, .in = in},
                  converted(in, type), Match::bits_or_nan);
  }
}

TEST(Convert, NarrowsEvery16BitValueToFp8AndBf8) {
  for (const Type half : kHalves) {
    const Matrix in = sample_codes(half);
    for (const Type fp8 : kFp8Types) {
      expect_output(kernels(), {.function = instance("load_as", fp8, half), .blocks = in.shape.row, .in = in},
                    converted(in, fp8), Match::bits_or_nan);
    }
  }
}

TEST(Convert, ChangesTheOrderOfAThreadsElements) {
  for (const auto& [to, from] : kTurns) {
    const Matrix in = random_codes(from, {64, 64}, {Axis::row});
    expect_output(kernels(), {.function = instance("turn", to, from), .in = in}, converted(in, to), Match::bits_or_nan);
  }
}

TEST(Convert, TakesAnOddNumberOfElements) {
  const Matrix in = random_codes(Type::fp32, {1, 384});
  expect_output(kernels(), {.function = kStoreThrees, .in = in}, converted(in, Type::bf16), Match::bits_or_nan);
}

TEST(Convert, WidensInterleavedInt4) {
  const Matrix codes = random_codes(Type::int4, {128, 64});
  for (const Type half : kHalves) {
    expect_output(
        kernels(),
        {.function = instance("widen_interleaved", half), .blocks = 8, .threads = 32, .in = pack_interleaved(codes)},
        converted(codes, half));
  }
}

/// The values of a 16-bit type that dequantize_tile takes on its way to `wide`.
std::vector<float> accepted_scales(Type wide, Type source) {
  std::vector<float> scales;
  for (u32 code = 0; code < 65536; ++code) {
    if (can_dequantize_with(wide, decode(source, code))) scales.push_back(decode(source, code));
  }
  return scales;
}

/// A fragment's upper and lower eight rows use different nibbles of a byte, so each scale comes once in both.
void expect_singly_rounded_products(Type wide, Type scale_type, const std::vector<float>& values) {
  const int count = static_cast<int>(values.size());
  const int blocks = ceil_div(count, 32);
  const Matrix scales = make_matrix(scale_type, {16 * blocks, 4}, [&](int row, int group) {
    const int index = (row / 16 * 32 + row % 8 * 4 + group) % count;
    return encode(scale_type, values[row % 16 < 8 ? index : count - 1 - index]);
  });
  const Matrix codes =
      make_matrix(Type::int4, {16 * blocks, 64}, [](int row, int col) { return (row + col + 5 * (col / 16)) % 16; });
  // The product has at most 14 bits and is a normal number, so it is exact in fp32.
  const Matrix expected = make_matrix(wide, codes.shape, [&](int row, int col) {
    return encode(wide, codes.value(row, col) * scales.value(row, col / 16) / dequantize_shortfall(wide));
  });
  expect_output(kernels(),
                {.function = instance("dequantize", wide, scale_type),
                 .blocks = blocks,
                 .threads = 32,
                 .in = pack_interleaved(codes),
                 .other = scales},
                expected, Match::value);
}

TEST(Dequantize, RoundsOnceForEveryBf16Scale) {
  const std::vector<float> scales = accepted_scales(Type::bf16, Type::bf16);
  ASSERT_EQ(scales.size(), 2U * (121 * 128 + 1));  // zero, and 2^-110 up to 2^11
  expect_singly_rounded_products(Type::bf16, Type::bf16, scales);
}

TEST(Dequantize, RoundsOnceForEveryFp16Scale) {
  const std::vector<float> scales = accepted_scales(Type::fp16, Type::fp16);
  ASSERT_EQ(scales.size(), 2U * 28 * 1024);  // all below 2^13
  expect_singly_rounded_products(Type::fp16, Type::fp16, scales);
}

TEST(Dequantize, RoundsOnceForScalesOfAnotherType) {
  for (const auto& [wide, other] : {std::pair(Type::bf16, Type::fp16), std::pair(Type::fp16, Type::bf16)}) {
    const std::vector<float> scales = accepted_scales(wide, other);
    ASSERT_GT(scales.size(), 7000U);
    for (const Type scale_type : {other, Type::fp32}) expect_singly_rounded_products(wide, scale_type, scales);
  }
}

TEST(Convert, CompilesForGpus) { expect_compiles_for_gpus(kernels()); }

}  // namespace
}  // namespace kachel::detail::test
