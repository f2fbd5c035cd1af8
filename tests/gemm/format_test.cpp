// Every format, with every kind of activations that it takes, in both main loops.
#include <fmt/format.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <limits>
#include <numeric>

#include "harness.hpp"
#include "ops/weight/format.hpp"

namespace kachel::detail::test {
namespace {

struct Kind {
  std::string name;
  Case is;
};

constexpr Type kFp16 = Type::fp16;
constexpr Type kFp32 = Type::fp32;
constexpr Type kFp8 = Type::fp8;

void PrintTo(const Kind& kind, std::ostream* out) { *out << kind.name; }  // NOLINT(readability-identifier-naming)

std::vector<Kind> kinds() {
  return {
      {"Fp8Rows", {.format = Format::fp8, .group_size = -1, .scale = kFp32}},
      {"Fp8TensorByFp16", {.format = Format::fp8, .a = kFp16, .c = kFp16, .group_size = -1, .group_rows = -1}},
      {"Fp8Groups", {.format = Format::fp8, .group_size = 32}},
      {"Fp8Blocks", {.format = Format::fp8, .group_rows = 128, .scale = kFp32}},
      {"Bf8Groups", {.format = Format::bf8, .group_size = 16}},
      {"Bf8RowsByFp16", {.format = Format::bf8, .a = kFp16, .c = kFp16, .group_size = -1}},
      {"Int8Rows", {.format = Format::int8, .group_size = -1, .scale = kFp32}},
      {"Int8Groups", {.format = Format::int8, .group_size = 64}},
      {"Int8OddBlocksByFp16",
       {.format = Format::int8, .a = kFp16, .c = kFp16, .group_size = 256, .group_rows = 3, .scale = kFp16}},
      {"Int4Rows", {.group_size = -1}},
      {"Int4Blocks", {.group_size = 64, .group_rows = 32}},
      {"Int4Zeros", {.zeros = true}},
      {"Int4ZerosByFp16", {.a = kFp16, .c = kFp16, .group_size = 32, .scale = kFp16, .zeros = true}},
      {"Int4Fp16Scales", {.scale = kFp16}},
      {"Int4RowZeros", {.group_size = -1, .scale = kFp16, .zeros = true}},
      {"Int4ShortFirstGroup", {.grouping = Grouping::shifted}},
      {"Int4ActOrder", {.grouping = Grouping::shuffled, .zeros = true, .workspace = true}},
      {"Mxfp4", {.format = Format::mxfp4}},
      {"Mxfp4ByFp16", {.format = Format::mxfp4, .a = kFp16, .c = kFp16}},
      {"Nvfp4", {.format = Format::nvfp4}},
      {"Nvfp4ByFp16", {.format = Format::nvfp4, .a = kFp16, .c = kFp16}},
      {"Fp8ByFp8Rows", {.format = Format::fp8, .a = kFp8, .group_size = -1, .scale = kFp32}},
      {"Fp8ByFp8Tensors",
       {.format = Format::fp8, .a = kFp8, .c = kFp16, .group_size = -1, .group_rows = -1, .x_group_size = 0}},
      {"Fp8ByFp8Fast", {.format = Format::fp8, .a = kFp8, .group_size = -1, .fast_math = true}},
      {"Fp8ByFp8Blocks", {.format = Format::fp8, .a = kFp8, .group_rows = 128, .scale = kFp32, .x_group_size = 128}},
      {"Fp8ByGroupsOfBf8", {.format = Format::fp8, .a = Type::bf8, .group_size = -1, .x_group_size = 96}},
      {"GroupsOfBf8ByFp8", {.format = Format::bf8, .a = kFp8, .c = kFp32, .group_size = 64}},
      {"Int8ByInt8Rows", {.format = Format::int8, .a = Type::int8, .group_size = -1, .scale = kFp32}},
      {"Int8ByInt8Tensors",
       {.format = Format::int8, .a = Type::int8, .c = kFp16, .group_size = -1, .group_rows = -1, .x_group_size = 0}},
      {"Int8ByInt8Groups", {.format = Format::int8, .a = Type::int8, .group_size = 64, .x_group_size = 256}},
      {"Int4ByFp8", {.a = kFp8}},
      {"Int4ZerosByGroupsOfFp8", {.a = kFp8, .group_size = 64, .zeros = true, .x_group_size = 128}},
      {"Int4ByInt8", {.a = Type::int8, .scale = Type::uint8}},
      {"Int4ZerosByGroupsOfInt8",
       {.a = Type::int8, .group_size = 32, .scale = Type::uint8, .zeros = true, .x_group_size = 128}},
      {"Mxfp4ByFp8", {.format = Format::mxfp4, .a = kFp8}},
      {"SparseBf16", {.format = Format::bf16, .sparse = true}},
      {"SparseFp16", {.format = Format::fp16, .a = kFp16, .c = kFp16, .sparse = true}},
      {"SparseFp8", {.format = Format::fp8, .group_size = 64, .sparse = true}},
      {"SparseFp8ByFp8", {.format = Format::fp8, .a = kFp8, .group_size = -1, .sparse = true}},
      {"SparseBf8ByFp8Fast", {.format = Format::bf8, .a = kFp8, .group_size = -1, .sparse = true, .fast_math = true}},
      {"SparseFp8ByFp8Blocks",
       {.format = Format::fp8, .a = kFp8, .group_rows = 128, .sparse = true, .x_group_size = 128}},
  };
}

bool has_scales(const Case& c) { return format_traits(c.format).group_size != 0; }

class FormatTest : public testing::TestWithParam<Kind> {
 protected:
  static Case sized(std::int64_t m, std::int64_t n, std::int64_t k, const std::string& config = "") {
    Case c = GetParam().is;
    c.m = m;
    c.n = n;
    c.k = k;
    c.bias = c.c;
    c.config = config;
    return c;
  }

