// A mock of libcuda.so.1 for one thread. It is written against cuda.h, so it exports the symbols that NVIDIA's own
// macros choose. It runs no kernel, but keeps the driver's rules about contexts and captures.
#include "mock.hpp"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string_view>
#include <utility>

using kachel::detail::test::MockDriver;

// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name): NVIDIA's names

struct CUctx_st {
  int device = 0;
};

struct CUevent_st {
  float milliseconds = 0;
};

struct CUstream_st {};
struct CUgraph_st {};
struct CUgraphExec_st {};

namespace {

MockDriver mock;
std::map<int, CUctx_st> contexts;
float clock_milliseconds = 0;

CUresult in_context() { return mock.context_stack.empty() ? CUDA_ERROR_INVALID_CONTEXT : CUDA_SUCCESS; }

CUresult break_capture() {
  if (mock.capturing == nullptr) return in_context();
  mock.capture_broken = true;
  return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
}

/// For a call that a graph's replay would not repeat.
CUresult unsafe_call() { return mock.capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED ? in_context() : break_capture(); }

template <class Value, class From>
CUresult give(Value* out, From value, CUresult result = CUDA_SUCCESS) {
  *out = value;
  return result;
}

template <class Object>
CUresult create(Object** out) {
  ++mock.live_objects;
  return give(out, new Object, in_context());
}

template <class Object>
CUresult destroy(Object* object) {
  --mock.live_objects;
  delete object;
  return in_context();
}

}  // namespace

MockDriver* kachel_mock_driver() { return &mock; }

CUresult cuInit(unsigned /*flags*/) { return mock.gpus.empty() ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) { return give(version, mock.version); }
CUresult cuGetErrorName(CUresult /*result*/, const char** name) { return give(name, "CUDA_ERROR_MOCK"); }
CUresult cuGetErrorString(CUresult /*result*/, const char** text) { return give(text, "the mock refuses"); }
CUresult cuDeviceGetCount(int* count) { return give(count, static_cast<int>(mock.gpus.size())); }
CUresult cuDeviceGet(CUdevice* device, int index) { return give(device, index); }

CUresult cuDeviceGetName(char* name, int size, CUdevice /*device*/) {
  std::strncpy(name, "Mock GPU", size);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return give(value, mock.gpus.at(device).major);
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return give(value, mock.gpus.at(device).minor);
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return give(value, MockDriver::kGpcs * MockDriver::kSmsPerGpc);
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return give(value, MockDriver::kSharedBytes);
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: return give(value, MockDriver::kSharedBytes + 1024);
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: return give(value, 50 << 20);
    case CU_DEVICE_ATTRIBUTE_CLOCK_RATE: return give(value, 1980000);
    case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE: return give(value, 2619000);
    case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH: return give(value, 5120);
    default: return CUDA_ERROR_INVALID_VALUE;
  }
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return give(context, &(contexts[device] = {device}));
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  return give(context, mock.context_stack.empty() ? nullptr : mock.context_stack.back());
}

CUresult cuCtxPushCurrent(CUcontext context) {
  mock.context_stack.push_back(context);
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  *context = mock.context_stack.back();
  mock.context_stack.pop_back();
  return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize() { return break_capture(); }

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  if (const CUresult result = unsafe_call(); result != CUDA_SUCCESS) return result;
  const std::string_view start(static_cast<const char*>(image), 4);
  if (start == ".ver") {
    const bool compiles = mock.gpus.at(mock.context_stack.back()->device).compiles_ptx;
    return give(module, reinterpret_cast<CUmodule>(&mock), compiles ? CUDA_SUCCESS : CUDA_ERROR_JIT_COMPILER_NOT_FOUND);
  }
  mock.cubin_start = start;
  return give(module, reinterpret_cast<CUmodule>(&mock), mock.cubin_result);
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule /*module*/, const char* name) {
  if (!std::string_view(name).ends_with("probe")) return CUDA_ERROR_NOT_FOUND;
  return give(function, reinterpret_cast<CUfunction>(&mock), unsafe_call());
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction /*function*/) {
  if (attribute == CU_FUNC_ATTRIBUTE_PTX_VERSION) return give(value, mock.ptx_version, in_context());
  return give(value, attribute == CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES ? 16 : -1, in_context());
}

CUresult cuFuncSetAttribute(CUfunction /*function*/, CUfunction_attribute attribute, int value) {
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return CUDA_ERROR_INVALID_VALUE;
  return give(&mock.max_dynamic_shared_bytes, value, in_context());
}

