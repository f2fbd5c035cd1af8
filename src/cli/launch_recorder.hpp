// Provides a target without a device, which notes what the library would launch.
#pragma once

#include <vector>

#include "kachel/gemm/arguments.hpp"
#include "runtime/target.hpp"

namespace kachel::detail::cli {

struct RecordedLaunch {
  std::int64_t blocks = 0;
  int threads = 0;
  int cluster = 1;
  int shared_bytes = 0;
  GemmArguments arguments;
};

struct Recording {
  std::vector<RecordedLaunch> launches;  ///< Only the GEMM kernel's are kept.
  std::vector<TensorMapSpec> tensor_maps;

  /// A recorder's map holds only its number, from 1.
  const TensorMapSpec& spec_of(const TensorMap& map) const { return tensor_maps.at(map.opaque[0] - 1); }
};

/// Makes a target that notes the launches of the kernel of this name in `recording`. Like any target it lives as long
/// as the process, but it must not be used once `recording` is gone.
Target& launch_recorder(Hardware hardware, std::string kernel_name, Recording& recording);

}  // namespace kachel::detail::cli