  /// One kernel of each loop that the target has, with every guard on, so that the tests share them.
  static std::vector<std::string> loops(const Target& target) {
    if (is_amd(target.hardware().arch)) return wave_tiles(target.hardware().arch);
    std::vector<std::string> configs{"unstable.loop=warp,tile=16x32x128,wave_groups=1,stages=3"};
    if (target.hardware().arch == Arch::sm90)
      configs.emplace_back("unstable.loop=specialised,tile=32x128x128,wave_groups=1,stages=3");
    for (std::string& config : configs)
      config += ",transpose_c=1,pad_n=1,pad_k=1,unstable.k_groups=1,persistent=0,unstable.store_buffers=0";
    return configs;
  }

  static std::vector<std::string> wave_tiles(Arch arch) {
    const std::string rest = ",wave_groups=4,pad_n=1,unstable.k_groups=1,persistent=0";
    const std::string narrow = "unstable.wave_tile=16,tile=16x64x128" + rest;
    const std::string wide = "unstable.wave_tile=32,tile=32x128x128" + rest;
    if (!is_gfx9(arch)) return {narrow};
    // The narrow one takes 64 bytes of K at once, which a group of scales must cover.
    const Case& is = GetParam().is;
    const auto stored = [](std::int64_t group) { return std::gcd(std::max<std::int64_t>(group, 0), 128); };
    const std::int64_t of_weight = is.format == Format::nvfp4 || is.grouping == Grouping::shuffled ? 16
                                   : is.format == Format::mxfp4 || is.grouping == Grouping::shifted
                                       ? 32
                                       : stored(is.group_size);
    if (std::min(of_weight, stored(is.x_group_size)) * bits_of(is.a) < 512) return {wide};
    return test_all() ? std::vector{narrow, wide} : std::vector{number_of_this_test() % 2 == 0 ? narrow : wide};
  }

