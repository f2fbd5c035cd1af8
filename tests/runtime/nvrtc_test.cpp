#include "runtime/nvrtc.hpp"

#include "runtime/nvrtc_library.hpp"

#include <chrono>
#include <csignal>
#include <future>

#include "base/files.hpp"
#include "runtime/kernels.hpp"
#include "support/process.hpp"

namespace kachel::detail::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

TEST(Resources, AreReadFromTheLog) {
  const KernelResources resources = parse_resources(R"(kernel.cu(3): warning #177-D: variable "x" is unused
  int x;  // needs 999 registers
ptxas info    : (C7510) Potential Performance Loss: wgmma.mma_async instructions are serialized due to a call
ptxas info    : (C7519) warpgroup.arrive is injected in around line 60 by compiler to allow use of registers in GMMA
ptxas info    : (C7508) Potential Performance Loss: 'setmaxnreg' ignored; unable to determine register count at entry.
ptxas info    : 0 bytes gmem
ptxas info    : Function properties for probe
ptxas         .     48 bytes stack frame, 20 bytes spill stores, 36 bytes spill loads
ptxas info    : Used 168 registers, used 1 barriers
ptxas info    : Function properties for callee
    8 bytes stack frame, 4 bytes spill stores, 4 bytes spill loads)");
  EXPECT_EQ(resources.registers, 168);
  EXPECT_EQ(resources.stack_frame_bytes, 48);
  EXPECT_EQ(resources.spill_bytes, 24);
  EXPECT_THAT(resources.notes, ElementsAre(HasSubstr("C7510"), HasSubstr("C7519"), HasSubstr("C7508")));
}

TEST(MissingNvrtc, SaysHowToGetIt) {
  in_new_process([] {
    const ScopedVariable path("KACHEL_NVRTC", "/missing/libnvrtc.so");
    EXPECT_THAT([] { compile_cuda(counting_kernel(), "sm_80"); },
                throws_with<Unavailable>("no NVRTC", "/missing/libnvrtc.so", "pip install"));
    const ScopedVariable other("KACHEL_NVRTC", "libm.so.6");
    EXPECT_THAT(nvrtc, throws_with<Unavailable>("no function nvrtc"));
    const ScopedVariable old("KACHEL_NVRTC", KACHEL_MOCK_OLD_NVRTC);
    EXPECT_THAT(nvrtc, throws_with<Unavailable>("is NVRTC 12.3, but the oldest that works is 12.4", "pip install"));
  });
}

class NvrtcTest : public testing::Test {
 protected:
  void SetUp() override {
    if (!has_nvrtc()) GTEST_SKIP() << "there is no NVRTC";
  }

  TemporaryFolder folder_;
  ScopedVariable cache_{"KACHEL_CACHE_DIR", folder_.path().string()};
};

TEST_F(NvrtcTest, CompilesForEachArchitectureThroughTheCache) {
  for (const char* gpu_arch : {"sm_80", "sm_89", "sm_90a"}) {
    SCOPED_TRACE(gpu_arch);
    const CompiledKernel cold = compile_cuda(counting_kernel(), gpu_arch);
    EXPECT_FALSE(cold.from_cache);
    EXPECT_TRUE(cold.binary.starts_with("\177ELF"));
    EXPECT_THAT(cold.log, HasSubstr(gpu_arch));
    EXPECT_GT(cold.resources.registers, 0);
    EXPECT_EQ(cold.resources.spill_bytes + cold.resources.stack_frame_bytes, 0);
    EXPECT_THAT(cold.resources.notes, ElementsAre());

    const CompiledKernel warm = compile_cuda(counting_kernel(), gpu_arch);
    EXPECT_TRUE(warm.from_cache);
    EXPECT_TRUE(warm.binary == cold.binary);
    EXPECT_EQ(warm.resources.registers, cold.resources.registers);
  }
}

