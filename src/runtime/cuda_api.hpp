// The part of the CUDA driver's interface that Kachel uses, declared here so that the library builds without the
// toolkit. The tests in tests/runtime/mock_driver hold it against cuda.h.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "runtime/gpu_handles.hpp"

namespace kachel::detail::cuda {

using namespace gpu;
using gpu::Function;  // This hides the GEMM's struct of that name.

enum class Result : int { success = 0, stub_library = 34, not_found = 500, capture_implicit = 906 };

enum class DeviceAttribute : int {
  clock_kilohertz = 13,
  sm_count = 16,
  memory_clock_kilohertz = 36,
  memory_bus_bits = 37,
  l2_bytes = 38,
  capability_major = 75,
  capability_minor = 76,
  shared_bytes_per_sm = 81,
  shared_bytes_per_block = 97,
};

enum class FunctionAttribute : int { static_shared_bytes = 1, ptx_version = 5, max_dynamic_shared_bytes = 8 };
enum class LaunchAttributeId : int { ignored = 0, cluster_dimension = 4, programmatic_stream_serialization = 6 };
enum class ElementType : int { uint8 = 0, uint16 = 1, uint32 = 2 };
enum class Interleave : int { none = 0 };
enum class Swizzle : int { none = 0, bytes32 = 1, bytes64 = 2, bytes128 = 3 };
enum class L2Promotion : int { bytes128 = 2 };
enum class OutOfBoundsFill : int { zeros = 0 };

using Context = struct OpaqueContext*;
using Address = unsigned long long;

struct LaunchAttribute {
  LaunchAttributeId id = {};
  alignas(8) std::array<unsigned, 16> value = {};  ///< a union, whose members here are one or three integers
};

struct LaunchConfig {
  std::array<unsigned, 3> grid = {1, 1, 1};
  std::array<unsigned, 3> block = {1, 1, 1};
  unsigned shared_bytes = 0;
  Stream stream = nullptr;
  LaunchAttribute* attributes = nullptr;
  unsigned attribute_count = 0;
};

/// Calls X(our name, the symbol, the parameters) for each function. All are in every driver from CUDA 12.0 on. Where a
/// symbol ends in _v2, the one without is an older function with other parameters or another meaning.
#define KACHEL_CUDA_FUNCTIONS(X)                                                                                     \
  X(init, cuInit, (unsigned flags))                                                                                  \
  X(driver_version, cuDriverGetVersion, (int* version))                                                              \
  X(error_name, cuGetErrorName, (Result result, const char** name))                                                  \
  X(error_text, cuGetErrorString, (Result result, const char** text))                                                \
  X(device_count, cuDeviceGetCount, (int* count))                                                                    \
  X(device_at, cuDeviceGet, (int* device, int index))                                                                \
  X(device_name, cuDeviceGetName, (char* name, int size, int device))                                                \
  X(device_attribute, cuDeviceGetAttribute, (int* value, DeviceAttribute attribute, int device))                     \
  X(retain_primary_context, cuDevicePrimaryCtxRetain, (Context * context, int device))                               \
  X(current_context, cuCtxGetCurrent, (Context * context))                                                           \
  X(push_context, cuCtxPushCurrent_v2, (Context context))                                                            \
  X(pop_context, cuCtxPopCurrent_v2, (Context * context))                                                            \
  X(synchronize_context, cuCtxSynchronize, ())                                                                       \
  X(load_module, cuModuleLoadData, (Module * module, const void* image))                                             \
  X(module_function, cuModuleGetFunction, (Function * function, Module module, const char* name))                    \
  X(function_attribute, cuFuncGetAttribute, (int* value, FunctionAttribute attribute, Function function))            \
  X(set_function_attribute, cuFuncSetAttribute, (Function function, FunctionAttribute attribute, int value))         \
  X(max_active_clusters, cuOccupancyMaxActiveClusters, (int* count, Function function, const LaunchConfig* config))  \
  X(launch, cuLaunchKernelEx, (const LaunchConfig* config, Function function, void** parameters, void** extra))      \
  X(allocate, cuMemAlloc_v2, (Address * address, std::size_t bytes))                                                 \
  X(free, cuMemFree_v2, (Address address))                                                                           \
  X(fill, cuMemsetD8Async, (Address address, unsigned char value, std::size_t bytes, Stream stream))                 \
  X(upload, cuMemcpyHtoDAsync_v2, (Address to, const void* from, std::size_t bytes, Stream stream))                  \
  X(download, cuMemcpyDtoHAsync_v2, (void* to, Address from, std::size_t bytes, Stream stream))                      \
  X(create_stream, cuStreamCreate, (Stream * stream, unsigned flags))                                                \
  X(destroy_stream, cuStreamDestroy_v2, (Stream stream))                                                             \
  X(synchronize_stream, cuStreamSynchronize, (Stream stream))                                                        \
  X(capture_status, cuStreamIsCapturing, (Stream stream, CaptureStatus * status))                                    \
  X(begin_capture, cuStreamBeginCapture_v2, (Stream stream, CaptureMode mode))                                       \
  X(end_capture, cuStreamEndCapture, (Stream stream, Graph * graph))                                                 \
  X(exchange_capture_mode, cuThreadExchangeStreamCaptureMode, (CaptureMode * mode))                                  \
  X(instantiate_graph, cuGraphInstantiateWithFlags, (GraphExec * executable, Graph graph, unsigned long long flags)) \
  X(launch_graph, cuGraphLaunch, (GraphExec executable, Stream stream))                                              \
  X(destroy_graph, cuGraphDestroy, (Graph graph))                                                                    \
  X(destroy_graph_exec, cuGraphExecDestroy, (GraphExec executable))                                                  \
  X(create_event, cuEventCreate, (Event * event, unsigned flags))                                                    \
  X(destroy_event, cuEventDestroy_v2, (Event event))                                                                 \
  X(record_event, cuEventRecord, (Event event, Stream stream))                                                       \
  X(elapsed_milliseconds, cuEventElapsedTime, (float* milliseconds, Event start, Event end))                         \
  X(encode_tensor_map, cuTensorMapEncodeTiled,                                                                       \
    (void* map, ElementType type, std::uint32_t rank, void* data, const std::uint64_t* extents,                      \
     const std::uint64_t* stride_bytes, const std::uint32_t* box, const std::uint32_t* element_strides,              \
     Interleave interleave, Swizzle swizzle, L2Promotion promotion, OutOfBoundsFill fill))                           \
  X(encode_im2col_map, cuTensorMapEncodeIm2col,                                                                      \
    (void* map, ElementType type, std::uint32_t rank, void* data, const std::uint64_t* extents,                      \
     const std::uint64_t* stride_bytes, const int* lower, const int* upper, std::uint32_t channels,                  \
     std::uint32_t pixels, const std::uint32_t* element_strides, Interleave interleave, Swizzle swizzle,             \
     L2Promotion promotion, OutOfBoundsFill fill))

struct Api {
// NOLINTNEXTLINE(bugprone-macro-parentheses): a declarator and its parameters
#define KACHEL_DECLARE(name, symbol, parameters) Result(*name) parameters = nullptr;
  KACHEL_CUDA_FUNCTIONS(KACHEL_DECLARE)
#undef KACHEL_DECLARE
};

}  // namespace kachel::detail::cuda