  /// On a share of the targets, that differs from test to test.
  static std::vector<Target*> some_targets(std::size_t one_in) {
    std::size_t number = number_of_this_test();
    std::vector<Target*> targets = gemm_targets(3);
    std::erase_if(targets, [&](const Target* target) { return !is_sampled(*target, number++, one_in); });
    return targets;
  }
};

TEST_P(FormatTest, IsExactOnSmallIntegersAndCloseOnRandomDataInBothLoops) {
  for (Target* target : main_targets(3)) {
    for (const std::string& config : loops(*target)) {
      for (const std::int64_t k : {400, 640}) check(*target, sized(35, 140, k, config));
      Case c = sized(35, 140, 400, config);
      c.data = Data::random;
      c.others = {.offset = 1, .row_gap = 3, .column_major = true};
      if (!c.fast_math) check(*target, c);
    }
  }
}

TEST_P(FormatTest, RunsWithTheWeightAsTheSecondOperand) {
  const Case& is = GetParam().is;
  const bool in_slabs = is.group_size == -1 || is.group_rows > 1;
  const int bits = bits_of(format_traits(is.format).codes);
  if (bits != bits_of(is.a) || is.sparse || (bits == 8 && !in_slabs)) {
    GTEST_SKIP() << "it can only be the first";
  }
  for (Target* target : hopper_targets()) {
    check(*target, sized(70, 200, 1168, "transpose_c=0,tile=64x48x256,split_k=2,persistent=0"));
    if (is.x_group_size > 0) check(*target, sized(300, 264, 400, "transpose_c=0,tile=128x256x128,persistent=1"));
    if (is.x_group_size > 0) check(*target, sized(256, 264, 400, "transpose_c=0,tile=128x80x128,persistent=1"));
    if (is.x_group_size == 128) check(*target, sized(130, 264, 400, "transpose_c=0,tile=128x192x128,persistent=0"));
  }
}

TEST_P(FormatTest, RunsWhatThePlannerChoosesAtAnySize) {
  for (Target* target : some_targets(16)) {
    for (const Shape size : {Shape{1, 33, 1}, {7, 200, 133}, {3, 16, 0}, {100, 72, 7392 % 1024}, {300, 264, 512}}) {
      check(*target, sized(size.m, size.n, size.k));
    }
  }
}

TEST_P(FormatTest, PassesThroughRegistersWithoutAsyncCopies) {
  for (Target* target : some_targets(12)) {
    for (const std::string& config : loops(*target)) check(*target, sized(19, 140, 528, config + ",async=0"));
  }
}

TEST_P(FormatTest, TakesStepsThatAreNoPowerOfTwo) {
  for (Target* target : some_targets(20)) {
    check(*target, sized(5, 70, 1168, "tile=32x32x384,unstable.k_groups=1,unstable.may_spill=1"));
  }
}

TEST_P(FormatTest, TakesMoreGroupsThanTheGroupSizeAndRaggedLayers) {
  if (GetParam().is.fast_math) GTEST_SKIP() << "such long sums are not exact in the tensor cores' own format";
  for (Target* target : some_targets(20)) {
    check(*target, sized(2, 24, 29568));
    check(*target, sized(2, 24, 7392));
    if (is_thorough(*target)) check(*target, sized(3, 2880, 2880));
  }
}

TEST_P(FormatTest, TakesScalesFromBothEndsOfTheirRange) {
  if (!has_scales(GetParam().is)) GTEST_SKIP() << "it has no scales";
  for (Target* target : some_targets(8)) {
    for (const std::string& config : loops(*target)) {
      // 2^-76 is near 1e-23.
      for (const int exponent : {-100, -76, -12, 9, 100}) {
        Case c = sized(5, 40, 272, config);
        c.c = kFp32;
        c.bias.reset();
        c.scale = c.scale == kFp16 ? kFp32 : c.scale;
        c.scale_exponent = exponent;
        // Short groups of such scales take more registers than the pinned tile has there.
        if (is_gfx9(target->hardware().arch) && c.group_size > 0 && c.group_size <= 32)
          c.config += ",unstable.may_spill=1";
        check(*target, c);
      }
    }
  }
}

// With one activation of 1 in a row, a result is a weight as the kernel has it.
TEST_P(FormatTest, RoundsAWeightOnceTheFineWayAndNotAtAllTheLateWay) {
  Case c = sized(24, 72, 272);
  c.data = Data::random;
  c.scale = c.scale == Type::bf16 ? kFp16 : c.scale;
  if (c.a != Type::bf16 || !has_scales(c) || c.format == Format::nvfp4 || (c.group_size == -1 && !c.zeros)) {
    GTEST_SKIP() << "it has no fine way, or scales its rows besides";
  }
  const auto column_for = [&](std::int64_t row) { return row * 11 + row / 8; };
  std::vector<float> ones(c.m * c.k);
  for (std::int64_t row = 0; row < c.m; ++row) ones[row * c.k + column_for(row)] = 1;
  for (Target* target : some_targets(3)) {
    std::mt19937 random(1);
    const TestWeight weight = make_weight(*target, c, random);
    const PoisonedMatrix x(*target, c.a, c.m, c.k, ones);
    const DeviceArray<char> scratch(*target, 1 << 16);
    for (const std::string& config : loops(*target)) {
      for (const auto& [way, type] : {std::pair{"fine", Type::bf16}, {"late", kFp32}}) {
        const std::string pins = fmt::format("{},unstable.may_spill=1,unstable.scaling={}", config, way);
        const PoisonedMatrix out(*target, kFp32, c.m, c.n);
        linear(x.view(), weight.packed, out.view(),
               {.config = pins, .workspace = scratch.data(), .workspace_bytes = scratch.bytes()});
        std::vector<float> expected(c.m * c.n);
        for (std::int64_t i = 0; i < c.m * c.n; ++i) {
          expected[i] = rounded(type, weight.values[i % c.n * c.k + column_for(i / c.n)]);
        }
        EXPECT_EQ(out.values(), expected) << target->name() << " " << pins;
      }
    }
  }
}

TEST_P(FormatTest, ServesExpertsAndGates) {
  for (Target* target : some_targets(8)) {
    for (const std::string& config : loops(*target)) {
      Case c = sized(70, 72, 272, config);
      c.offsets = {0, 37, 37, 39, 66};
      c.gated = true;
      check(*target, c);
    }
  }
}

TEST_P(FormatTest, UnpacksToItsValuesAndItsParts) {
  for (Target* target : some_targets(3)) {
    Case c = sized(0, 38, 333);
    c.offsets = {0, 0};
    c.gated = c.format != Format::fp8;
    c.data = Data::random;
    std::mt19937 random(1);
    const TestWeight weight = make_weight(*target, c, random);
    const WeightInfo& info = weight.packed.info();
    const PoisonedMatrix values(*target, kFp32, 2 * c.n, c.k, Placement{.column_major = true});
    weight.packed.unpack(values.view());
    EXPECT_EQ(values.values(), weight.values);
    if (!has_scales(c)) continue;
    const PoisonedMatrix codes(*target, c.format == Format::int8 ? Type::int8 : Type::uint8, 2 * c.n, c.k);
    const PoisonedMatrix scales(*target, info.scale_type, 2 * info.scale_rows, info.scale_cols,
                                Placement{.row_gap = 1});
    const PoisonedMatrix zeros(*target, Type::uint8, 2 * info.scale_rows, info.scale_cols);
    weight.packed.unpack_parts({codes.view(), scales.view(), c.zeros ? std::optional(zeros.view()) : std::nullopt});
    EXPECT_EQ(scales.values(), weight.scales);
    EXPECT_TRUE(c.sparse || codes.values() == weight.codes);  // a sparse weight drops the sign of a zero
    EXPECT_TRUE(!c.zeros || zeros.values() == weight.zeros);
    EXPECT_TRUE(codes.surroundings_intact() && scales.surroundings_intact());
  }
}

INSTANTIATE_TEST_SUITE_P(, FormatTest, testing::ValuesIn(kinds()), [](const auto& info) { return info.param.name; });

/// A weight whose row r has code r at column r % K, times an x of ones.
void expect_every_code(Target& target, Format format, Type x_type, bool finite_only, const std::string& config) {
  constexpr std::int64_t kCols = 144;
  const FormatTraits& traits = format_traits(format);
  SCOPED_TRACE(fmt::format("{} {} by {}, '{}'", target.name(), traits.name, name_of(x_type), config));
  const Type stored = traits.codes == Type::int8 ? Type::int8 : Type::uint8;
  const std::int64_t rows = 256;
  std::vector<float> codes(rows * kCols, decode(stored, encode(traits.codes, 0)));
  std::vector<float> expected(rows);
  for (std::int64_t row = 0; row < rows; ++row) {
    u32 code = (row + row / 16) % 16 + (bits_of(traits.codes) == 8 ? row / 16 * 16 : 0);
    if (finite_only && !is_finite(decode(traits.codes, code))) code = 0;
    codes[row * kCols + row % kCols] = decode(stored, code);
    expected[row] = decode(traits.codes, code) / 2;
  }
  const std::int64_t groups = traits.group_size == -1 ? 1 : ceil_div(kCols, traits.group_size);
  const PoisonedMatrix plain(target, stored, rows, kCols, codes);
  const PoisonedMatrix scales(target, traits.scale.value_or(Type::bf16), rows, groups,
                              std::vector(rows * groups, 0.5F));
  const PackedWeight weight = pack(plain.view(), format, {.scales = scales.view(), .target = target.name()});
  const PoisonedMatrix x(target, x_type, 1, kCols, std::vector(kCols, 1.0F));
  const PoisonedMatrix one(target, kFp32, 1, 1, std::vector{1.0F});
  const PoisonedMatrix out(target, kFp32, 1, rows);
  linear(x.view(), weight, out.view(),
         {.x_scales = is_half(x_type) ? std::nullopt : std::optional<ConstMatrix>(one.view()), .config = config});
  EXPECT_THAT(out.values(), testing::Pointwise(testing::NanSensitiveFloatNear(0), expected));
}

class EveryCodeTest : public testing::TestWithParam<Format> {};

TEST_P(EveryCodeTest, GivesItsValue) {
  const Type codes = format_traits(GetParam()).codes;
  std::size_t number = 100 * static_cast<std::size_t>(GetParam());
  for (Target* target : gemm_targets()) {
    for (const Type x : {Type::bf16, kFp16, codes == Type::int8 ? codes : kFp8}) {
      for (const std::string loop : {"warp", "specialised"}) {
        const bool possible =
            loop == "warp" || (target->hardware().arch == Arch::sm90 && (is_half(x) || GetParam() != Format::nvfp4));
        if (!possible || !is_sampled(*target, number++, x == Type::bf16 ? 1 : 3)) continue;
        expect_every_code(*target, GetParam(), x, true, "unstable.loop=" + loop);
        if (is_fp8(codes)) expect_every_code(*target, GetParam(), x, false, "unstable.loop=" + loop);
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, EveryCodeTest,
                         testing::Values(Format::int4, Format::fp8, Format::bf8, Format::int8, Format::mxfp4,
                                         Format::nvfp4),
                         [](const auto& info) { return detail::name_of(info.param); });

/// Row r has a single one, in a group whose scale has code r. The groups beside it have the following codes.
void expect_every_nvfp4_scale(Target& target, const std::string& config) {
  constexpr std::int64_t kRows = 256;
  constexpr std::int64_t kGroups = 9;
  constexpr std::int64_t kCols = 16 * kGroups;
  SCOPED_TRACE(fmt::format("{}, '{}'", target.name(), config));
  const auto scale_of = [](std::int64_t code) { return code % 128 == 127 ? 1 : decode(kFp8, code % kRows); };
  std::vector<float> codes(kRows * kCols);
  std::vector<float> scales(kRows * kGroups);
  std::vector<float> expected(kRows);
  for (std::int64_t row = 0; row < kRows; ++row) {
    const std::int64_t own = row % kGroups;
    codes[row * kCols + 16 * own + row % 16] = static_cast<float>(encode(Type::fp4, 1));
    for (std::int64_t group = 0; group < kGroups; ++group)
      scales[row * kGroups + group] = scale_of(kRows + row + group - own);
    expected[row] = scale_of(row);
  }
  const PoisonedMatrix plain(target, Type::uint8, kRows, kCols, codes);
  const PoisonedMatrix given(target, kFp8, kRows, kGroups, scales);
  const PackedWeight weight = pack(plain.view(), Format::nvfp4, {.scales = given.view(), .target = target.name()});
  const PoisonedMatrix x(target, Type::bf16, 1, kCols, std::vector(kCols, 1.0F));
  const PoisonedMatrix out(target, kFp32, 1, kRows);
  linear(x.view(), weight, out.view(), {.config = config});
  EXPECT_EQ(out.values(), expected);
}

TEST(Scales, OfNvfp4ReachEveryLaneInStepsOfAnyLength) {
  for (Target* target : hopper_targets()) {
    for (const char* pins : {"tile=8x16x64", "tile=8x32x256", "tile=8x16x384", "tile=8x16x512"}) {
      const std::string config = fmt::format("{},unstable.k_groups=1,wave_groups=1,unstable.may_spill=1", pins);
      check(*target, {.m = 5, .n = 70, .k = 1168, .format = Format::nvfp4, .config = config});
    }
  }
}

TEST(Scales, OfNvfp4MayHaveEveryFiniteCode) {
  for (Target* target : gemm_targets()) {
    expect_every_nvfp4_scale(*target, "unstable.scaling=early");
    expect_every_nvfp4_scale(*target, "unstable.scaling=late");
  }
}

}  // namespace
}  // namespace kachel::detail::test
