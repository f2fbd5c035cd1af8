// The CUDA target against a mock of the driver: what it asks for, and the rules that it keeps.
#include <array>
#include <filesystem>

#include "base/dynamic_library.hpp"
#include "base/files.hpp"
#include "kachel/host/launch.hpp"
#include "library/mock.hpp"
#include "runtime/kernels.hpp"
#include "runtime/nvrtc.hpp"
#include "support/process.hpp"
#include "support/target.hpp"

namespace kachel::detail::test {
namespace {

using testing::ElementsAre;

/// Once a library that calls itself libcuda.so.1 is loaded, the loader gives that to whoever asks for the name.
MockDriver& load_mock() {
  DynamicLibrary library(KACHEL_MOCK_DRIVER);
  decltype(&kachel_mock_driver) state = nullptr;
  library.find("kachel_mock_driver", state);
  if (state == nullptr) throw Error(library.failure());
  return *state();
}

class CudaTarget : public testing::Test {
 protected:
  void SetUp() override { mock_ = {}; }

  void TearDown() override {
    EXPECT_THAT(mock_.context_stack, ElementsAre());
    EXPECT_EQ(mock_.capture_mode, CU_STREAM_CAPTURE_MODE_GLOBAL);
    EXPECT_FALSE(mock_.capture_broken);
    EXPECT_EQ(mock_.live_objects, 0);
  }

