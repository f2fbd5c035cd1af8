// A bad call names the argument, its value and the fix, and leaves `out` untouched.
#include <gtest/gtest.h>

#include <algorithm>

#include "harness.hpp"

namespace kachel::detail::test {
namespace {

constexpr u16 kUntouched = 0x1234;

struct BadCallTest : testing::Test {
  std::vector<u16> memory = std::vector<u16>(4096, kUntouched);
  std::vector<u16> zeros = std::vector<u16>(4096);
  ConstMatrix plain{zeros.data(), Type::bf16, Device::cpu(), 24, 64};
  PackedWeight weight = pack(plain, Format::bf16, {.target = "sim:sm90"});
  ConstMatrix x{zeros.data(), Type::bf16, Device::cpu(), 3, 64};
  Matrix out{memory.data(), Type::bf16, Device::cpu(), 3, 24};
  LinearOptions options;

  template <class... Parts>
  void expect_refusal(const Parts&... parts) {
    expect_error<BadCall>([&] { linear(x, weight, out, options); }, parts...);
    EXPECT_EQ(std::ranges::count(memory, kUntouched), std::ssize(memory));
  }

  template <class... Parts>
  void expect_refusal_of(const std::string& config, const Parts&... parts) {
    options.config = config;
    expect_refusal(parts...);
  }
};

TEST_F(BadCallTest, WrongK) {
  x.cols = 63;
  expect_refusal("x has shape (3, 63)", "must be 64");
}

TEST_F(BadCallTest, WrongOutputShape) {
  out.rows = 4;
  expect_refusal("out has shape (4, 24)", "(3, 24)");
}

TEST_F(BadCallTest, WrongTypes) {
  x.type = Type::fp32;
  expect_refusal("x has type fp32", "bf16 or fp16");
  x.type = Type::fp16;
  expect_refusal("x has type fp16", "format bf16");
  x.type = Type::bf16;
  out.type = Type::int8;
  expect_refusal("out has type int8");
}

TEST_F(BadCallTest, WrongDevice) {
  x.device = Device::cuda(1);
  expect_refusal("x is on cuda:1", "weight is on cpu");
}

TEST_F(BadCallTest, WrongBias) {
  options.bias = ConstVector{zeros.data(), Type::bf16, Device::cpu(), 23};
  expect_refusal("bias has shape (23,)", "(24,)");
}

TEST_F(BadCallTest, NullOrMisalignedAddress) {
  x.data = nullptr;
  expect_refusal("x has a null address");
  x.data = reinterpret_cast<const char*>(zeros.data()) + 1;
  expect_refusal("x starts at", "aligned");
}

TEST_F(BadCallTest, OutputOverlapsAnInput) {
  x.data = &memory[3 * 24 - 1];
  expect_refusal("overlaps x");
  x.data = zeros.data();
  options.bias = ConstVector{&memory[24], Type::bf16, Device::cpu(), 24};
  expect_refusal("overlaps bias");
}

TEST_F(BadCallTest, OutputOverlapsItself) {
  for (const int stride : {0, 23}) {
    out.row_stride = stride;
    expect_refusal("out has shape (3, 24) and strides", "its elements overlap");
  }
}

TEST_F(BadCallTest, NeighbouringColumnsOfOneBufferDoNotOverlap) {
  x = {memory.data(), Type::bf16, Device::cpu(), 3, 64, 88};
  out = {&memory[64], Type::bf16, Device::cpu(), 3, 24, 88};
  linear(x, weight, out);
  EXPECT_EQ(std::ranges::count(memory, 0), 3 * 24);
  std::ranges::fill(memory, kUntouched);
  out.data = &memory[65];
  expect_refusal("overlaps x");
}

TEST_F(BadCallTest, MalformedConfig) {
  expect_refusal_of("stage=3", "unknown field 'stage'", "stages");
  expect_refusal_of("stages", "field=value");
  expect_refusal_of("stages=3;#include \"x\"", "stages='3;#include \"x\"'");
  expect_refusal_of("async=2", "async='2'", "0 or 1");
  expect_refusal_of("tile=16x64", "tile='16x64'");
  expect_refusal_of("stages=3,stages=4", "twice");
}

TEST_F(BadCallTest, ConfigThatNoKernelMeets) {
  expect_refusal_of("stages=0", "stages is 0");
  expect_refusal_of("tile.m=12", "tile.m is 12", "multiple of 8");
  expect_refusal_of("tile.k=96", "tile.k is 96");
  expect_refusal_of("wave_groups=0", "wave_groups is 0");
  expect_refusal_of("split_k=9", "split_k is 9");
  expect_refusal_of("sparse=1", "sparse is 1");
  expect_refusal_of("preshuffle=0", "preshuffle is 0");
  expect_refusal_of("tile=256x128x128,stages=16", "use a smaller tile");
}

TEST_F(BadCallTest, AGuardThatTheShapeNeedsCannotBeLeftOut) {
  expect_refusal_of("pad_m=0", "pad_m is 0", "does not divide M");
  expect_refusal_of("pad_n=0", "pad_n is 0", "does not divide N");
  expect_refusal_of("pad_k=0,tile.k=128", "pad_k is 0", "does not divide K");
}

TEST_F(BadCallTest, AccessesWiderThanTheAlignment) {
  x.data = &zeros[1];
  expect_refusal_of("vector_bytes=16", "vector_bytes is 16");
  expect_refusal_of("async=1", "async=0");
}

TEST_F(BadCallTest, PackRefusesGroupSizesAndScalesThatDoNotFit) {
  const auto pack_with = [&](Format format, const PackOptions& given) {
    return [=, this] { pack(plain, format, given); };
  };
  for (const int size : {0, -2, 24}) {
    expect_error<BadCall>(pack_with(Format::int4, {.group_size = size}), "group_size is", "multiple of 16");
  }
  expect_error<BadCall>(pack_with(Format::bf16, {.group_size = 32}), "has no scales");
  const ConstMatrix scales{zeros.data(), Type::bf16, Device::cpu(), 24, 2};
  expect_error<BadCall>(pack_with(Format::int4, {.scales = scales}), "uint8");
  plain.type = Type::uint8;
  expect_error<BadCall>(pack_with(Format::int4, {.scales = scales}), "scales has shape (24, 2)", "(24, 1)");
  expect_error<BadCall>(pack_with(Format::int4, {}), "Give their scales");
}

}  // namespace
}  // namespace kachel::detail::test
