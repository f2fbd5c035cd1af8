// Small kernels for the runtime's tests.
#pragma once

#include <string>

#include "runtime/hip_compiler.hpp"
#include "runtime/nvrtc_library.hpp"
#include "runtime/target.hpp"

namespace kachel::detail::test {

/// What every kernel below takes.
struct Arguments {
  TensorMap map = {};
  int* out = nullptr;
  int value = 0;
};

inline constexpr int kThreads = 128;

/// `body` sees `arguments`, its `thread` and `block`, and `write(v)`, which stores v at the thread's place in `out`.
inline KernelSource kernel_with(const std::string& body) {
  return {"probe", R"(#include "kachel/arch/arch.hpp"
using namespace kachel;
using namespace kachel::detail;
struct Probe {
  struct Arguments { TensorMap map; int* out; int value; };
  static constexpr int kThreads = 128;
  static constexpr int kBlocksPerSm = 1;
  static KACHEL_DEVICE void run(const Arguments& arguments) {
    const int thread = arch::thread_index();
    const int block = arch::block_index();
    const auto write = [&](u32 value) {
      arch::store<4>(reinterpret_cast<char*>(arguments.out + block * kThreads + thread), {{value}}, true);
    };
)" + body + R"(
  }
};
KACHEL_EXPORT_KERNEL(probe, Probe)
)"};
}

/// out[i] = i + value
inline KernelSource counting_kernel() { return kernel_with("write(block * kThreads + thread + arguments.value);"); }

inline bool has_nvrtc() {
  try {
    return nvrtc().major > 0;
  } catch (const Unavailable&) {
    return false;
  }
}

inline bool has_hip_compiler() {
  try {
    return !find_hip_compiler().version.empty();
  } catch (const Unavailable&) {
    return false;
  }
}

}  // namespace kachel::detail::test
