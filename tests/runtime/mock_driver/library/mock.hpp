// What a test can set and see in the mock of the CUDA driver.
#pragma once

#include <cuda.h>

#include <array>
#include <cstdint>
#include <string>
#include <vector>

namespace kachel::detail::test {

struct MockGpu {
  int major = 0;
  int minor = 0;
  bool compiles_ptx = true;
};

struct MockDriver {
  static constexpr int kSmsPerGpc = 18;
  static constexpr int kGpcs = 4;
  static constexpr int kSharedBytes = 227 * 1024;

  std::vector<MockGpu> gpus = {{9, 0}, {8, 9}, {7, 5}, {9, 0, false}};
  int version = CUDA_VERSION;
  int ptx_version = 90;  ///< of every kernel
  CUresult cubin_result = CUDA_SUCCESS;

  std::vector<CUcontext> context_stack;
  CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
  CUstream capturing = nullptr;
  bool capture_broken = false;
  int live_objects = 0;  ///< allocations, streams, events and graphs

  std::string cubin_start;
  int max_dynamic_shared_bytes = 0;
  int launch_device = -1;
  CUlaunchConfig launch = {};
  std::vector<CUlaunchAttribute> launch_attributes;
  const void* launch_arguments = nullptr;
  std::vector<std::uint64_t> tensor_map_call;    ///< every number passed, in order
  std::vector<float> replay_milliseconds = {1};  ///< how long each replay of a graph takes; the last repeats
};

}  // namespace kachel::detail::test

extern "C" kachel::detail::test::MockDriver* kachel_mock_driver();
