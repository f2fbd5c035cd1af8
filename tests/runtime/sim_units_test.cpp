#include "runtime/sim_units.hpp"

#include <algorithm>
#include <filesystem>
#include <vector>

#include "base/files.hpp"
#include "runtime/cache.hpp"
#include "runtime/host_compiler.hpp"
#include "runtime/kernels.hpp"
#include "runtime/load_kernels.hpp"
#include "support/process.hpp"
#include "support/target.hpp"

namespace kachel::detail::test {
namespace {

class SimUnits : public testing::Test {
 protected:
  std::vector<int> run(const KernelSource& source) {
    const DeviceArray<int> out(target_, kThreads);
    const Arguments arguments = {.out = out.data()};
    const std::vector regions = {out.output()};
    target_.kernel(source).launch({.threads = kThreads, .arguments = &arguments, .regions = regions});
    return out.download();
  }

  static constexpr Arch kArch = Arch::sm80;
  Target& target_ = find_target("sim:sm80");
  TemporaryFolder folder_;
  ScopedVariable cache_{"KACHEL_CACHE_DIR", folder_.path().string()};
};

TEST_F(SimUnits, EachKernelKeepsItsCodeAndItsLines) {
  const std::vector sources = {kernel_with("write(71);"), kernel_with("write(72);"),
                               kernel_with("\n\narch::store<4>(nullptr, {}, true);")};
  compile_as_unit(sources, kArch);
  EXPECT_EQ(cache_usage().entries, 4);
  EXPECT_THAT(run(sources[0]), testing::Each(71));
  EXPECT_THAT(run(sources[1]), testing::Each(72));
  EXPECT_EQ(cache_usage().entries, 4);
  const std::string& text = sources[2].text;
  const auto line = 1 + std::count(text.begin(), text.begin() + text.find("nullptr"), '\n');
  EXPECT_THAT([&] { run(sources[2]); }, throws_with<Error>("kernel.cpp:" + std::to_string(line)));
}

TEST_F(SimUnits, AKernelThatFailsTakesNoOtherWithIt) {
  const std::vector sources = {kernel_with("write(73);"), kernel_with("write(undeclared);")};
  compile_as_unit(sources, kArch);
  EXPECT_FALSE(is_compiled(sources[0], kArch));
  EXPECT_THAT(run(sources[0]), testing::Each(73));
  EXPECT_THAT([&] { load_kernels(target_, sources); }, throws_with<Error>("kernel probe", "undeclared"));
}

TEST_F(SimUnits, AKernelWithAMacroStaysAlone) {
  EXPECT_NE(kind_of_unit(kernel_with("write(1);")), "");
  EXPECT_EQ(kind_of_unit(kernel_with("\n  #define write(value)\n")), "");
}

TEST_F(SimUnits, AUnitThatHasLeftTheCacheIsCompiledAgain) {
  const std::vector sources = {kernel_with("write(74);"), kernel_with("write(75);")};
  compile_as_unit(sources, kArch);
  const std::string key = simulator_cache_key(place_of(sources[1], kArch).unit, kArch);
  ASSERT_TRUE(std::filesystem::remove(folder_.path() / (key + ".kachel")));
  EXPECT_THAT(run(sources[1]), testing::Each(75));
}

}  // namespace
}  // namespace kachel::detail::test
