// The arithmetic instructions, bit for bit but for the special functions. On a GPU these tests confirm the
// simulator's model.
#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cfenv>
#include <cmath>
#include <limits>
#include <ranges>

#include "sim/harness.hpp"

namespace kachel::detail::test {
namespace {

constexpr const char* kText = R"(
template <class Function>
KACHEL_DEVICE void apply(const Arguments& a, const Function& function) {
  for (int i = grid_thread(a); i < a.option[0]; i += block_count() * a.threads) {
    output(a, i, function(input(a, 3 * i), input(a, 3 * i + 1), input(a, 3 * i + 2)));
  }
}

KACHEL_DEVICE void masks(const Arguments& a) {
  apply(a, [](u32 x, u32 y, u32 z) { return mask_and_set(x, y, z); });
}

KACHEL_DEVICE void picks(const Arguments& a) {
  apply(a, [](u32 x, u32 y, u32 z) { return pick_bytes(x, y, z); });
}

template <Type T>
KACHEL_DEVICE void fused(const Arguments& a) {
  apply(a, [](u32 x, u32 y, u32 z) { return fma_pairs<T>(x, y, z); });
}

template <Type T>
KACHEL_DEVICE void rounds(const Arguments& a) {
  apply(a, [](u32 x, u32 y, u32) { return round_to_pair<T>(bit_cast<float>(x), bit_cast<float>(y)); });
}

KACHEL_DEVICE void powers(const Arguments& a) {
  apply(a, [](u32 x, u32, u32) { return bit_cast<u32>(arch::exp2(bit_cast<float>(x))); });
}

KACHEL_DEVICE void reciprocals(const Arguments& a) {
  apply(a, [](u32 x, u32, u32) { return bit_cast<u32>(reciprocal(bit_cast<float>(x))); });
}

KACHEL_DEVICE void logarithms(const Arguments& a) {
  apply(a, [](u32 x, u32, u32) { return bit_cast<u32>(arch::log2(bit_cast<float>(x))); });
}

KACHEL_DEVICE void roots(const Arguments& a) {
  apply(a, [](u32 x, u32, u32) { return bit_cast<u32>(reciprocal_root(bit_cast<float>(x))); });
}

template <Type T>
KACHEL_DEVICE void narrows(const Arguments& a) {
  apply(a, [](u32 x, u32, u32) { return narrow_fp16_pair<T>(x); });
}

template <Type T>
KACHEL_DEVICE void rounds_to_fp8(const Arguments& a) {
  apply(a, [](u32 x, u32 y, u32) { return round_to_fp8_pair<T>(bit_cast<float>(x), bit_cast<float>(y)); });
}

KACHEL_DEVICE void widens_fp8(const Arguments& a) {
  apply(a, [](u32 x, u32, u32) { return widen_fp8_pair(x); });
}

// GPUs do not promise a NaN's payload.
KACHEL_DEVICE void widens(const Arguments& a) {
  apply(a, [](u32 x, u32, u32) {
    const float value = widen_fp16(x);
    return value == value ? bit_cast<u32>(value) : 0x7fffffffU;
  });
}
)";

constexpr u32 kSign = 0x8000;
constexpr u32 kNan = 0x7fff;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

Kernels kernels() {
  return {kText,
          {"masks", "picks", "fused<Type::fp16>", "fused<Type::bf16>", "rounds<Type::fp16>", "rounds<Type::bf16>",
           "widens", "powers", "reciprocals", "logarithms", "roots"}};
}

Kernels fp8_kernels() {
  return {kText,
          {"narrows<Type::fp8>", "narrows<Type::bf8>", "rounds_to_fp8<Type::fp8>", "rounds_to_fp8<Type::bf8>",
           "widens_fp8"}};
}

Call call_of(const std::string& name, const Words& triples) {
  const std::size_t count = triples.size() / 3;
  return {.name = name,
          .blocks = 4,
          .threads = 128,
          .options = {static_cast<int>(count)},
          .input = triples,
          .output_words = count};
}

void expect_results(const std::string& name, const Words& triples, const std::function<u32(u32, u32, u32)>& result,
                    Arch arch = Arch::sm80) {
  Words expected;
  for (std::size_t i = 0; i < triples.size(); i += 3)
    expected.push_back(result(triples[i], triples[i + 1], triples[i + 2]));
  expect_output(arch, arch == Arch::sm90 ? fp8_kernels() : kernels(), call_of(name, triples), expected);
}

std::string for_type(const std::string& name, Type type) { return name + "<Type::" + name_of(type) + ">"; }

u32 infinity_of(Type type) { return type == Type::fp16 ? 0x7c00 : 0x7f80; }

/// For rounding, infinity stands where the next binade would start.
double midpoint_above(Type type, u32 code) {
  const double value = decode(type, code);
  if (code + 1 == infinity_of(type)) return value + ((value - decode(type, code - 1)) / 2);
  return (value + decode(type, code + 1)) / 2;
}

/// The code nearest to the exact x + y, found by a search over the midpoints.
u32 nearest_to_sum(Type type, double x, double y) {
  if (std::isnan(x + y)) return kNan;
  const u32 sign = std::signbit(x + y) ? kSign : 0;
  if (std::fabs(x) < std::fabs(y)) std::swap(x, y);
  const double large = sign != 0 ? -x : x;
  const double small = sign != 0 ? -y : y;
  const auto rounds_above = [&](u32 code) {
    const double midpoint = midpoint_above(type, code);
    // The sum's own rounding matters only where it gives the midpoint, and there the difference is exact.
    const double beyond = large + small == midpoint ? (large - midpoint) + small : (large + small) - midpoint;
    return beyond > 0 || (beyond == 0 && code % 2 == 1);
  };
  const auto codes = std::views::iota(0U, infinity_of(type));
  return sign | static_cast<u32>(std::ranges::partition_point(codes, rounds_above) - codes.begin());
}

u32 exact_fma_pairs(Type type, u32 a, u32 b, u32 c) {
  const auto half = [&](int shift) {
    const auto value = [&](u32 pair) { return static_cast<double>(decode(type, (pair >> shift) & 0xffffU)); };
    return nearest_to_sum(type, value(a) * value(b), value(c)) << shift;
  };
  return half(0) | half(16);
}

/// Every triple of the codes where a format changes its ways. The high halves have the product's sign reversed.
Words edge_triples(Type type) {
  const u32 one = encode(type, 1);
  const u32 least_normal = 1U << format_of(type).mantissa_bits;
  const u32 infinity = infinity_of(type);
  Words codes = {0,   1,       3,       least_normal - 1,   least_normal, encode(type, 0.5F), one - 1,
                 one, one + 1, one + 3, encode(type, 1.5F), infinity - 1, infinity,           kNan};
  for (const u32 code : Words(codes)) codes.push_back(code | kSign);
  Words triples;
  for (const u32 a : codes) {
    for (const u32 b : codes) {
      for (const u32 c : codes) append(triples, {a | (a ^ kSign) << 16, b | b << 16, c | c << 16});
    }
  }
  return triples;
}

/// To within four units in the last place, which covers the error that PTX allows.
void expect_near(const std::string& name, std::vector<float> values, const std::function<double(double)>& exact,
                 std::initializer_list<float> limits = {0.0F, -0.0F, kInfinity, -kInfinity}) {
  values.insert(values.end(), limits);
  Words triples;
  for (const float value : values) append(triples, {std::bit_cast<u32>(value), 0, 0});
  on_targets(Arch::sm80, [&](Target& target) {
    const Words output = execute(target, kernels(), call_of(name, triples));
    for (std::size_t i = 0; i < values.size(); ++i) {
      ASSERT_FLOAT_EQ(std::bit_cast<float>(output[i]), static_cast<float>(exact(values[i]))) << "at " << values[i];
    }
  });
}

/// The finite code nearest to a value, found by a walk over the midpoints.
u32 nearest_fp8(Type type, float value) {
  if (std::isnan(value)) return 0x7f;
  const u32 largest = type == Type::fp8 ? 0x7e : 0x7b;
  u32 code = 0;
  for (; code < largest; ++code) {
    const float midpoint = (decode(type, code) + decode(type, code + 1)) / 2;
    if (std::fabs(value) < midpoint || (std::fabs(value) == midpoint && code % 2 == 0)) break;
  }
  return code | (std::signbit(value) ? 0x80 : 0);
}

TEST(Arithmetic, Exp2GoesFromUnderflowToOverflow) {
  std::vector<float> values;
  for (int i = -1600; i <= 1400; ++i) values.push_back(static_cast<float>(i) * 0.0997F);
  expect_near("powers", values, [](double value) { return std::pow(2.0, value); });
}

TEST(Arithmetic, ReciprocalTakesEveryBinade) {
  std::vector<float> values;
  for (int exponent = -149; exponent <= 127; ++exponent) {
    for (const float mantissa : {1.0F, -1.1F, 1.37F, -1.999F}) values.push_back(std::ldexp(mantissa, exponent));
  }
  expect_near("reciprocals", values, [](double value) { return 1 / value; });
}

TEST(Arithmetic, Log2AndReciprocalRootTakeEveryBinade) {
  std::vector<float> values;
  for (int exponent = -149; exponent <= 127; ++exponent) {
    for (const float mantissa : {1.0F, 1.1F, 1.37F, 1.999F}) values.push_back(std::ldexp(mantissa, exponent));
  }
  expect_near("roots", values, [](double value) { return 1 / std::sqrt(value); }, {0.0F, -0.0F, kInfinity});
  // From 0.5 to 2, PTX bounds only the logarithm's absolute error.
  std::erase_if(values, [](float value) { return value > 0.5F && value < 2; });
  expect_near("logarithms", values, [](double value) { return std::log2(value); }, {0.0F, -0.0F, kInfinity});
}

TEST(Arithmetic, NarrowFp16PairTakesEveryCode) {
  Words triples;
  for (u32 code = 0; code <= 0x7fff; ++code) append(triples, {code | (0xffff - code) << 16, 0, 0});
  for (const Type type : {Type::fp8, Type::bf8}) {
    const auto nearest = [type](u32 code) { return nearest_fp8(type, decode(Type::fp16, code & 0xffffU)); };
    expect_results(
        for_type("narrows", type), triples,
        [&](u32 pair, u32, u32) { return nearest(pair) | nearest(pair >> 16) << 8; }, Arch::sm90);
  }
}

TEST(Arithmetic, RoundToFp8PairTakesMidpointsToEvenAndSaturates) {
  for (const Type type : {Type::fp8, Type::bf8}) {
    Words triples = random_words(3000);
    append(triples, {0x7f800000, 0xff800000, 0, 0x80000000, 0, 0, 0xffc00001, 0x7f7fffff, 0});
    for (u32 code = 0; is_finite(decode(type, code + 1)); ++code) {
      const auto midpoint = std::bit_cast<u32>((decode(type, code) + decode(type, code + 1)) / 2);
      append(triples, {midpoint, midpoint | 1U << 31, 0, midpoint - 1, midpoint + 1, 0});
    }
    const auto nearest = [type](u32 bits) { return nearest_fp8(type, std::bit_cast<float>(bits)); };
    expect_results(
        for_type("rounds_to_fp8", type), triples,
        [&](u32 first, u32 second, u32) { return nearest(first) | nearest(second) << 8; }, Arch::sm90);
  }
}

TEST(Arithmetic, WidenFp8PairTakesEveryCodeFromTheLowHalf) {
  Words triples;
  for (u32 code = 0; code <= 0xff; ++code) append(triples, {code | (0xff - code) << 8 | 0xabcd0000U, 0, 0});
  const auto wide = [](u32 code) { return nearest_to_sum(Type::fp16, decode(Type::fp8, code & 0xffU), -0.0); };
  expect_results(
      "widens_fp8", triples, [&](u32 codes, u32, u32) { return wide(codes) | wide(codes >> 8) << 16; }, Arch::sm90);
}

TEST(Arithmetic, MaskAndSet) {
  expect_results("masks", random_words(3000), [](u32 value, u32 mask, u32 bits) { return (value & mask) | bits; });
}

TEST(Arithmetic, PickBytesAlsoSpreadsSigns) {
  expect_results("picks", random_words(3000), [](u32 low, u32 high, u32 selector) {
    const auto bytes = std::bit_cast<std::array<u8, 8>>(std::array{low, high});
    std::array<u8, 4> picked{};
    for (u8& byte : picked) {
      byte = bytes[selector % 8];
      if (selector % 16 >= 8) byte = byte >= 128 ? 255 : 0;
      selector /= 16;
    }
    return std::bit_cast<u32>(picked);
  });
}

TEST(Arithmetic, FmaPairsIsExactOnEdgesAndRandomCodes) {
  for (const Type type : {Type::fp16, Type::bf16}) {
    Words triples = edge_triples(type);
    append(triples, random_words(90000));
    expect_results(for_type("fused", type), triples,
                   [type](u32 a, u32 b, u32 c) { return exact_fma_pairs(type, a, b, c); });
  }
}

// 1.5 (1 + 2^-7) is a midpoint of bf16, and an addend of 2^-133 is lost to any sum in fp32 or fp64.
TEST(Arithmetic, FmaPairsRoundsOnce) {
  expect_output(Arch::sm80, kernels(), call_of("fused<Type::bf16>", {0x3fc03fc0, 0x3f813f81, 0x00018001}),
                {0x3fc23fc1});
}

TEST(Arithmetic, RoundToPairTakesMidpointsToEven) {
  for (const Type type : {Type::fp16, Type::bf16}) {
    Words triples = random_words(30000);
    append(triples, {0x7f800000, 0xff800000, 0, 0x80000000, 0, 0, 0xffc00001, 0x7f7fffff, 0});
    for (u32 code = 0; code < infinity_of(type); ++code) {
      const auto midpoint = std::bit_cast<u32>(static_cast<float>(midpoint_above(type, code)));
      append(triples, {midpoint, midpoint | 1U << 31, 0, midpoint - 1, midpoint + 1, 0});
    }
    const auto nearest = [type](u32 bits) { return nearest_to_sum(type, std::bit_cast<float>(bits), -0.0); };
    expect_results(for_type("rounds", type), triples,
                   [&](u32 first, u32 second, u32) { return nearest(first) | nearest(second) << 16; });
  }
}

TEST(Arithmetic, WidenFp16TakesEveryCodeFromTheLowHalf) {
  Words triples;
  for (u32 code = 0; code <= 0xffff; ++code) append(triples, {code | 0xabcd0000U, 0, 0});
  expect_results("widens", triples, [](u32 word, u32, u32) {
    const float value = decode(Type::fp16, word & 0xffffU);
    return std::isnan(value) ? 0x7fffffffU : std::bit_cast<u32>(value);
  });
}

TEST(Arithmetic, IgnoresAndKeepsTheCallersRoundingMode) {
  const Call call = call_of("rounds<Type::fp16>", {std::bit_cast<u32>(0x1.4p-24F), 0, 0});
  on_targets(Arch::sm80, [&](Target& target) {
    std::fesetround(FE_UPWARD);
    const Words output = execute(target, kernels(), call);
    EXPECT_EQ(std::fegetround(), FE_UPWARD);
    std::fesetround(FE_TONEAREST);
    EXPECT_EQ(output, Words{1});
  });
}

}  // namespace
}  // namespace kachel::detail::test
