// The part of HIP's interface that Kachel uses, declared here so that the library builds without ROCm.
#pragma once

#include <array>
#include <cstddef>

#include "runtime/gpu_handles.hpp"

namespace kachel::detail::hip {

using namespace gpu;
using gpu::Function;  // This hides the GEMM's struct of that name.

enum class Result : int { success = 0, no_device = 100, not_found = 500, capture_implicit = 906 };

/// hipDeviceProp_tR0600. Nothing else tells gfx942 from its siblings with certainty, and this layout cannot change:
/// another one gets a function of another name, as this did in ROCm 6.0.
struct alignas(8) DeviceProperties {
  std::array<char, 256> name;
  std::array<char, 132> unread_limits;
  int multiprocessors;  ///< compute units, or on RDNA their pairs, the work-group processors
  std::array<char, 768> unread_features;
  std::array<char, 256> arch_name;  ///< such as "gfx942:sramecc+:xnack-"
  std::array<char, 56> unread_rest;
};

static_assert(offsetof(DeviceProperties, multiprocessors) == 388 && offsetof(DeviceProperties, arch_name) == 1160 &&
              sizeof(DeviceProperties) == 1472);

/// Calls X(our name, the symbol, the parameters) for each function that returns a Result. All are in ROCm from 6.0 on.
#define KACHEL_HIP_FUNCTIONS(X)                                                                                       \
  X(device_count, hipGetDeviceCount, (int* count))                                                                    \
  X(runtime_version, hipRuntimeGetVersion, (int* version))                                                            \
  X(take_last_error, hipGetLastError, ())                                                                             \
  X(device_properties, hipGetDevicePropertiesR0600, (DeviceProperties * properties, int device))                      \
  X(current_device, hipGetDevice, (int* device))                                                                      \
  X(set_device, hipSetDevice, (int device))                                                                           \
  X(synchronize_device, hipDeviceSynchronize, ())                                                                     \
  X(load_module, hipModuleLoadData, (Module * module, const void* image))                                             \
  X(module_function, hipModuleGetFunction, (Function * function, Module module, const char* name))                    \
  X(launch, hipModuleLaunchKernel,                                                                                    \
    (Function function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x, unsigned block_y,        \
     unsigned block_z, unsigned shared_bytes, Stream stream, void** parameters, void** extra))                        \
  X(allocate, hipMalloc, (void** data, std::size_t bytes))                                                            \
  X(free, hipFree, (void* data))                                                                                      \
  X(fill, hipMemsetD8Async, (void* data, unsigned char value, std::size_t bytes, Stream stream))                      \
  X(upload, hipMemcpyHtoDAsync, (void* to, const void* from, std::size_t bytes, Stream stream))                       \
  X(download, hipMemcpyDtoHAsync, (void* to, const void* from, std::size_t bytes, Stream stream))                     \
  X(create_stream, hipStreamCreateWithFlags, (Stream * stream, unsigned flags))                                       \
  X(destroy_stream, hipStreamDestroy, (Stream stream))                                                                \
  X(synchronize_stream, hipStreamSynchronize, (Stream stream))                                                        \
  X(capture_status, hipStreamIsCapturing, (Stream stream, CaptureStatus * status))                                    \
  X(begin_capture, hipStreamBeginCapture, (Stream stream, CaptureMode mode))                                          \
  X(end_capture, hipStreamEndCapture, (Stream stream, Graph * graph))                                                 \
  X(exchange_capture_mode, hipThreadExchangeStreamCaptureMode, (CaptureMode * mode))                                  \
  X(instantiate_graph, hipGraphInstantiateWithFlags, (GraphExec * executable, Graph graph, unsigned long long flags)) \
  X(launch_graph, hipGraphLaunch, (GraphExec executable, Stream stream))                                              \
  X(destroy_graph, hipGraphDestroy, (Graph graph))                                                                    \
  X(destroy_graph_exec, hipGraphExecDestroy, (GraphExec executable))                                                  \
  X(create_event, hipEventCreateWithFlags, (Event * event, unsigned flags))                                           \
  X(destroy_event, hipEventDestroy, (Event event))                                                                    \
  X(record_event, hipEventRecord, (Event event, Stream stream))                                                       \
  X(elapsed_milliseconds, hipEventElapsedTime, (float* milliseconds, Event start, Event end))

struct Api {
  const char* (*error_name)(Result result) = nullptr;  ///< hipGetErrorName
// NOLINTNEXTLINE(bugprone-macro-parentheses): a declarator and its parameters
#define KACHEL_DECLARE(name, symbol, parameters) Result(*name) parameters = nullptr;
  KACHEL_HIP_FUNCTIONS(KACHEL_DECLARE)
#undef KACHEL_DECLARE
};

}  // namespace kachel::detail::hip
