// Every code of the small number formats, against values worked out from each format's definition.
#include "kachel/core/number.hpp"

#include <gtest/gtest.h>

#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <vector>

namespace kachel::detail::test {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

/// A signed float format as its standard gives it. Magnitudes above `largest` are NaN, unless they are `infinity`.
struct Definition {
  Type type = Type::fp16;
  u32 sign = 0;
  int mantissa_bits = 0;
  int bias = 0;
  u32 largest = 0;
  u32 infinity = 0;  ///< 0 if it has none
  bool negative_zero = true;

  /// As if the exponent had no upper end.
  double magnitude(u32 code) const {
    const int exponent = static_cast<int>(code >> mantissa_bits);
    const double fraction = std::ldexp(code % (1U << mantissa_bits), -mantissa_bits);
    return exponent == 0 ? std::ldexp(fraction, 1 - bias) : std::ldexp(1 + fraction, exponent - bias);
  }

  float value(u32 code) const {
    const u32 rest = code % sign;
    const float factor = code >= sign ? -1.0F : 1.0F;
    if (code == sign && !negative_zero) return kNan;
    if (rest <= largest) return factor * static_cast<float>(magnitude(rest));
    return rest == infinity ? factor * kInfinity : kNan;
  }

  u32 negated(u32 code) const { return code == 0 && !negative_zero ? 0 : code | sign; }
  u32 overflow() const { return is_half(type) ? infinity : largest; }
};

constexpr std::array<Definition, 7> kDefinitions = {{
    {Type::fp16, 0x8000, 10, 15, 0x7bff, 0x7c00},
    {Type::bf16, 0x8000, 7, 127, 0x7f7f, 0x7f80},
    {Type::fp8, 0x80, 3, 7, 0x7e},
    {Type::bf8, 0x80, 2, 15, 0x7b, 0x7c},
    {Type::fp8_fnuz, 0x80, 3, 8, 0x7f, 0, false},
    {Type::bf8_fnuz, 0x80, 2, 16, 0x7f, 0, false},
    {Type::fp4, 0x8, 1, 1, 0x7},
}};

testing::AssertionResult decodes_to(Type type, u32 code, float expected) {
  const float value = decode(type, code);
  const bool same =
      std::isnan(expected) ? std::isnan(value) : std::bit_cast<u32>(value) == std::bit_cast<u32>(expected);
  if (same) return testing::AssertionSuccess();
  return testing::AssertionFailure() << name_of(type) << " code " << code << " is " << value << ", not " << expected;
}

float below(float value) { return std::nextafter(value, -kInfinity); }
float above(float value) { return std::nextafter(value, kInfinity); }

class FloatFormat : public testing::TestWithParam<Definition> {
 protected:
  static testing::AssertionResult both_signs_encode_to(float magnitude, u32 code) {
    const Definition& format = GetParam();
    const u32 positive = encode(format.type, magnitude);
    const u32 negative = encode(format.type, -magnitude);
    if (positive == code && negative == format.negated(code)) return testing::AssertionSuccess();
    return testing::AssertionFailure() << "+-" << magnitude << " gives " << positive << " and " << negative
                                       << " for code " << code;
  }
};

TEST_P(FloatFormat, DecodesEveryCode) {
  const Definition& format = GetParam();
  ASSERT_EQ(1U << bits_of(format.type), 2 * format.sign);
  for (u32 code = 0; code < 2 * format.sign; ++code) ASSERT_TRUE(decodes_to(format.type, code, format.value(code)));
}

TEST_P(FloatFormat, EncodesEveryFiniteValueAsItself) {
  for (u32 code = 0; code <= GetParam().largest; ++code)
    ASSERT_TRUE(both_signs_encode_to(GetParam().value(code), code));
}

TEST_P(FloatFormat, RoundsMidpointsToEvenAndTheirNeighboursToTheNearer) {
  const Definition& format = GetParam();
  for (u32 code = 0; code <= format.largest; ++code) {
    const auto midpoint = static_cast<float>((format.magnitude(code) + format.magnitude(code + 1)) / 2);
    const u32 next = code == format.largest ? format.overflow() : code + 1;
    ASSERT_TRUE(both_signs_encode_to(below(midpoint), code));
    ASSERT_TRUE(both_signs_encode_to(midpoint, code % 2 == 0 ? code : next));
    ASSERT_TRUE(both_signs_encode_to(above(midpoint), next));
  }
}

TEST_P(FloatFormat, OverflowsFromEveryBinade) {
  const Definition& format = GetParam();
  for (int exponent = std::ilogb(format.magnitude(format.largest)) + 1; exponent < 128; ++exponent) {
    ASSERT_TRUE(both_signs_encode_to(std::ldexp(1.0F, exponent), format.overflow()));
  }
  EXPECT_TRUE(both_signs_encode_to(std::numeric_limits<float>::max(), format.overflow()));
  EXPECT_TRUE(both_signs_encode_to(kInfinity, format.overflow()));
}

TEST_P(FloatFormat, UnderflowsFromEveryBinade) {
  for (int exponent = std::ilogb(GetParam().magnitude(1)) - 1; exponent > -149; --exponent) {
    ASSERT_TRUE(both_signs_encode_to(below(std::ldexp(1.0F, exponent)), 0));
  }
}

TEST_P(FloatFormat, KeepsNanWhereItHasOne) {
  const Definition& format = GetParam();
  for (const u32 bits : {0x7fc00000U, 0xffc00000U, 0x7f800001U, 0x7fffffffU, 0xffffffffU}) {
    const u32 code = encode(format.type, std::bit_cast<float>(bits));
    ASSERT_LT(code, 2 * format.sign);
    EXPECT_TRUE(format.type == Type::fp4 ? code == 0 : std::isnan(format.value(code))) << bits << " gives " << code;
  }
}

INSTANTIATE_TEST_SUITE_P(Number, FloatFormat, testing::ValuesIn(kDefinitions),
                         [](const auto& instance) { return name_of(instance.param.type); });

// The values are those of ml_dtypes 0.7.0, and of NumPy for fp16.
TEST(Number, AgreesWithMlDtypes) {
  const auto expect_values = [](Type type, const std::vector<std::pair<u32, float>>& anchors) {
    for (const auto& [code, value] : anchors) EXPECT_TRUE(decodes_to(type, code, value));
  };
  expect_values(Type::fp16,
                {{1, 0x1p-24F}, {0x3ff, 0x1.ff8p-15F}, {0x3555, 0x1.554p-2F}, {0x7bff, 65504}, {0xc000, -2}});
  expect_values(Type::bf16, {{1, 0x1p-133F}, {0x80, 0x1p-126F}, {0x4049, 0x1.92p1F}, {0x7f7f, 0x1.fep127F}});
  expect_values(Type::fp8, {{1, 0x1p-9F}, {0x38, 1}, {0x78, 256}, {0x7e, 448}, {0x7f, kNan}, {0xc5, -3.25F}});
  expect_values(Type::bf8, {{1, 0x1p-16F}, {0x3c, 1}, {0x7b, 57344}, {0x7c, kInfinity}, {0x7d, kNan}, {0xc5, -5}});
  expect_values(Type::fp8_fnuz, {{1, 0x1p-10F}, {0x40, 1}, {0x7f, 240}, {0x80, kNan}, {0xc5, -1.625F}});
  expect_values(Type::bf8_fnuz, {{1, 0x1p-17F}, {0x40, 1}, {0x7c, 32768}, {0x7f, 57344}, {0x80, kNan}, {0xc5, -2.5F}});
  expect_values(Type::fp4, {{1, 0.5F}, {2, 1}, {5, 3}, {7, 6}, {15, -6}});
  expect_values(Type::e8m0, {{0, 0x1p-127F}, {1, 0x1p-126F}, {127, 1}, {254, 0x1p127F}, {255, kNan}});
}

struct Integers {
  Type type = Type::int8;
  int lowest = 0;
  int highest = 0;

