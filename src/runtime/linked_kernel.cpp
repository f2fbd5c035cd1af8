// Launches kernels that were compiled with the program, with the same checks for every target.
#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <limits>

#include "kachel/host/launch.hpp"
#include "runtime/buffer.hpp"
#include "runtime/cuda_target.hpp"
#include "runtime/sim_target.hpp"

namespace kachel::detail {
namespace {

Target& target_of(const LinkedKernel& kernel, Device device) {
  const bool simulated = kernel.simulate != nullptr;
  if (device.kind != (simulated ? Device::Kind::cpu : Device::Kind::cuda)) {
    throw BadCall(fmt::format("device is {}, but the kernel was compiled for {}. Use kernel_device()",
                              to_string(device), simulated ? "the simulator" : "an NVIDIA GPU"));
  }
  return simulated ? sim_target(kernel.arch) : cuda_target(device.index);
}

void check_options(const LaunchOptions& options, const Target& target) {
  const auto require = [&](const char* name, std::int64_t value, std::int64_t least, std::int64_t most) {
    if (value >= least && value <= most) return;
    throw BadCall(fmt::format("{} is {}, but on {} it must be from {} to {}", name, value, target.name(), least, most));
  };
  require("blocks", options.blocks, 0, std::numeric_limits<int>::max());
  require("cluster", options.cluster, 1, traits_of(target.hardware().arch).max_cluster);
  require("shared_bytes", options.shared_bytes, 0, target.hardware().shared_bytes_per_block);
  if (options.blocks % options.cluster != 0) {
    throw BadCall(fmt::format("blocks is {}, but must be a multiple of cluster, {}", options.blocks, options.cluster));
  }
}

std::vector<Region> regions_for(const LaunchOptions& options) {
  std::vector<Region> regions = cpu_buffer_regions();
  for (const void* address : options.read_early) {
    const auto holder = std::ranges::find_if(regions, [address](const Region& region) {
      return std::bit_cast<std::uintptr_t>(address) - std::bit_cast<std::uintptr_t>(region.begin) <= region.bytes;
    });
    if (holder == regions.end()) {
      throw BadCall(fmt::format("read_early has {}, which lies in no Buffer. Give a Buffer's data()", address));
    }
    holder->readable_early = true;
  }
  regions.emplace_back();  // with no region at all, the simulator would allow every address
  return regions;
}

}  // namespace

void launch_linked(const LinkedKernel& kernel, Device device, const LaunchOptions& options, const void* arguments) {
  const Target& target = target_of(kernel, device);
  check_options(options, target);
  if (options.blocks == 0) return;
  Launch launch = {.blocks = options.blocks,
                   .threads = kernel.threads,
                   .cluster = options.cluster,
                   .shared_bytes = options.shared_bytes,
                   .overlap = options.overlap,
                   .stream = options.stream,
                   .arguments = arguments};
  if (kernel.simulate == nullptr) {
    launch_on_cuda(device.index, kernel.find_cuda_function, launch);
    return;
  }
  const std::vector<Region> regions = regions_for(options);
  launch.regions = regions;
  launch_on_simulator(kernel.arch, kernel.simulate, launch);
}

}  // namespace kachel::detail
