// Stands in for libamdhip64, and runs no kernel. It shares no declaration with the library under test: the numbers here
// are those of hip_runtime_api.h. With KACHEL_MOCK_ROCM_5 it lacks what ROCm 6 brought.
#include "mock.hpp"

#include <elf.h>

#include <cstdlib>
#include <cstring>
#include <string_view>
#include <utility>

namespace {

using kachel::detail::test::MockHip;

enum Status : int {
  success = 0,
  invalid_value = 1,
  out_of_memory = 2,
  no_device = 100,
  invalid_image = 200,
  not_found = 500,
  capture_unsupported = 900,
  capture_implicit = 906,
};

MockHip mock;
float clock_milliseconds = 0;

int fail(Status status) { return mock.last_error = status; }

/// For the calls that a capture allows only in the relaxed mode.
int outside_capture() {
  if (mock.capturing == nullptr || mock.capture_mode == MockHip::kRelaxedMode) return success;
  mock.capture_broken = true;
  return fail(capture_unsupported);
}

int create(void** object, std::size_t bytes = sizeof(float)) {
  *object = std::aligned_alloc(256, (bytes + 255) / 256 * 256);
  ++mock.live_objects;
  return success;
}

int destroy(void* object) {
  std::free(object);
  --mock.live_objects;
  return success;
}

int copy(void* to, const void* from, std::size_t bytes) {
  std::memcpy(to, from, bytes);
  return outside_capture();
}

template <class Value>
int give(Value* to, Value value) {
  *to = value;
  return success;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): HIP's names
extern "C" {

MockHip* kachel_mock_hip() { return &mock; }

const char* hipGetErrorName(int /*status*/) { return "hipErrorOfTheMock"; }
int hipGetLastError() { return std::exchange(mock.last_error, success); }
int hipRuntimeGetVersion(int* version) { return give(version, 60443482); }
int hipGetDevice(int* device) { return give(device, mock.device); }
int hipSetDevice(int device) { return give(&mock.device, device); }
int hipDeviceSynchronize() { return outside_capture(); }

int hipGetDeviceCount(int* count) {
  *count = static_cast<int>(mock.gpus.size());
  return mock.gpus.empty() ? fail(no_device) : success;
}

#if !defined(KACHEL_MOCK_ROCM_5)
int hipGetDevicePropertiesR0600(char* properties, int device) {
  const kachel::detail::test::MockAmdGpu& gpu = mock.gpus.at(device);
  std::memset(properties, 0x55, 1472);
  std::memcpy(properties, gpu.name.c_str(), gpu.name.size() + 1);
  std::memcpy(properties + 388, &gpu.multiprocessors, sizeof(int));
  std::memcpy(properties + 1160, gpu.arch.c_str(), gpu.arch.size() + 1);
  return success;
}
#endif

int hipModuleLoadData(void** module, const char* image) {
  if (std::strncmp(image, "\177ELF", 4) != 0) return fail(invalid_image);
  mock.code_object = image;
  *module = &mock;
  return outside_capture();
}

int hipModuleGetFunction(void** function, void* module, const char* name) {
  // A loader finds a kernel by its descriptor's symbol. The names lie ahead of the table of sections.
  Elf64_Ehdr header;
  std::memcpy(&header, mock.code_object, sizeof header);
  const std::string symbol = '\0' + std::string(name) + ".kd";
  if (std::string_view(mock.code_object, header.e_shoff).find(symbol) == std::string_view::npos) return fail(not_found);
  return give(function, module);
}

int hipModuleLaunchKernel(void* /*function*/, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                          unsigned block_y, unsigned block_z, unsigned shared_bytes, void* stream, void** parameters,
                          void** extra) {
  if (extra != nullptr || shared_bytes > 160 * 1024) return fail(invalid_value);
  mock.launch = {mock.device, {grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes}, stream, parameters[0]};
  return success;
}

int hipMalloc(void** data, std::size_t bytes) {
  if (bytes > std::size_t{1} << 30) return fail(out_of_memory);
  return outside_capture() == success ? create(data, bytes) : mock.last_error;
}

int hipFree(void* data) { return outside_capture() == success ? destroy(data) : mock.last_error; }

int hipMemsetD8Async(void* data, unsigned char value, std::size_t bytes, void* /*stream*/) {
  std::memset(data, value, bytes);
  return success;
}

int hipMemcpyHtoDAsync(void* to, void* from, std::size_t bytes, void* /*stream*/) { return copy(to, from, bytes); }
int hipMemcpyDtoHAsync(void* to, void* from, std::size_t bytes, void* /*stream*/) { return copy(to, from, bytes); }
int hipStreamCreateWithFlags(void** stream, unsigned /*flags*/) { return create(stream); }
int hipStreamDestroy(void* stream) { return destroy(stream); }
int hipStreamSynchronize(void* /*stream*/) { return outside_capture(); }

int hipStreamIsCapturing(void* stream, int* status) {
  if (stream == nullptr && mock.capturing != nullptr) return fail(capture_implicit);
  return give(status, stream != nullptr && stream == mock.capturing ? 1 : 0);
}

int hipStreamBeginCapture(void* stream, int /*mode*/) { return give(&mock.capturing, stream); }

int hipStreamEndCapture(void* /*stream*/, void** graph) {
  mock.capturing = nullptr;
  return create(graph);
}

int hipThreadExchangeStreamCaptureMode(int* mode) { return give(mode, std::exchange(mock.capture_mode, *mode)); }
int hipGraphInstantiateWithFlags(void** graph, void* /*from*/, unsigned long long /*flags*/) { return create(graph); }
int hipGraphDestroy(void* graph) { return destroy(graph); }
int hipGraphExecDestroy(void* graph) { return destroy(graph); }

int hipGraphLaunch(void* /*graph*/, void* /*stream*/) {
  std::vector<float>& times = mock.replay_milliseconds;
  clock_milliseconds += times.front();
  if (times.size() > 1) times.erase(times.begin());
  return success;
}

int hipEventCreateWithFlags(void** event, unsigned /*flags*/) { return create(event); }
int hipEventDestroy(void* event) { return destroy(event); }
int hipEventRecord(float* event, void* /*stream*/) { return give(event, clock_milliseconds); }
int hipEventElapsedTime(float* milliseconds, float* start, float* end) { return give(milliseconds, *end - *start); }
}
// NOLINTEND(readability-identifier-naming)
