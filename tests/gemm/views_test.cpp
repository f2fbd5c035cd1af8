// The GEMM on descriptors: a padded, strided convolution whose images are gathered and whose pixels are scattered.
#include <fmt/format.h>
#include <gtest/gtest.h>

#include <numeric>

#include "kachel/gemm/config_error.hpp"
#include "kachel/gemm/described_arguments.hpp"
#include "kachel/host/descriptor.hpp"
#include "ops/gemm/grid.hpp"
#include "support/matrix.hpp"

namespace kachel::detail::test {
namespace {

constexpr int kImages = 3;
constexpr int kHeight = 9;
constexpr int kWidth = 12;
constexpr int kChannels = 24;
constexpr int kFilters = 72;
constexpr int kTaps = 3;
constexpr int kStride = 2;
constexpr int kOutHeight = ((kHeight + 2 - kTaps) / kStride) + 1;
constexpr int kOutWidth = ((kWidth + 2 - kTaps) / kStride) + 1;
constexpr int kK = kTaps * kTaps * kChannels;
/// The third image is out of range, and so all zeros.
constexpr std::array<std::int32_t, 4> kChosen{2, 0, 7, 1};
constexpr int kPixels = kChosen.size() * kOutHeight * kOutWidth;

/// A Config as the test and the kernel's source both see it.
struct Design {
  const char* name;
  Config config;
  const char* text;
};

#define KACHEL_DESIGN(name, ...) \
  Design { name, Config __VA_ARGS__, "Config" #__VA_ARGS__ }

// clang-format off
const std::array kDesigns{
    KACHEL_DESIGN("Warp", {.tile = {32, 64, 64}, .preshuffle = false}),
    KACHEL_DESIGN("WarpThroughRegisters", {.tile = {32, 64, 64}, .stages = 2, .async = false, .preshuffle = false}),
    KACHEL_DESIGN("CpAsyncProducers", {.tile = {64, 128, 64}, .stages = 2, .wave_groups = 2, .preshuffle = false,
                   .unstable = {.loop = Loop::specialised}}),
    KACHEL_DESIGN("StoreBuffers", {.tile = {64, 64, 64}, .persistent = true, .wave_groups = 1, .preshuffle = false,
                   .unstable = {.loop = Loop::specialised, .store_buffers = 2}}),
};
// clang-format on

#undef KACHEL_DESIGN

KernelSource source_of(const Design& design, const DescriptorForm& a, const DescriptorForm& c) {
  const auto text_of = [](const DescriptorForm& f) {
    return fmt::format("{{{}, {}, {}, {}, {}, Axis::{}}}", f.batch_digits, f.row_digits, f.col_digits, f.guards,
                       f.gathers, f.gathered_axis == Axis::row ? "row" : "col");
  };
  return {"convolution", fmt::format(R"(#include "kachel/gemm/kernel.hpp"
using namespace kachel;
using namespace kachel::detail;
KACHEL_CONSTEXPR Config chosen() {{
  Config c = {};
  c.arch = kArch;
  c.traits.a_has_descriptor = c.traits.c_has_descriptor = true;
  return c;
}}
using Convolution = GemmKernel<chosen(), Fusion<>, Forms{{.a = {}, .c = {}}}>;
KACHEL_EXPORT_KERNEL(convolution, Convolution)
)",
                                     design.text, text_of(a), text_of(c))};
}

/// Returns the pixels by the filters, with the pixels in the opposite order.
std::vector<float> convolved(const std::vector<float>& images, const std::vector<float>& filters) {
  std::vector<float> result(std::size_t{kPixels} * kFilters);
  for (int i = 0; i < kPixels * kFilters; ++i) {
    const int pixel = kPixels - 1 - (i / kFilters);
    const int image = kChosen.at(pixel / kOutWidth / kOutHeight);
    double sum = 0;
    for (int k = 0; k < kK; ++k) {
      const int y = (pixel / kOutWidth % kOutHeight * kStride) + (k / kChannels / kTaps) - 1;
      const int x = (pixel % kOutWidth * kStride) + (k / kChannels % kTaps) - 1;
      if (image >= kImages || y < 0 || y >= kHeight || x < 0 || x >= kWidth) continue;
      sum += images[(((((image * kHeight) + y) * kWidth) + x) * kChannels) + (k % kChannels)] *
             filters[(i % kFilters * kK) + k];
    }
    result[i] = rounded(Type::bf16, sum);
  }
  return result;
}

Region region_of(const PoisonedMatrix& matrix, bool writable) {
  return {matrix.view().data, static_cast<std::size_t>(2 * matrix.view().rows * matrix.view().cols), writable};
}

void check(Target& target, const Design& design) {
  Config config = design.config;
  config.arch = target.hardware().arch;
  config.traits.a_has_descriptor = config.traits.c_has_descriptor = true;
  std::mt19937 random(1);
  const PoisonedMatrix x(
      target, Type::bf16, 1, std::int64_t{kImages} * kHeight * kWidth * kChannels,
      make_values(std::int64_t{kImages} * kHeight * kWidth * kChannels, Type::bf16, Data::exact, random));
  const PoisonedMatrix w(target, Type::bf16, kFilters, kK,
                         make_values(std::int64_t{kFilters} * kK, Type::bf16, Data::exact, random));
  const DeviceArray<std::int32_t> chosen(target, {kChosen.begin(), kChosen.end()});
  std::vector<std::int32_t> backwards(kPixels);
  std::iota(backwards.rbegin(), backwards.rend(), 0);
  const DeviceArray<std::int32_t> places(target, backwards);

  TensorDescriptor patches({x.view().data, Type::bf16, target.device(), {kImages, kHeight, kWidth, kChannels}});
  patches.gather(0, chosen.data(), kChosen.size()).pad(1, 1, 1).pad(2, 1, 1);
  patches.embed(2, kOutWidth, kStride, kTaps, 1).embed(1, kOutHeight, kStride, kTaps, 1);
  patches.permute({0, 1, 3, 2, 4, 5}).merge(0, 3).merge(1, 3);
  ASSERT_EQ(patches.vector_bytes(Axis::col), 16);

  for_each_completion(target, [&] {
    const PoisonedMatrix out(target, Type::bf16, kPixels, kFilters);
    TensorDescriptor pixels(out.view());
    pixels.gather(0, places.data(), kPixels).permute({1, 0});
    const Grid grid = grid_of(config, {.m = kPixels, .n = kFilters, .k = kK, .traits = config.traits, .packed = false},
                              target.hardware());
    DescribedArguments arguments;
    arguments.a_descriptor = patches.for_kernel(patches.form());
    arguments.c_descriptor = pixels.for_kernel(pixels.form());
    arguments.b.array = {w.view().data, kFilters, kK, kK};
    arguments.schedule = grid.schedule;
    const auto map_of = [&](u32 rows) {
      return target.make_tensor_map(
          {w.view().data, 2, 3, {kK, kFilters, 1}, {u64{2} * kK, u64{2} * kK}, {64, rows, 1}, 128});
    };
    if (by_tma(config, Side::b)) {
      arguments.b.map = map_of(config.tile.n);
      arguments.b.edge_map = map_of(kFilters % config.tile.n);
    }
    const std::array regions{region_of(x, false), region_of(w, false), chosen.input(), places.input(),
                             region_of(out, true)};
    target.kernel(source_of(design, patches.form(), pixels.form()))
        .launch({.blocks = config.persistent ? 2 : grid.blocks,
                 .threads = threads_of(config).all,
                 .shared_bytes = shared_plan_of(config).bytes,
                 .overlap = true,
                 .arguments = &arguments,
                 .regions = regions});
    EXPECT_EQ(out.values(), convolved(x.values(), w.values()));
    EXPECT_TRUE(out.surroundings_intact());
  });
}

class Views : public testing::TestWithParam<Design> {};

TEST_P(Views, MakeAConvolutionOfTheGemm) {
  const Config& config = GetParam().config;
  std::vector<Target*> targets = is_specialised(config) ? hopper_targets() : test_targets();
  if (!config.async) targets = gemm_targets(2);
  std::erase_if(targets, [&](const Target* target) { return config.async && is_amd(target->hardware().arch); });
  if (targets.empty()) GTEST_SKIP() << "no test target has this loop";
  for (Target* target : targets) check(*target, GetParam());
}

INSTANTIATE_TEST_SUITE_P(, Views, testing::ValuesIn(kDesigns), [](const auto& each) { return each.param.name; });

}  // namespace
}  // namespace kachel::detail::test