  MockDriver& mock_ = load_mock();
  int stream_object_ = 0;
  CUstream stream_ = reinterpret_cast<CUstream>(&stream_object_);
};

class CudaKernel : public CudaTarget {
 protected:
  void SetUp() override {
    CudaTarget::SetUp();
    if (!has_nvrtc()) GTEST_SKIP() << "there is no NVRTC";
  }
};

TEST_F(CudaTarget, ReadsTheHardware) {
  const Target& target = find_target("auto");
  const Hardware& hardware = target.hardware();
  EXPECT_EQ(target.name(), "cuda:0");
  EXPECT_EQ(hardware.name, "Mock GPU");
  EXPECT_EQ(hardware.arch, Arch::sm90);
  EXPECT_EQ(hardware.shared_bytes_per_block, 227 * 1024);
  EXPECT_EQ(hardware.shared_bytes_per_sm, 228 * 1024);
  EXPECT_EQ(hardware.l2_bytes, 50 << 20);
  EXPECT_DOUBLE_EQ(hardware.bytes_per_second, 3352.32e9);
  EXPECT_DOUBLE_EQ(hardware.clock_hertz, 1.98e9);
  EXPECT_THAT(hardware.resident_clusters[0], ElementsAre(36, 24, 16, 12, 12, 8, 8));
  EXPECT_EQ(hardware.slots(7, 1), 56);
  EXPECT_EQ(hardware.slots(7, 4), 280);  // what one block an SM leaves of a GPC is not lost four times
}

TEST_F(CudaTarget, TellsGpusApart) {
  EXPECT_EQ(&find_target("cuda:1"), &target_for(Device::cuda(1)));
  EXPECT_EQ(find_target("cuda:1").hardware().arch, Arch::sm80);
  EXPECT_EQ(find_target("cuda:1").hardware().slots(1, 2), 144);
  EXPECT_EQ(find_target("cuda:1").hardware().slots(2, 2), 0);
  EXPECT_THAT([] { find_target("cuda:2"); }, throws_with<Unavailable>("7.5", "8.0"));
  EXPECT_THAT([] { find_target("cuda:4"); }, throws_with<Unavailable>("cuda:4", "cuda:3"));
}

TEST_F(CudaTarget, EstimatesClustersIfTheDriverCannotCompilePtx) {
  for (int size = 2; size <= 8; ++size) {
    EXPECT_THAT(find_target("cuda:3").hardware().slots(size, 1), testing::AllOf(testing::Gt(48), testing::Le(72)));
  }
}

TEST_F(CudaTarget, CountsNoDeviceAsNoGpu) {
  in_new_process([&] {
    mock_.gpus.clear();
    EXPECT_THAT([] { find_target("cuda"); }, throws_with<Unavailable>("no GPU", "the mock refuses"));
  });
}

TEST(CudaStub, HasEveryFunctionAndCountsAsNoGpu) {
  if (!std::filesystem::exists(KACHEL_STUB_DRIVER)) GTEST_SKIP() << "the toolkit has no stub library";
  in_new_process([] {
    ASSERT_TRUE(DynamicLibrary(KACHEL_STUB_DRIVER).is_open());
    EXPECT_THAT([] { find_target("cuda"); }, throws_with<Unavailable>("no GPU", "the toolkit's stub"));
  });
}

TEST_F(CudaTarget, LooksInAddedFoldersForAnNvrtcThatSuitsTheDriver) {
  if (!std::filesystem::exists(KACHEL_NVRTC_13)) GTEST_SKIP() << "the toolkit has no NVRTC 13";
  if (DynamicLibrary("libnvrtc.so.12").is_open()) GTEST_SKIP() << "a real NVRTC 12 would be found first";
  in_new_process([&] {
    mock_.version = 12080;
    const ScopedVariable unset("KACHEL_NVRTC", std::nullopt);
    const TemporaryFolder folder;
    std::filesystem::create_symlink(KACHEL_NVRTC_13, folder.path() / "libnvrtc.so.12");
    add_nvrtc_folder(folder.path());
    EXPECT_EQ(nvrtc().path, folder.path() / "libnvrtc.so.12");
  });
}

TEST_F(CudaTarget, CopiesAndFrees) {
  Target& target = find_target("cuda");
  const DeviceArray<std::uint8_t> array(target, {1, 2, 3});
  const DeviceArray<int> empty(target, 0);
  target.fill(array.data() + 1, 7, 1, nullptr);
  EXPECT_THAT(array.download(), ElementsAre(1, 7, 3));
  EXPECT_EQ(mock_.live_objects, 2);
}

TEST_F(CudaTarget, EncodesTensorMaps) {
  Target& target = find_target("cuda");
  TensorMapSpec spec = {.data = &stream_object_,
                        .element_bytes = 2,
                        .rank = 3,
                        .extents = {100, 200, 3},
                        .stride_bytes = {208, 41600},
                        .box = {64, 8, 1},
                        .swizzle_bytes = 128};
  EXPECT_EQ(target.make_tensor_map(spec).opaque[15], reinterpret_cast<std::uintptr_t>(spec.data));
  EXPECT_THAT(mock_.tensor_map_call,
              ElementsAre(CU_TENSOR_MAP_DATA_TYPE_UINT16, 3, 100, 200, 3, 208, 41600, 64, 8, 1, 1, 1, 1,
                          CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                          CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE));
  TensorMapSpec of_patches = spec;
  of_patches.im2col = {.lower = {2}, .upper = {1}, .strides = {3}, .exists = true};
  target.make_tensor_map(of_patches);
  EXPECT_THAT(mock_.tensor_map_call, ElementsAre(64, 8, 2, 1, 1, 3, 1));
  const auto make = [&] { target.make_tensor_map(spec); };
  spec.stride_bytes[0] = 200;
  EXPECT_THAT(make, throws_with<Error>("strides [200, 41600]"));
  spec.swizzle_bytes = 16;
  EXPECT_THAT(make, throws_with<Error>("swizzle_bytes is 16"));
  spec.rank = 6;
  EXPECT_THAT(make, throws_with<Error>("rank is 6"));
}

TEST_F(CudaTarget, TimesByTheMedianAfterWarmingUp) {
  mock_.replay_milliseconds = {90, 90, 90, 1, 1, 1, 1, 1, 1, 1, 2, 50};
  Target& target = find_target("cuda");
  EXPECT_DOUBLE_EQ(target.time_graph([&](Stream stream) { EXPECT_TRUE(target.is_capturing(stream)); }), 2e-3);
}

TEST_F(CudaTarget, EndsItsCaptureIfTheWorkThrows) {
  EXPECT_THROW(find_target("cuda").time_graph([](Stream) { throw BadCall("no"); }), BadCall);
  EXPECT_EQ(mock_.capturing, nullptr);
}

TEST_F(CudaTarget, RefusesToWaitForACapturingStream) {
  mock_.capturing = stream_;
  int value = 0;
  EXPECT_THAT([&] { find_target("cuda").download(&value, &stream_object_, sizeof value, stream_); },
              throws_with<BadCall>("before the capture"));
}

TEST_F(CudaKernel, LoadsAllocatesAndFreesDuringACapture) {
  mock_.capturing = stream_;
  Target& target = find_target("cuda");
  target.kernel(kernel_with("write(1);"));
  const int value = 1;
  target.upload(target.allocate(sizeof value).get(), &value, sizeof value, nullptr);
  EXPECT_EQ(mock_.cubin_start, "\177ELF");
  EXPECT_EQ(mock_.max_dynamic_shared_bytes, MockDriver::kSharedBytes - 16);
}

TEST_F(CudaKernel, PassesTheLaunchOn) {
  const Arguments arguments;
  const Kernel& kernel = find_target("cuda").kernel(counting_kernel());
  kernel.launch({.blocks = 12,
                 .threads = 384,
                 .cluster = 4,
                 .shared_bytes = 100000,
                 .overlap = true,
                 .stream = stream_,
                 .arguments = &arguments});
  const CUlaunchConfig& seen = mock_.launch;
  EXPECT_THAT((std::array{seen.gridDimX, seen.gridDimY, seen.gridDimZ, seen.blockDimX, seen.blockDimY, seen.blockDimZ,
                          seen.sharedMemBytes}),
              ElementsAre(12, 1, 1, 384, 1, 1, 100000));
  EXPECT_EQ(seen.hStream, stream_);
  EXPECT_EQ(mock_.launch_arguments, &arguments);
  ASSERT_EQ(mock_.launch_attributes.size(), 2);
  const auto cluster = mock_.launch_attributes[0].value.clusterDim;
  EXPECT_EQ(mock_.launch_attributes[0].id, CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION);
  EXPECT_THAT((std::array{cluster.x, cluster.y, cluster.z}), ElementsAre(4, 1, 1));
  EXPECT_EQ(mock_.launch_attributes[1].id, CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);
  EXPECT_EQ(mock_.launch_attributes[1].value.programmaticStreamSerializationAllowed, 1);

  kernel.launch({.threads = 32, .arguments = &arguments});
  EXPECT_TRUE(mock_.launch_attributes.empty());
}

TEST_F(CudaKernel, RunsInItsOwnContextAndDoesNotOverlapBeforeHopper) {
  const Arguments arguments;
  const Kernel& kernel = find_target("cuda:1").kernel(kernel_with("static_assert(__CUDA_ARCH__ == 890);"));
  find_target("cuda:0").time_graph([&](Stream) {
    const std::vector<CUcontext> before = mock_.context_stack;
    kernel.launch({.threads = 32, .overlap = true, .arguments = &arguments});
    EXPECT_EQ(mock_.context_stack, before);
  });
  EXPECT_EQ(mock_.launch_device, 1);
  EXPECT_TRUE(mock_.launch_attributes.empty());
}

TEST_F(CudaTarget, ALinkedKernelOverlapsOnlyIfItsCodeCanWait) {
  const auto find_function = []() -> void* {
    EXPECT_EQ(load_mock().context_stack.size(), 1);
    return &load_mock();
  };
  const LinkedKernel kernel{.constants = {.threads = 96}, .find_cuda_function = find_function};
  const LaunchOptions options{.blocks = 5, .shared_bytes = 100000, .stream = stream_, .overlap = true};
  launch_linked(kernel, Device::cuda(0), options, &stream_object_);
  const CUlaunchConfig& seen = mock_.launch;
  EXPECT_THAT((std::array{seen.gridDimX, seen.blockDimX, seen.sharedMemBytes}), ElementsAre(5, 96, 100000));
  EXPECT_GE(mock_.max_dynamic_shared_bytes, 100000);
  EXPECT_EQ(seen.hStream, stream_);
  EXPECT_EQ(mock_.launch_arguments, &stream_object_);
  EXPECT_EQ(mock_.launch_attributes.size(), 1);

  mock_.ptx_version = 80;
  launch_linked(kernel, Device::cuda(0), options, &stream_object_);
  EXPECT_TRUE(mock_.launch_attributes.empty());
}

TEST_F(CudaKernel, ExplainsFailures) {
  Target& target = find_target("cuda");
  const Kernel& kernel = target.kernel(counting_kernel());
  EXPECT_THAT([&] { kernel.launch({.threads = 2048}); },
              throws_with<Error>("probe", "2048 threads", "CUDA_ERROR_MOCK"));
  EXPECT_THAT([&] { kernel.launch({.blocks = (1LL << 32) + 1, .threads = 32}); },
              throws_with<Error>("4294967297 blocks"));
  EXPECT_THAT([&] { target.kernel({"other", counting_kernel().text}); }, throws_with<Error>("no kernel other"));
  mock_.cubin_result = CUDA_ERROR_INVALID_IMAGE;
  mock_.version = 1000 * (nvrtc().major - 1);
  EXPECT_THAT([&] { target.kernel(kernel_with("write(2);")); }, throws_with<Unavailable>("too new", "KACHEL_NVRTC"));
}

}  // namespace
}  // namespace kachel::detail::test
