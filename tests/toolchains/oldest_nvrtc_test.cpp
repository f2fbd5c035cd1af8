// Compiles a sample of the kernels that the other tests have simulated, so a new family is covered once it has a test.
#include <gmock/gmock.h>

#include <algorithm>
#include <filesystem>
#include <random>
#include <vector>

#include "base/environment.hpp"
#include "base/files.hpp"
#include "base/parallel.hpp"
#include "runtime/nvrtc.hpp"
#include "runtime/nvrtc_library.hpp"
#include "runtime/sim_units.hpp"
#include "support/process.hpp"
#include "support/target.hpp"

namespace kachel::detail::test {
namespace {

namespace fs = std::filesystem;

std::vector<fs::path> sorted_entries(const fs::path& folder) {
  std::vector<fs::path> paths(fs::directory_iterator(folder), {});
  std::ranges::sort(paths);
  return paths;
}

/// Of each family one kernel, and one more for each 50 that it has. With KACHEL_TEST_ALL, for each 5.
std::vector<KernelSource> sample_of_each_family(const fs::path& folder, Arch arch) {
  std::mt19937 random(test_seed());
  std::vector<KernelSource> sources;
  for (const fs::path& family : sorted_entries(folder)) {
    std::vector<fs::path> kernels = sorted_entries(family);
    std::ranges::shuffle(kernels, random);
    std::size_t wanted = 1 + kernels.size() / (test_all() ? 5 : 50);
    for (const fs::path& kernel : kernels) {
      const KernelSource source = {family.filename(), read_file(kernel).value()};
      if (!is_compiled(source, arch)) continue;  // Some tests give the simulator a kernel that must not compile.
      sources.push_back(source);
      if (--wanted == 0) break;
    }
  }
  return sources;
}

class OldestNvrtc : public testing::TestWithParam<Arch> {};

TEST_P(OldestNvrtc, CompilesEveryFamily) {
  const auto library = environment("KACHEL_TEST_OLDEST_NVRTC");
  const auto recorded = environment("KACHEL_TEST_SOURCES");
  if (!library) GTEST_SKIP() << "there is no NVRTC 12.4 here. scripts/test installs it where it has a network";
  if (!recorded) GTEST_SKIP() << "scripts/test runs this after the tests whose kernels it compiles";
  const fs::path folder = fs::path(*recorded) / traits_of(GetParam()).name;
  if (environment("KACHEL_TEST_TARGETS") && !fs::exists(folder)) GTEST_SKIP() << "that simulator has not run";

  const ScopedVariable chosen("KACHEL_NVRTC", library);
  ASSERT_EQ(std::pair(nvrtc().major, nvrtc().minor), std::pair(12, 4));
  const std::vector<KernelSource> sources = sample_of_each_family(folder, GetParam());
  ASSERT_THAT(sources, testing::Contains(testing::Field(&KernelSource::name, "kachel_gemm")));
  in_parallel(sources.size(), [&](std::size_t i) {
    EXPECT_NO_THROW(compile_cuda(sources[i], GetParam() == Arch::sm90 ? "sm_90a" : "sm_80")) << sources[i].text;
  });
}

INSTANTIATE_TEST_SUITE_P(, OldestNvrtc, testing::Values(Arch::sm90, Arch::sm80),
                         [](const auto& info) { return traits_of(info.param).name; });

}  // namespace
}  // namespace kachel::detail::test