CUresult cuOccupancyMaxActiveClusters(int* count, CUfunction /*function*/, const CUlaunchConfig* config) {
  const unsigned size = config->attrs[0].value.clusterDim.x;
  if (config->gridDimX % size != 0) return CUDA_ERROR_INVALID_CLUSTER_SIZE;
  const unsigned blocks_per_sm = (MockDriver::kSharedBytes + 1024) / (config->sharedMemBytes + 1024);
  return give(count, MockDriver::kGpcs * (MockDriver::kSmsPerGpc * blocks_per_sm / size), in_context());
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction /*function*/, void** parameters, void** /*extra*/) {
  if (in_context() != CUDA_SUCCESS) return in_context();
  if (config->blockDimX > 1024) return CUDA_ERROR_INVALID_VALUE;
  mock.launch_device = mock.context_stack.back()->device;
  mock.launch = *config;
  mock.launch_attributes.assign(config->attrs, config->attrs + config->numAttrs);
  return give(&mock.launch_arguments, parameters[0]);
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  if (bytes == 0) return CUDA_ERROR_INVALID_VALUE;
  ++mock.live_objects;
  return give(address, std::bit_cast<CUdeviceptr>(std::malloc(bytes)), unsafe_call());
}

CUresult cuMemFree(CUdeviceptr address) {
  if (const CUresult result = unsafe_call(); result != CUDA_SUCCESS) return result;
  --mock.live_objects;
  std::free(std::bit_cast<void*>(address));
  return CUDA_SUCCESS;
}

CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char value, size_t bytes, CUstream /*stream*/) {
  std::memset(std::bit_cast<void*>(address), value, bytes);
  return in_context();
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream /*stream*/) {
  std::memcpy(std::bit_cast<void*>(to), from, bytes);
  return in_context();
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream /*stream*/) {
  std::memcpy(to, std::bit_cast<void*>(from), bytes);
  return in_context();
}

CUresult cuStreamCreate(CUstream* stream, unsigned /*flags*/) { return create(stream); }
CUresult cuStreamDestroy(CUstream stream) { return destroy(stream); }
CUresult cuStreamSynchronize(CUstream stream) { return stream == mock.capturing ? break_capture() : unsafe_call(); }

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  const bool active = stream != nullptr && stream == mock.capturing;
  return give(status, active ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE, in_context());
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode /*mode*/) {
  return give(&mock.capturing, stream, in_context());
}

CUresult cuStreamEndCapture(CUstream /*stream*/, CUgraph* graph) {
  mock.capturing = nullptr;
  return mock.capture_broken ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : create(graph);
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  std::swap(*mode, mock.capture_mode);
  return CUDA_SUCCESS;
}

CUresult cuGraphInstantiate(CUgraphExec* executable, CUgraph /*graph*/, unsigned long long /*flags*/) {
  return create(executable);
}

CUresult cuGraphLaunch(CUgraphExec /*executable*/, CUstream /*stream*/) {
  std::vector<float>& times = mock.replay_milliseconds;
  clock_milliseconds += times.front();
  if (times.size() > 1) times.erase(times.begin());
  return in_context();
}

CUresult cuGraphDestroy(CUgraph graph) { return destroy(graph); }
CUresult cuGraphExecDestroy(CUgraphExec executable) { return destroy(executable); }
CUresult cuEventCreate(CUevent* event, unsigned /*flags*/) { return create(event); }
CUresult cuEventDestroy(CUevent event) { return destroy(event); }
CUresult cuEventRecord(CUevent event, CUstream /*stream*/) { return give(&event->milliseconds, clock_milliseconds); }

// Kachel uses the first version, because drivers before CUDA 12.8 have no other.
#undef cuEventElapsedTime
extern "C" CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  return give(milliseconds, end->milliseconds - start->milliseconds);
}

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* data,
                                const cuuint64_t* extents, const cuuint64_t* strides, const cuuint32_t* box,
                                const cuuint32_t* element_strides, CUtensorMapInterleave interleave,
                                CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion,
                                CUtensorMapFloatOOBfill fill) {
  if (std::bit_cast<std::uintptr_t>(map) % 64 != 0 || strides[0] % 16 != 0) return CUDA_ERROR_INVALID_VALUE;
  std::vector<std::uint64_t>& call = mock.tensor_map_call = {type, rank};
  call.insert(call.end(), extents, extents + rank);
  call.insert(call.end(), strides, strides + rank - 1);
  call.insert(call.end(), box, box + rank);
  call.insert(call.end(), element_strides, element_strides + rank);
  call.insert(call.end(), {interleave, swizzle, promotion, fill});
  return give(&map->opaque[15], std::bit_cast<cuuint64_t>(data), in_context());
}

CUresult cuTensorMapEncodeIm2col(CUtensorMap* /*map*/, CUtensorMapDataType /*type*/, cuuint32_t rank, void* /*data*/,
                                 const cuuint64_t* /*extents*/, const cuuint64_t* /*strides*/, const int* lower,
                                 const int* upper, cuuint32_t channels, cuuint32_t pixels,
                                 const cuuint32_t* element_strides, CUtensorMapInterleave /*interleave*/,
                                 CUtensorMapSwizzle /*swizzle*/, CUtensorMapL2promotion /*promotion*/,
                                 CUtensorMapFloatOOBfill /*fill*/) {
  std::vector<std::uint64_t>& call = mock.tensor_map_call = {channels, pixels};
  call.insert(call.end(), lower, lower + rank - 2);
  call.insert(call.end(), upper, upper + rank - 2);
  call.insert(call.end(), element_strides, element_strides + rank);
  return in_context();
}

// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
