// The hip target against a mock of HIP's runtime: what it asks for, and the rules that it keeps.
#include <array>

#include "base/dynamic_library.hpp"
#include "library/mock.hpp"
#include "runtime/kernels.hpp"
#include "support/process.hpp"

namespace kachel::detail::test {
namespace {

using testing::ElementsAre;

/// It calls itself libamdhip64.so.6, and the target takes a copy that is loaded before any that is installed.
MockHip& load_mock(const char* path) {
  DynamicLibrary library(path);
  decltype(&kachel_mock_hip) state = nullptr;
  library.find("kachel_mock_hip", state);
  if (state == nullptr) throw Error(library.failure());
  return *state();
}

class HipTarget : public testing::Test {
 protected:
  void SetUp() override { mock_ = {}; }

  void TearDown() override {
    EXPECT_EQ(mock_.device, 0);
    EXPECT_EQ(mock_.last_error, 0);
    EXPECT_EQ(mock_.capture_mode, 0);
    EXPECT_FALSE(mock_.capture_broken);
    EXPECT_EQ(mock_.live_objects, 0);
  }

  ScopedVariable no_nvidia_{"CUDA_VISIBLE_DEVICES", "-1"};
  ScopedVariable no_setting_{"KACHEL_HIP_LIBRARY", std::nullopt};
  MockHip& mock_ = load_mock(KACHEL_MOCK_HIP);
  int stream_object_ = 0;
  Stream stream_ = &stream_object_;
};

class HipKernel : public HipTarget {
 protected:
  void SetUp() override {
    HipTarget::SetUp();
    if (!has_hip_compiler()) GTEST_SKIP() << "there is no clang for AMD's GPUs";
  }
};

TEST_F(HipTarget, ReadsTheHardware) {
  const Target& target = find_target("auto");
  EXPECT_EQ(target.name(), "hip:0");
  EXPECT_EQ(target.device(), Device::hip());
  EXPECT_EQ(target.hardware().name, "Mock Instinct");
  EXPECT_EQ(target.hardware().arch, Arch::gfx942);
  EXPECT_EQ(target.hardware().sm_count, 228);
  EXPECT_EQ(target.hardware().shared_bytes_per_block, 64 * 1024);
  EXPECT_EQ(target.hardware().slots(1, 1), 228);
  EXPECT_EQ(target.hardware().slots(2, 1), 0);
}

TEST_F(HipTarget, TellsGpusApart) {
  EXPECT_EQ(&find_target("hip:1"), &target_for(Device::hip(1)));
  EXPECT_EQ(find_target("hip:1").hardware().arch, Arch::gfx1201);
  EXPECT_EQ(find_target("hip:2").hardware().name, "gfx950");
  EXPECT_THAT([] { find_target("hip:3"); }, throws_with<Unavailable>("hip:3 (Mock APU) is a gfx1036", "gfx950"));
  EXPECT_THAT([] { find_target("hip:4"); }, throws_with<Unavailable>("hip:4", "last one is hip:3"));
}

TEST_F(HipTarget, CopiesAndFills) {
  Target& target = find_target("hip:1");
  const auto memory = target.allocate(4);
  std::array<std::uint8_t, 4> bytes = {1, 2, 3, 4};
  target.upload(memory.get(), bytes.data(), 4, stream_);
  target.fill(memory.get(), 9, 2, stream_);
  target.download(bytes.data(), memory.get(), 4, stream_);
  EXPECT_THAT(bytes, ElementsAre(9, 9, 3, 4));
  EXPECT_THAT([&] { target.allocate(std::size_t{1} << 40); }, throws_with<Error>("allocate", "hip:1", "error 2"));
}

TEST_F(HipTarget, RefusesToWaitForACapturingStream) {
  Target& target = find_target("hip");
  EXPECT_FALSE(target.is_capturing(stream_));
  mock_.capturing = stream_;
  EXPECT_TRUE(target.is_capturing(nullptr));
  int value = 0;
  EXPECT_THAT([&] { target.download(&value, &stream_object_, sizeof value, stream_); },
              throws_with<BadCall>("before the capture"));
}

TEST_F(HipTarget, TimesTheMedianReplay) {
  mock_.replay_milliseconds = {64, 8, 2, 4};
  Target& target = find_target("hip:1");
  const auto enqueue = [&](Stream stream) { EXPECT_TRUE(target.is_capturing(stream)); };
  EXPECT_DOUBLE_EQ(target.time_graph(enqueue, {.warm_up = 1, .timed = 3}), 4e-3);
  EXPECT_THROW(target.time_graph([](Stream) { throw BadCall("no"); }), BadCall);
  EXPECT_EQ(mock_.capturing, nullptr);
}

TEST_F(HipKernel, LoadsAllocatesAndFreesDuringACapture) {
  mock_.capturing = stream_;
  Target& target = find_target("hip:2");
  target.kernel(counting_kernel());
  EXPECT_NE(target.allocate(0), nullptr);
  const std::string compiled = compile_hip(counting_kernel(), Arch::gfx950).binary;
  EXPECT_TRUE(std::string_view(mock_.code_object, compiled.size()) == compiled);
}

TEST_F(HipKernel, PassesTheLaunchOn) {
  const Arguments arguments;
  const Kernel& kernel = find_target("hip:1").kernel(counting_kernel());
  Launch launch = {.blocks = 12, .threads = 128, .shared_bytes = 40000, .stream = stream_, .arguments = &arguments};
  kernel.launch(launch);
  EXPECT_EQ(mock_.launch.device, 1);
  EXPECT_THAT(mock_.launch.sizes, ElementsAre(12, 1, 1, 128, 1, 1, 40000));
  EXPECT_EQ(mock_.launch.stream, stream_);
  EXPECT_EQ(mock_.launch.arguments, &arguments);

  const auto run = [&] { kernel.launch(launch); };
  launch.shared_bytes = 1 << 20;
  EXPECT_THAT(run, throws_with<Error>("launch probe", "1048576 bytes", "hipErrorOfTheMock"));
  launch.cluster = 2;
  EXPECT_THAT(run, throws_with<Error>("clusters of 2"));
  launch.blocks = 1 << 25;
  EXPECT_THAT(run, throws_with<Error>("33554432 blocks", "33554431"));
}

TEST_F(HipKernel, NamesAKernelThatTheSourceLacks) {
  EXPECT_THAT([] { find_target("hip").kernel({"absent", counting_kernel().text}); },
              throws_with<Error>("KACHEL_EXPORT_KERNEL(absent"));
}

void expect_no_gpu(const char* library, const std::string& reason) {
  const ScopedVariable setting("KACHEL_HIP_LIBRARY", library);
  EXPECT_THAT([] { find_target("hip"); }, throws_with<Unavailable>("no AMD GPU", reason, "ROCm 6 or later"));
}

TEST(MissingHip, SaysThatThereIsNoLibrary) {
  in_new_process([] { expect_no_gpu("/missing/libamdhip64.so", "does not load (/missing/libamdhip64.so"); });
}

TEST(MissingHip, SaysThatALibraryIsAnother) {
  in_new_process([] { expect_no_gpu("libm.so.6", "libm.so.6 is not HIP's runtime"); });
}

TEST(MissingHip, SaysThatTheLibraryIsTooOld) {
  in_new_process([] { expect_no_gpu(KACHEL_MOCK_ROCM_5, "too old (it has no function hipGetDevicePropertiesR0600)"); });
}

TEST(MissingHip, SaysThatThereIsNoDeviceEvenIfTheLibraryIsOld) {
  in_new_process([] {
    load_mock(KACHEL_MOCK_ROCM_5).gpus.clear();
    expect_no_gpu(KACHEL_MOCK_ROCM_5, "is installed, but finds no device");
    const ScopedVariable no_nvidia("CUDA_VISIBLE_DEVICES", "-1");
    EXPECT_THAT(stderr_of([] { find_target("auto"); }), testing::ContainsRegex("simulator .*no GPU.*finds no device"));
  });
}

}  // namespace
}  // namespace kachel::detail::test