std::string cubin_from(const Nvrtc& library) {
  Nvrtc::Program program = nullptr;
  library.create_program(&program, "__global__ void clear(int* p) { *p = 0; }", "kernel.cu", 0, nullptr, nullptr);
  const char* option = "-arch=sm_80";
  EXPECT_EQ(library.compile(program, 1, &option), 0);
  std::size_t size = 0;
  library.cubin_size(program, &size);
  std::string cubin(size, '\0');
  library.cubin(program, cubin.data());
  library.destroy_program(&program);
  return cubin;
}

TEST_F(NvrtcTest, AFurtherInstanceIsSeparateAndGivesTheSameCode) {
  const Nvrtc& copy = nvrtc_instance(1);
  EXPECT_NE(copy.compile, nvrtc().compile);
  EXPECT_FALSE(std::filesystem::exists(copy.path));
  auto first = std::async(std::launch::async, [] { return cubin_from(nvrtc()); });
  const std::string second = cubin_from(copy);
  EXPECT_TRUE(second.starts_with("\177ELF") && second == first.get());
}

TEST_F(NvrtcTest, TheFirstInstanceStandsInWhereNoCopyCanBeMade) {
  const ScopedVariable missing("TMPDIR", (folder_.path() / "missing").string());
  EXPECT_EQ(nvrtc_instance(99).compile, nvrtc().compile);
}

TEST_F(NvrtcTest, LeavesTheProgramsSignalHandlersAlone) {
  struct sigaction own = {};
  own.sa_sigaction = [](int, siginfo_t*, void*) {};
  own.sa_flags = SA_SIGINFO;
  struct sigaction before = {};
  sigaction(SIGINT, &own, &before);
  const auto is_own = [&] {
    struct sigaction now = {};
    sigaction(SIGINT, nullptr, &now);
    return now.sa_sigaction == own.sa_sigaction && (now.sa_flags & (SA_SIGINFO | SA_RESTART)) == SA_SIGINFO;
  };
  auto compile = std::async(std::launch::async, [] { compile_cuda(counting_kernel(), "sm_80"); });
  bool kept = true;
  while (compile.wait_for(std::chrono::milliseconds(1)) != std::future_status::ready) kept = kept && is_own();
  compile.get();
  EXPECT_TRUE(kept && is_own());
  sigaction(SIGINT, &before, nullptr);
}

TEST_F(NvrtcTest, FindsSpills) {
  const KernelSource source = kernel_with(R"(
    u32 values[300];
    KACHEL_UNROLL
    for (int i = 0; i < 300; ++i) values[i] = reinterpret_cast<volatile u32*>(arguments.out)[thread];
    KACHEL_UNROLL
    for (int i = 0; i < 300; ++i) reinterpret_cast<volatile u32*>(arguments.out)[thread] = values[i];)");
  const KernelResources resources = compile_cuda(source, "sm_80").resources;
  EXPECT_GT(resources.spill_bytes, 0);
  EXPECT_GT(resources.stack_frame_bytes, 0);
}

TEST_F(NvrtcTest, FindsAPatchedWgmma) {
  const KernelSource source = kernel_with(R"(
    float sums[4] = {};
    arch::warpgroup_mma<WgmmaForm{8, Type::bf16}>(sums, u64(arguments.value), u64(arguments.value), true);
    arch::warpgroup_commit();
    write(bit_cast<u32>(sums[0]));  // with no fence and no wait)");
  EXPECT_THAT(compile_cuda(source, "sm_90a").resources.notes, testing::Contains(HasSubstr("(C751")));
}

TEST_F(NvrtcTest, ReportsTheLog) {
  EXPECT_THAT([] { compile_cuda(kernel_with("write(undeclared);"), "sm_80"); },
              throws_with<Error>("kernel probe", "sm_80", "undeclared"));
}

TEST_F(NvrtcTest, RefusesAnUnknownArchitecture) {
  for (const char* gpu_arch : {"", "gfx950", "compute_90", "sm_75", "sm_99", "sm_80 -G"}) {
    EXPECT_THAT([&] { compile_cuda(counting_kernel(), gpu_arch); },
                throws_with<BadCall>(std::string("'") + gpu_arch + "'", "sm_90a"));
  }
}

}  // namespace
}  // namespace kachel::detail::test
