#include "runtime/hip_compiler.hpp"

#include <filesystem>

#include "base/files.hpp"
#include "runtime/kernels.hpp"
#include "support/process.hpp"

namespace kachel::detail::test {
namespace {

namespace fs = std::filesystem;
TEST(HipResources, AreReadFromTheRemarks) {
  const KernelResources resources = parse_hip_resources(R"(kernel.cpp:3:1: remark: Function Name: probe [-Rpass]
    3 | int x;  // VGPRs: 999
kernel.cpp:3:1: remark:     TotalSGPRs: 96 [-Rpass]
kernel.cpp:3:1: remark:     VGPRs: 128 [-Rpass]
kernel.cpp:3:1: remark:     AGPRs: 64 [-Rpass]
kernel.cpp:3:1: remark:     ScratchSize [bytes/lane]: 300 [-Rpass]
kernel.cpp:3:1: remark:     SGPRs Spill: 5 [-Rpass]
kernel.cpp:3:1: remark:     VGPRs Spill: 74 [-Rpass])");
  EXPECT_EQ(resources.registers, 192);
  EXPECT_EQ(resources.spill_bytes, 296);
  EXPECT_EQ(resources.stack_frame_bytes, 300);
}

class HipCompilerSearch : public testing::Test {
 protected:
  /// A clang that tells its name and its linker, and compiles nothing.
  std::string pretender(const std::string& name, const std::string& linker) const {
    const fs::path path = folder_.path() / name;
    write_file(path, "#!/bin/sh\ncase $1 in --version) echo " + name + ";; -print*) echo " + linker +
                         ";; *) echo 'error: unsupported HIP gpu architecture'; exit 1;; esac\n");
    fs::permissions(path, fs::perms::owner_all);
    return path;
  }

  static void compile() { compile_hip(counting_kernel(), Arch::gfx950); }

  TemporaryFolder folder_;
  ScopedVariable path_{"PATH", folder_.path().string()};
  ScopedVariable rocm_{"ROCM_PATH", folder_.path().string()};
  ScopedVariable setting_{"KACHEL_HIP_COMPILER", std::nullopt};
};

TEST_F(HipCompilerSearch, SaysHowToGetAMissingCompiler) {
  EXPECT_THAT(compile, throws_with<Unavailable>("no clang++-22", "apt-get install clang-22 lld-22"));
  const ScopedVariable wrong("KACHEL_HIP_COMPILER", "missing; true");
  EXPECT_THAT(compile, throws_with<Unavailable>("KACHEL_HIP_COMPILER is 'missing; true'"));
}

TEST_F(HipCompilerSearch, PassesOverACompilerWithoutALinker) {
  pretender("clang++-22", "lld");
  EXPECT_THAT(compile, throws_with<Unavailable>("clang++-22 finds no lld", "lld-22"));
  pretender("llvm/bin/clang++", "/bin/sh");
  EXPECT_EQ(find_hip_compiler().version, "llvm/bin/clang++");
}

TEST_F(HipCompilerSearch, SaysThatACompilerIsTooOld) {
  const ScopedVariable old("KACHEL_HIP_COMPILER", pretender("old", "/bin/sh"));
  EXPECT_THAT(compile, throws_with<Unavailable>("old cannot compile for gfx950", "unsupported HIP gpu"));
  const ScopedVariable older("KACHEL_HIP_COMPILER", pretender("AMD clang version 18.0.0git", "/bin/sh"));
  EXPECT_THAT(compile, throws_with<Unavailable>("is clang 18, but the oldest that works is clang 19", "ROCm 6.4"));
}

class HipCompilerTest : public testing::Test {
 protected:
  void SetUp() override {
    if (!has_hip_compiler()) GTEST_SKIP() << "there is no clang for AMD's GPUs";
  }

  TemporaryFolder folder_;
  ScopedVariable cache_{"KACHEL_CACHE_DIR", folder_.path().string()};
};

TEST_F(HipCompilerTest, CompilesForEachArchitectureThroughTheCache) {
  for (const Arch arch : {Arch::gfx942, Arch::gfx950, Arch::gfx1201}) {
    const CompiledKernel cold = compile_hip(counting_kernel(), arch);
    EXPECT_FALSE(cold.from_cache);
    EXPECT_TRUE(cold.binary.starts_with("\177ELF"));
    EXPECT_NE(cold.binary.find(std::string("amdhsa--") + traits_of(arch).name), std::string::npos);
    EXPECT_GT(cold.resources.registers, 0);
    EXPECT_EQ(cold.resources.spill_bytes + cold.resources.stack_frame_bytes, 0);

    const CompiledKernel warm = compile_hip(counting_kernel(), arch);
    EXPECT_TRUE(warm.from_cache);
    EXPECT_TRUE(warm.binary == cold.binary);
    EXPECT_EQ(warm.resources.registers, cold.resources.registers);
  }
}

TEST_F(HipCompilerTest, FindsSpills) {
  const KernelSource source = kernel_with(R"(
    u32 values[300];
    KACHEL_UNROLL
    for (int i = 0; i < 300; ++i) values[i] = reinterpret_cast<volatile u32*>(arguments.out)[thread];
    KACHEL_UNROLL
    for (int i = 0; i < 300; ++i) reinterpret_cast<volatile u32*>(arguments.out)[thread] = values[i];)");
  const KernelResources resources = compile_hip(source, Arch::gfx1201).resources;
  EXPECT_GT(resources.spill_bytes, 0);
  EXPECT_GT(resources.stack_frame_bytes, 0);
}

TEST_F(HipCompilerTest, ReportsTheLog) {
  EXPECT_THAT([] { compile_hip(kernel_with("write(undeclared);"), Arch::gfx942); },
              throws_with<Error>("kernel probe", "gfx942", "undeclared"));
  EXPECT_THAT([] { compile_hip(counting_kernel(), Arch::sm90); }, throws_with<BadCall>("sm90", "gfx950"));
}

}  // namespace
}  // namespace kachel::detail::test
