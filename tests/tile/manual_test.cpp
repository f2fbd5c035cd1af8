// Runs the example of docs/tile-layer.md as it stands there.
#include <array>

#include "base/files.hpp"
#include "tile/harness.hpp"

namespace kachel::detail::test {
namespace {

KernelSource example() {
  const std::string manual = read_file(KACHEL_SOURCE_DIR "/docs/tile-layer.md").value();
  const std::string fence = "```cpp\n";
  const std::size_t begin = manual.find(fence) + fence.size();
  return {"small_gemm", manual.substr(begin, manual.find("```", begin) - begin)};
}

Matrix run_example(Target& target, const Matrix& a, const Matrix& b, const Matrix& blank) {
  const DeviceMatrix left(target, a);
  const DeviceMatrix right(target, b);
  const DeviceMatrix result(target, blank);
  const std::array arguments = {left.array(), right.array(), result.array()};
  const std::array regions = {left.region(false), right.region(false), result.region(true)};
  target.kernel(example()).launch({.blocks = ceil_div(a.shape.row, 64) * ceil_div(b.shape.row, 32),
                                   .threads = 128,
                                   .shared_bytes = 4096,
                                   .arguments = &arguments,
                                   .regions = regions});
  return result.download();
}

TEST(Manual, TheExampleMultipliesRaggedMatrices) {
  const Matrix a = small_integers(Type::bf16, {70, 136}, 1);
  const Matrix b = small_integers(Type::bf16, {45, 136}, 2);
  const Matrix expected = product(a, b);
  for (Target* target : test_targets()) {
    for_each_completion(*target, [&] {
      EXPECT_TRUE(matches(run_example(*target, a, b, blank_like(expected)), expected, Match::value));
    });
  }
}

TEST(Manual, TheExampleCompilesForGpus) { expect_compiles_for_gpus(example()); }

}  // namespace
}  // namespace kachel::detail::test
