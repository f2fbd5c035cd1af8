// What a test can set and see in the mock of HIP's runtime.
#pragma once

#include <array>
#include <string>
#include <vector>

namespace kachel::detail::test {

struct MockAmdGpu {
  std::string name;
  std::string arch;
  int multiprocessors = 0;
};

struct MockHipLaunch {
  int device = -1;
  std::array<unsigned, 7> sizes = {};  ///< grid, block and shared memory
  void* stream = nullptr;
  const void* arguments = nullptr;
};

struct MockHip {
  static constexpr int kRelaxedMode = 2;

  std::vector<MockAmdGpu> gpus = {{"Mock Instinct", "gfx942:sramecc+:xnack-", 228},
                                  {"Mock Radeon", "gfx1201", 28},
                                  {"", "gfx950:sramecc+:xnack+", 256},
                                  {"Mock APU", "gfx1036", 1}};
  int device = 0;
  int last_error = 0;
  int capture_mode = 0;
  void* capturing = nullptr;
  bool capture_broken = false;
  int live_objects = 0;  ///< allocations, streams, events and graphs

  const char* code_object = nullptr;  ///< the last one loaded, which is not copied
  MockHipLaunch launch;
  std::vector<float> replay_milliseconds = {1};  ///< how long each replay of a graph takes; the last repeats
};

}  // namespace kachel::detail::test

extern "C" kachel::detail::test::MockHip* kachel_mock_hip();
