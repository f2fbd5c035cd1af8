// pack, unpack, update and to.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "harness.hpp"
#include "ops/weight/weight.hpp"

namespace kachel::detail::test {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

std::vector<float> unpacked(Target& target, const PackedWeight& weight, Placement placement = {}) {
  const PoisonedMatrix out(target, Type::fp32, weight.info().n, weight.info().k, placement);
  weight.unpack(out.view());
  EXPECT_TRUE(out.surroundings_intact());
  return out.values();
}

PackedWeight packed(Target& target, Type type, std::int64_t n, const std::vector<float>& values, Format format,
                    std::optional<std::int64_t> group_size = {}) {
  const PoisonedMatrix plain(target, type, n, std::ssize(values) / n, values);
  PackOptions options = options_for(target);
  options.group_size = group_size;
  PackedWeight weight = pack(plain.view(), format, options);
  target.synchronize();
  return weight;
}

TEST(Pack, UnpackGivesBackCodesTimesScales) {
  for (Target* target : gemm_targets()) {
    for (const std::int64_t group : {16, 96, 128, -1}) {
      std::mt19937 random(1);
      const TestWeight weight =
          make_weight(*target, {.n = 37, .k = 333, .group_size = group, .data = Data::random}, random);
      EXPECT_EQ(unpacked(*target, weight.packed, {.offset = 1, .column_major = true}), weight.values);
      EXPECT_EQ(weight.packed.info().group_size, group);
    }
  }
}

TEST(Pack, SixteenBitWeightsKeepTheirBits) {
  for (Target* target : main_targets()) {
    const std::vector<float> values{-0.0F, 0x1p-133F, kInfinity, -3.0F, 0x1p127F, 1.0F};
    const std::vector<float> back = unpacked(*target, packed(*target, Type::bf16, 2, values, Format::bf16));
    for (std::size_t i = 0; i < values.size(); ++i) EXPECT_EQ(bit_cast<u32>(back[i]), bit_cast<u32>(values[i]));
  }
}

TEST(Pack, RoundsFp32ToNearestEven) {
  for (Target* target : main_targets()) {
    const std::vector<float> values{1 + 0x1p-11F, 1 + 0x3p-11F, 1 + 0x1.1p-11F, 65519.0F};
    const std::vector<float> nearest{1.0F, 1 + 0x1p-9F, 1 + 0x1p-10F, 65504.0F};
    EXPECT_EQ(unpacked(*target, packed(*target, Type::fp32, 1, values, Format::fp16)), nearest);
  }
}

TEST(Pack, QuantisesEachValueToWithinHalfAStep) {
  constexpr int kRows = 19;
  constexpr int kCols = 200;
  constexpr int kGroup = 64;
  for (Target* target : main_targets()) {
    for (const Type type : {Type::fp32, Type::fp16, Type::bf16}) {
      std::mt19937 random(1);
      std::vector<float> values = make_values(std::int64_t{kRows} * kCols, type, Data::random, random);
      std::fill_n(values.begin(), kGroup, 0.0F);
      const PackedWeight weight = packed(*target, type, kRows, values, Format::int4, kGroup);
      const std::vector<float> back = unpacked(*target, weight);
      for (int i = 0; i < kRows * kCols; ++i) {
        const int first = i % kCols / kGroup * kGroup;
        const auto group = values.begin() + (i - i % kCols + first);
        const auto [low, high] = std::minmax_element(group, group + std::min(kGroup, kCols - first));
        const float step = std::max(*high / 7, *low / -8) * (1 + 0x1p-7F);  // the scale is rounded up to bf16
        ASSERT_LE(std::abs(back[i] - values[i]), step / 2) << i;
      }
      EXPECT_EQ(unpacked(*target, packed(*target, Type::fp32, kRows, back, Format::int4, kGroup)), back);
    }
  }
}

TEST(Pack, ATinyFp16WeightStillGetsScalesThatFp16Holds) {
  for (Target* target : main_targets()) {
    const PackedWeight weight = packed(*target, Type::fp16, 1, {0x1.4p-21F, -0x1p-24F}, Format::int4, 64);
    EXPECT_EQ(weight.internals().for_fp16.earliest, Scaling::early);
    EXPECT_EQ(unpacked(*target, weight).front(), 0x1.4p-21F);
  }
}

TEST(Pack, NamesTheFirstValueThatItCannotTake) {
  for (Target* target : main_targets()) {
    for (const float bad : {kInfinity, -kInfinity, std::numeric_limits<float>::quiet_NaN(), 3e38F}) {
      std::vector<float> values(std::size_t{40} * 300, 1.0F);
      values[33 * 300 + 257] = values[39 * 300 + 1] = bad;
      for (const Format format : {Format::int4, Format::fp16}) {
        const auto group = format == Format::int4 ? std::optional<std::int64_t>(64) : std::nullopt;
        expect_error<BadCall>([&] { packed(*target, Type::fp32, 40, values, format, group); }, "weight[33, 257]");
      }
    }
  }
}

TEST(Pack, RefusesCodesOver15AndScalesThatAreNotFinite) {
  for (Target* target : main_targets()) {
    const auto pack_codes = [&](float code, float scale) {
      const PoisonedMatrix codes(*target, Type::uint8, 2, 2, std::vector<float>{1, 2, code, 4});
      const PoisonedMatrix scales(*target, Type::bf16, 2, 1, std::vector<float>{1, scale});
      pack(codes.view(), Format::int4, {.scales = scales.view(), .target = target->name()});
    };
    expect_error<BadCall>([&] { pack_codes(16, 1); }, "weight[1, 0]", "0 to 15");
    expect_error<BadCall>([&] { pack_codes(15, kInfinity); }, "scales[1, 0]");
  }
}

TEST(Pack, TakesNoMoreThanTwoPercentOverCodesAndScales) {
  constexpr double kElements = 4096.0 * 4096;
  const auto bytes = [](Format format, const PackOptions& options = {}) {
    return static_cast<double>(plan_weight(format, 4096, 4096, options).offsets.end);
  };
  const ConstMatrix fp32{};
  EXPECT_LE(bytes(Format::int4), 1.02 * kElements * (0.5 + 2.0 / 128));
  EXPECT_LE(bytes(Format::int4, {.zeros = fp32}), 1.02 * kElements * (0.5 + 3.0 / 128));
  EXPECT_LE(bytes(Format::fp8), 1.02 * kElements);
  EXPECT_LE(bytes(Format::fp8, {.group_size = 128, .group_rows = 128, .scales = fp32}), 1.02 * kElements);
  EXPECT_LE(bytes(Format::mxfp4), 1.02 * kElements * (0.5 + 1.0 / 32));
  EXPECT_LE(bytes(Format::nvfp4), 1.02 * kElements * (0.5 + 1.0 / 16));
  EXPECT_LE(bytes(Format::bf16, {.sparse = true}), 1.02 * kElements * (1 + 1.0 / 8));
}

TEST(Pack, QuantisesEveryFormatToItsNearestCode) {
  constexpr std::int64_t kRows = 21;
  constexpr std::int64_t kCols = 200;
  const std::vector<std::pair<Format, PackOptions>> kinds{{Format::fp8, {}},
                                                          {Format::bf8, {.group_size = 64, .group_rows = 16}},
                                                          {Format::int8, {.group_rows = -1}},
                                                          {Format::mxfp4, {}},
                                                          {Format::nvfp4, {}}};
  for (Target* target : main_targets()) {
    for (auto [format, options] : kinds) {
      SCOPED_TRACE(name_of(format));
      std::mt19937 random(1);
      std::vector<float> values = make_values(kRows * kCols, Type::fp32, Data::random, random);
      std::fill_n(values.begin(), kCols, 0.0F);
      options.target = target->name();
      const PackedWeight weight =
          pack(PoisonedMatrix(*target, Type::fp32, kRows, kCols, values).view(), format, options);
      const WeightInfo& info = weight.info();
      const PoisonedMatrix scales(*target, info.scale_type, info.scale_rows, info.scale_cols);
      const PoisonedMatrix global(*target, Type::fp32, 1, 1, std::vector{1.0F});
      weight.unpack_parts({.scales = scales.view(),
                           .global_scale = format == Format::nvfp4 ? std::optional(global.view()) : std::nullopt});
      const Type codes = format_traits(format).codes;
      const std::vector<float> back = unpacked(*target, weight);
      const std::vector<float> found = scales.values();
      std::vector<float> reach(found.size());
      for (std::int64_t i = 0; i < kRows * kCols; ++i) {
        const std::int64_t group = (info.group_rows == -1 ? 0 : i / kCols / info.group_rows) * info.scale_cols +
                                   (info.group_size == -1 ? 0 : i % kCols / info.group_size);
        const float scale = found[group] * global.values()[0];
        const float code = values[i] == 0 ? 0 : values[i] / scale;
        ASSERT_FLOAT_EQ(back[i], rounded(codes, code) * scale) << i;
        reach[group] = std::max(reach[group], std::abs(code) / largest_value(codes));
      }
      // Each scale is the least of its type that clips nothing.
      const float least = format == Format::mxfp4 ? 0.5F : format == Format::nvfp4 ? 0.88F : 0.99F;
      for (const float used : reach) EXPECT_TRUE(used == 0 || (used > least && used < 1.000001F)) << used;
    }
  }
}

TEST(Pack, TheLeastScaleOfMxfp4IsNoObstacleInAGroupOfZeros) {
  for (Target* target : main_targets()) {
    for (const float code : {8.0F, 1.0F}) {
      std::vector<float> codes(64, 0);
      codes.back() = code;
      const PoisonedMatrix plain(*target, Type::uint8, 1, 64, codes);
      const PoisonedMatrix scales(*target, Type::uint8, 1, 2, std::vector<float>{127, 0});
      const PackedWeight weight =
          pack(plain.view(), Format::mxfp4, {.scales = scales.view(), .target = target->name()});
      EXPECT_EQ(weight.internals().for_bf16.earliest, code == 8 ? Scaling::early : Scaling::late);  // 8 is -0
    }
  }
}

TEST(Pack, NamesTheFirstFourThatAreTooDense) {
  for (Target* target : main_targets()) {
    std::vector<float> values(std::size_t{6} * 23, -0.0F);
    for (const int i : {4 * 23 + 20, 4 * 23 + 21, 4 * 23 + 22, 5 * 23, 5 * 23 + 1, 5 * 23 + 3, 2, 3, 4, 5})
      values[i] = 1;
    const PoisonedMatrix plain(*target, Type::bf16, 6, 23, values);
    expect_error<BadCall>([&] { pack(plain.view(), Format::bf16, {.sparse = true, .target = target->name()}); },
                          "weight[4, 20]");
    expect_error<BadCall>(
        [&] { pack(plain.view(), Format::bf16, {.experts = 2, .sparse = true, .target = target->name()}); },
        "weight[1, 1, 20]");
  }
}

TEST(Pack, RefusesOptionsThatDoNotGoTogether) {
  const auto refused = [](Format format, const PackOptions& options, const char* part,
                          const std::vector<int>& index = {}) {
    expect_error<BadCall>([&] { plan_weight(format, 30, 4, options, index); }, part);
  };
  refused(Format::mxfp4, {.group_size = 64}, "groups of 32");
  refused(Format::fp8, {.zeros = ConstMatrix{}}, "no zero points");
  refused(Format::int4, {.sparse = true}, "no sparse form");
  refused(Format::int4, {.group_rows = 0}, "group_rows is 0");
  refused(Format::int4, {.experts = 4}, "experts is 4");
  refused(Format::int4, {.experts = 2, .gated = true}, "N is 15");
  refused(Format::int4, {.group_index = ConstVector{}}, "group_index[2] is -1", {0, 1, -1, 0});
  refused(Format::fp8, {.group_index = ConstVector{}, .sparse = true}, "multiples of 64", {0, 1, 0, 1});
}

TEST(Pack, UsesTheCallersAllocator) {
  Target& target = *test_targets().front();
  const PoisonedMatrix plain(target, Type::bf16, 1, 2, std::vector<float>{1, 2});
  std::weak_ptr<void> given;
  PackOptions options = options_for(target);
  options.allocator = [&](std::size_t bytes) {
    auto memory = target.allocate(bytes);
    given = memory;
    return memory;
  };
  std::optional<PackedWeight> weight = pack(plain.view(), Format::bf16, options);
  EXPECT_FALSE(given.expired());
  weight.reset();
  EXPECT_TRUE(given.expired());
  options.allocator = [](std::size_t) { return nullptr; };
  EXPECT_THROW(pack(plain.view(), Format::bf16, options), BadCall);
}

TEST(Update, ReplacesTheValuesOrKeepsAllOfTheOld) {
  for (Target* target : main_targets()) {
    PackedWeight weight = packed(*target, Type::fp32, 2, {7, 1, -8, 2}, Format::int4, 64);
    const std::vector<float> next{14, -2, 3.5, 0.5};
    weight.update(PoisonedMatrix(*target, Type::fp32, 2, 2, next).view());
    EXPECT_EQ(unpacked(*target, weight), next);
    EXPECT_THROW(
        weight.update(PoisonedMatrix(*target, Type::fp32, 2, 2, std::vector<float>{70, 10, 1, kInfinity}).view()),
        BadCall);
    EXPECT_THROW(weight.update(PoisonedMatrix(*target, Type::fp32, 1, 4, next).view()), BadCall);
    EXPECT_EQ(unpacked(*target, weight), next);
  }
}

TEST(Update, KeepsTheZerosThatCodesComeWithout) {
  for (Target* target : main_targets()) {
    const auto row = [&](Type type, const std::vector<float>& values) {
      return PoisonedMatrix(*target, type, 1, std::ssize(values), values);
    };
    const PoisonedMatrix scale = row(Type::bf16, {2});
    const PoisonedMatrix zero = row(Type::uint8, {3});
    PackOptions options = options_for(*target);
    options.scales = scale.view();
    options.zeros = zero.view();
    PackedWeight weight = pack(row(Type::uint8, {0, 1}).view(), Format::int4, options);
    weight.update(row(Type::uint8, {4, 9}).view(), {.scales = scale.view()});
    EXPECT_EQ(unpacked(*target, weight), (std::vector<float>{2, 12}));
    weight.update(row(Type::fp32, {7, -8}).view());
    EXPECT_EQ(unpacked(*target, weight), (std::vector<float>{7, -8}));
  }
}

TEST(Update, RefusesScalesThatACapturedGraphCouldNotApply) {
  for (Target* target : main_targets()) {
    const std::vector<float> old(32, 7);
    PackedWeight weight = packed(*target, Type::fp32, 1, old, Format::int4, 16);
    const PoisonedMatrix huge(*target, Type::fp32, 1, 32, std::vector<float>(32, 0x7p20F));
    const PoisonedMatrix tiny(*target, Type::fp32, 1, 32, std::vector<float>(32, 0x7p-120F));
    ScalingWays& ways = weight.internals().for_bf16;
    ways.in_a_graph = Scaling::early;
    expect_error<BadCall>([&] { weight.update(huge.view()); }, "captured graph");
    ways.in_a_graph = Scaling::fine;
    expect_error<BadCall>([&] { weight.update(tiny.view()); }, "captured graph");
    EXPECT_EQ(unpacked(*target, weight), old);
    EXPECT_EQ(ways.earliest, Scaling::early);
    weight.update(huge.view());
    EXPECT_EQ(ways.earliest, Scaling::fine);
    ways.in_a_graph = Scaling::late;
    weight.update(tiny.view());
    EXPECT_EQ(ways.earliest, Scaling::late);
  }
}

TEST(To, KeepsTheValuesAndWhatIsKnownOfTheScales) {
  for (Target* from : gemm_targets()) {
    for (Target* other : gemm_targets()) {
      std::mt19937 random(1);
      const TestWeight weight = make_weight(*from, {.scale_exponent = 40}, random);
      const PackedWeight moved = weight.packed.to(other->device());
      EXPECT_EQ(moved.device(), other->device());
      EXPECT_EQ(unpacked(*other, moved), weight.values);
      EXPECT_EQ(moved.internals().for_bf16.earliest, Scaling::fine);
      EXPECT_EQ(moved.internals().for_fp16.earliest, Scaling::late);
    }
  }
}

}  // namespace
}  // namespace kachel::detail::test
