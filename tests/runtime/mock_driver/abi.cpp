// Holds Kachel's own declarations of the driver's and NVRTC's interfaces against NVIDIA's. It fails by not compiling.
#include <cuda.h>
#include <nvrtc.h>

#include <cstddef>
#include <type_traits>

#include "kachel/core/hardware.hpp"
#include "runtime/cuda_api.hpp"
#include "runtime/nvrtc_library.hpp"

namespace kachel::detail::cuda {
namespace {

template <class Ours, class Theirs>
constexpr bool same_value(Ours ours, Theirs theirs) {
  return sizeof(Ours) == sizeof(Theirs) && static_cast<long>(ours) == static_cast<long>(theirs);
}

static_assert(same_value(Result::success, CUDA_SUCCESS));
static_assert(same_value(Result::stub_library, CUDA_ERROR_STUB_LIBRARY));
static_assert(same_value(Result::not_found, CUDA_ERROR_NOT_FOUND));
static_assert(same_value(Result::capture_implicit, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT));
static_assert(same_value(DeviceAttribute::clock_kilohertz, CU_DEVICE_ATTRIBUTE_CLOCK_RATE));
static_assert(same_value(DeviceAttribute::sm_count, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT));
static_assert(same_value(DeviceAttribute::memory_clock_kilohertz, CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE));
static_assert(same_value(DeviceAttribute::memory_bus_bits, CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH));
static_assert(same_value(DeviceAttribute::l2_bytes, CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE));
static_assert(same_value(DeviceAttribute::capability_major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR));
static_assert(same_value(DeviceAttribute::capability_minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR));
static_assert(same_value(DeviceAttribute::shared_bytes_per_sm,
                         CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR));
static_assert(same_value(DeviceAttribute::shared_bytes_per_block,
                         CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN));
static_assert(same_value(FunctionAttribute::static_shared_bytes, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES));
static_assert(same_value(FunctionAttribute::ptx_version, CU_FUNC_ATTRIBUTE_PTX_VERSION));
static_assert(same_value(FunctionAttribute::max_dynamic_shared_bytes, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES));
static_assert(same_value(LaunchAttributeId::ignored, CU_LAUNCH_ATTRIBUTE_IGNORE));
static_assert(same_value(LaunchAttributeId::cluster_dimension, CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION));
static_assert(same_value(LaunchAttributeId::programmatic_stream_serialization,
                         CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION));
static_assert(same_value(CaptureMode::global, CU_STREAM_CAPTURE_MODE_GLOBAL));
static_assert(same_value(CaptureMode::per_thread, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
static_assert(same_value(CaptureMode::relaxed, CU_STREAM_CAPTURE_MODE_RELAXED));
static_assert(same_value(CaptureStatus::none, CU_STREAM_CAPTURE_STATUS_NONE));
static_assert(same_value(ElementType::uint8, CU_TENSOR_MAP_DATA_TYPE_UINT8));
static_assert(same_value(ElementType::uint16, CU_TENSOR_MAP_DATA_TYPE_UINT16));
static_assert(same_value(ElementType::uint32, CU_TENSOR_MAP_DATA_TYPE_UINT32));
static_assert(same_value(Interleave::none, CU_TENSOR_MAP_INTERLEAVE_NONE));
static_assert(same_value(Swizzle::none, CU_TENSOR_MAP_SWIZZLE_NONE));
static_assert(same_value(Swizzle::bytes32, CU_TENSOR_MAP_SWIZZLE_32B));
static_assert(same_value(Swizzle::bytes64, CU_TENSOR_MAP_SWIZZLE_64B));
static_assert(same_value(Swizzle::bytes128, CU_TENSOR_MAP_SWIZZLE_128B));
static_assert(same_value(L2Promotion::bytes128, CU_TENSOR_MAP_L2_PROMOTION_L2_128B));
static_assert(same_value(OutOfBoundsFill::zeros, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE));
static_assert(same_value(kNonBlockingStream, CU_STREAM_NON_BLOCKING));
static_assert(same_value(Nvrtc::kInvalidOption, NVRTC_ERROR_INVALID_OPTION));

static_assert(sizeof(TensorMap) == sizeof(CUtensorMap));
static_assert(sizeof(LaunchAttribute) == sizeof(CUlaunchAttribute));
static_assert(alignof(LaunchAttribute) == alignof(CUlaunchAttribute));
static_assert(offsetof(LaunchAttribute, value) == offsetof(CUlaunchAttribute, value));
static_assert(sizeof(LaunchConfig) == sizeof(CUlaunchConfig));
static_assert(offsetof(LaunchConfig, grid) == offsetof(CUlaunchConfig, gridDimX));
static_assert(offsetof(LaunchConfig, block) == offsetof(CUlaunchConfig, blockDimX));
static_assert(offsetof(LaunchConfig, shared_bytes) == offsetof(CUlaunchConfig, sharedMemBytes));
static_assert(offsetof(LaunchConfig, stream) == offsetof(CUlaunchConfig, hStream));
static_assert(offsetof(LaunchConfig, attributes) == offsetof(CUlaunchConfig, attrs));
static_assert(offsetof(LaunchConfig, attribute_count) == offsetof(CUlaunchConfig, numAttrs));

/// Handles differ in name, but a pointer to a number must point to one of the same size.
template <class Ours, class Theirs>
constexpr bool passed_alike() {
  if constexpr (std::is_pointer_v<Ours> && std::is_pointer_v<Theirs>) {
    using OurTarget = std::remove_pointer_t<Ours>;
    using TheirTarget = std::remove_pointer_t<Theirs>;
    if constexpr (std::is_scalar_v<OurTarget> && std::is_scalar_v<TheirTarget>)
      return passed_alike<OurTarget, TheirTarget>();
    return std::is_scalar_v<OurTarget> == std::is_scalar_v<TheirTarget>;
  }
  return std::is_pointer_v<Ours> == std::is_pointer_v<Theirs> &&
         std::is_floating_point_v<Ours> == std::is_floating_point_v<Theirs> &&
         sizeof(Ours) == sizeof(Theirs);  // NOLINT(bugprone-sizeof-expression)
}

template <class OurResult, class... Ours, class TheirResult, class... Theirs>
constexpr bool called_alike(OurResult (* /*ours*/)(Ours...), TheirResult (* /*theirs*/)(Theirs...)) {
  return (passed_alike<OurResult, TheirResult>() && ... && passed_alike<Ours, Theirs>());
}

#define KACHEL_COMPARE(name, symbol, parameters) static_assert(called_alike(Api{}.name, symbol));
KACHEL_CUDA_FUNCTIONS(KACHEL_COMPARE)

static_assert(called_alike(decltype(Nvrtc::error_text){}, nvrtcGetErrorString));
static_assert(called_alike(decltype(Nvrtc::version){}, nvrtcVersion));
static_assert(called_alike(decltype(Nvrtc::create_program){}, nvrtcCreateProgram));
static_assert(called_alike(decltype(Nvrtc::destroy_program){}, nvrtcDestroyProgram));
static_assert(called_alike(decltype(Nvrtc::compile){}, nvrtcCompileProgram));
static_assert(called_alike(decltype(Nvrtc::log_size){}, nvrtcGetProgramLogSize));
static_assert(called_alike(decltype(Nvrtc::log){}, nvrtcGetProgramLog));
static_assert(called_alike(decltype(Nvrtc::cubin_size){}, nvrtcGetCUBINSize));
static_assert(called_alike(decltype(Nvrtc::cubin){}, nvrtcGetCUBIN));

}  // namespace
}  // namespace kachel::detail::cuda