  u32 code(int value) const { return static_cast<u32>(type == Type::int4 ? value + 8 : (value + 256) % 256); }
};

class IntegerFormat : public testing::TestWithParam<Integers> {};

TEST_P(IntegerFormat, DecodesAndEncodesEveryCode) {
  const Integers& format = GetParam();
  ASSERT_EQ(1 << bits_of(format.type), format.highest - format.lowest + 1);
  for (int value = format.lowest; value <= format.highest; ++value) {
    ASSERT_TRUE(decodes_to(format.type, format.code(value), static_cast<float>(value)));
    ASSERT_EQ(encode(format.type, static_cast<float>(value)), format.code(value));
  }
}

TEST_P(IntegerFormat, RoundsMidpointsToEvenAndTheirNeighboursToTheNearer) {
  const Integers& format = GetParam();
  for (int value = format.lowest; value < format.highest; ++value) {
    const float midpoint = static_cast<float>(value) + 0.5F;
    ASSERT_EQ(encode(format.type, below(midpoint)), format.code(value));
    ASSERT_EQ(encode(format.type, midpoint), format.code(value % 2 == 0 ? value : value + 1));
    ASSERT_EQ(encode(format.type, above(midpoint)), format.code(value + 1));
  }
}

TEST_P(IntegerFormat, SaturatesAndTakesNanAndMinusZeroAsZero) {
  const Integers& format = GetParam();
  for (const float excess : {0.5F, 1.0F, 1e10F, kInfinity}) {
    EXPECT_EQ(encode(format.type, static_cast<float>(format.highest) + excess), format.code(format.highest));
    EXPECT_EQ(encode(format.type, static_cast<float>(format.lowest) - excess), format.code(format.lowest));
  }
  for (const float value : {kNan, -kNan, -0.0F}) EXPECT_EQ(encode(format.type, value), format.code(0));
}

INSTANTIATE_TEST_SUITE_P(Number, IntegerFormat,
                         testing::Values(Integers{Type::int8, -128, 127}, Integers{Type::uint8, 0, 255},
                                         Integers{Type::int4, -8, 7}),
                         [](const auto& instance) { return name_of(instance.param.type); });

TEST(Number, Int32DecodesToTheNearestFloat) {
  EXPECT_EQ(bits_of(Type::int32), 32);
  EXPECT_STREQ(name_of(Type::int32), "int32");
  const std::vector<std::pair<u32, float>> anchors = {{0, 0},
                                                      {0xffffffff, -1},
                                                      {0xffffff, 0x1p24F - 1},
                                                      {0x1000001, 0x1p24F},
                                                      {0x1000003, 0x1p24F + 4},
                                                      {0x7fffffff, 0x1p31F},
                                                      {0x80000000, -0x1p31F}};
  for (const auto& [code, value] : anchors) EXPECT_TRUE(decodes_to(Type::int32, code, value));
}

TEST(Number, Int32RoundsToEvenInEveryBinade) {
  for (int exponent = -2; exponent < 31; ++exponent) {
    for (int quarters = -10; quarters <= 10; ++quarters) {
      const float near_power = std::ldexp(1.0F, exponent) + (static_cast<float>(quarters) / 4);
      for (const float value : {near_power, below(near_power), above(near_power), below(2 * near_power)}) {
        ASSERT_EQ(encode(Type::int32, value), static_cast<u32>(std::llrint(value))) << value;
        ASSERT_EQ(encode(Type::int32, -value), static_cast<u32>(std::llrint(-value))) << -value;
      }
    }
  }
}

TEST(Number, Int32SaturatesAndTakesNanAndMinusZeroAsZero) {
  for (const float magnitude : {0x1p31F, above(0x1p31F), 1e30F, kInfinity}) {
    EXPECT_EQ(encode(Type::int32, magnitude), 0x7fffffffU);
    EXPECT_EQ(encode(Type::int32, -magnitude), 0x80000000U);
  }
  for (const float value : {kNan, -kNan, -0.0F}) EXPECT_EQ(encode(Type::int32, value), 0U);
}

TEST(Number, E8m0HoldsThePowersOfTwoAndIgnoresTheSign) {
  for (u32 code = 0; code < 255; ++code) {
    const float power = std::ldexp(1.0F, static_cast<int>(code) - 127);
    ASSERT_TRUE(decodes_to(Type::e8m0, code, power));
    ASSERT_EQ(encode(Type::e8m0, power), code);
    ASSERT_EQ(encode(Type::e8m0, -power), code);
  }
}

TEST(Number, E8m0RoundsTiesUpAndSaturates) {
  for (u32 code = 0; code < 255; ++code) {
    const float midpoint = std::ldexp(1.5F, static_cast<int>(code) - 127);
    ASSERT_EQ(encode(Type::e8m0, below(midpoint)), code);
    ASSERT_EQ(encode(Type::e8m0, midpoint), code == 254 ? code : code + 1);
  }
  EXPECT_EQ(encode(Type::e8m0, 0), 0U);
  EXPECT_EQ(encode(Type::e8m0, kInfinity), 254U);
  EXPECT_EQ(encode(Type::e8m0, kNan), 255U);
}

TEST(Number, Fp32KeepsItsBits) {
  for (const u32 bits : {0U, 1U, 0x80000000U, 0x3f800001U, 0x7f800000U, 0xffc01234U}) {
    EXPECT_EQ(encode(Type::fp32, decode(Type::fp32, bits)), bits);
    EXPECT_EQ(is_finite(decode(Type::fp32, bits)), std::isfinite(std::bit_cast<float>(bits)));
  }
}

// Layout code calls both in constant expressions.
static_assert(encode(Type::bf16, 136) == 0x4308 && decode(Type::fp16, 0x6408) == 1032);

}  // namespace
}  // namespace kachel::detail::test
