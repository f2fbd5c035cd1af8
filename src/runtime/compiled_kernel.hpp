// What a GPU's compiler gives, whoever made the GPU.
#pragma once

#include <string>
#include <vector>

namespace kachel::detail {

/// What the compiler reports of a kernel, and of the functions that it did not inline.
struct KernelResources {
  int registers = 0;    ///< of a thread. On AMD, its vector and accumulation registers together
  int spill_bytes = 0;  ///< that a thread stores
  int stack_frame_bytes = 0;
  /// Lines that tell of a serialised or patched wgmma, or an ignored setmaxnreg. ptxas gives them as mere information,
  /// yet they can halve a kernel's speed.
  std::vector<std::string> notes = {};
};

struct CompiledKernel {
  std::string binary;  ///< a cubin, or an AMD code object
  std::string log;
  double seconds = 0;  ///< what the compiler took when it made the binary, also if that came from the cache
  bool from_cache = false;
  KernelResources resources;
};

}  // namespace kachel::detail
