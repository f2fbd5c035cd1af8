// Launches kernels that were compiled with the program, with the same checks for every target.
#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <limits>

#include "kachel/host/launch.hpp"
#include "runtime/buffer.hpp"
#include "runtime/cuda_target.hpp"
#include "runtime/hip_target.hpp"
#include "runtime/launch_options.hpp"
#include "runtime/sim_target.hpp"

namespace kachel::detail {
namespace {

Target& target_of(const LinkedKernel& kernel, Device device) {
  const bool simulated = kernel.simulate != nullptr;
  const Device::Kind gpu = kernel.find_cuda_function != nullptr ? Device::Kind::cuda : Device::Kind::hip;
  const char* gpu_name = gpu == Device::Kind::cuda ? "an NVIDIA GPU" : "an AMD GPU";
  if (device.kind != (simulated ? Device::Kind::cpu : gpu)) {
    throw BadCall(fmt::format("device is {}, but the kernel was compiled for {}. Use kernel_device()",
                              to_string(device), simulated ? "the simulator" : gpu_name));
  }
  return simulated ? sim_target(kernel.arch) : target_for(device);
}

/// Turns the mangled name of the type HipEntry<Kernel> into that of the function enter<Kernel>. The two have the same
/// scopes and template arguments, and so the same back-references.
std::string symbol_of(const EmbeddedKernel& kernel) {
  constexpr std::string_view kTypeStart = "N6kachel6detail8HipEntry";
  const std::string_view type = kernel.entry_type;
  return fmt::format("_ZN6kachel6detail5enter{}vNT_9ArgumentsE",
                     type.substr(type.find(kTypeStart) + kTypeStart.size()));
}

void launch_embedded(const LinkedKernel& kernel, const Target& target, const Launch& launch) {
  if (target.hardware().arch != kernel.arch) {
    throw Unavailable(fmt::format("the kernel was compiled for {0}, and {1} is a {2}. Build it FOR {2}",
                                  traits_of(kernel.arch).name, target.name(), traits_of(target.hardware().arch).name));
  }
  const EmbeddedKernel& embedded = kernel.embedded;
  hip_kernel_in(target.device().index, embedded.code_object, embedded.digest, symbol_of(embedded)).launch(launch);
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

Launch checked_launch(const KernelClass& kernel, const LaunchOptions& options, const Target& target) {
  const auto require = [&](const char* name, std::int64_t value, std::int64_t least, std::int64_t most) {
    if (value >= least && value <= most) return;
    throw BadCall(fmt::format("{} is {}, but on {} it must be from {} to {}", name, value, target.name(), least, most));
  };
  const Hardware& hardware = target.hardware();
  const int shared_bytes = options.shared_bytes != 0 ? options.shared_bytes : kernel.shared_bytes;
  require("blocks", options.blocks, 0, std::numeric_limits<int>::max());
  require("cluster", options.cluster, 1, traits_of(hardware.arch).max_cluster);
  require(options.shared_bytes != 0 ? "shared_bytes" : "kSharedBytes", shared_bytes, 0,
          hardware.shared_bytes_per_block);
  if (options.blocks % options.cluster != 0) {
    throw BadCall(fmt::format("blocks is {}, but must be a multiple of cluster, {}", options.blocks, options.cluster));
  }
  const std::int64_t resident = std::max(hardware.slots(options.cluster, kernel.blocks_per_sm), options.cluster);
  return {.blocks = options.persistent ? std::min(options.blocks, resident) : options.blocks,
          .threads = kernel.threads,
          .cluster = options.cluster,
          .shared_bytes = shared_bytes,
          .overlap = options.overlap,
          .stream = options.stream};
}

void launch_linked(const LinkedKernel& kernel, Device device, const LaunchOptions& options, const void* arguments) {
  const Target& target = target_of(kernel, device);
  Launch launch = checked_launch(kernel.constants, options, target);
  if (launch.blocks == 0) return;
  launch.arguments = arguments;
  if (device.kind == Device::Kind::cuda) return launch_on_cuda(device.index, kernel.find_cuda_function, launch);
  if (device.kind == Device::Kind::hip) return launch_embedded(kernel, target, launch);
  const std::vector<Region> regions = regions_for(options);
  launch.regions = regions;
  launch_on_simulator(kernel.arch, kernel.simulate, launch);
}

}  // namespace kachel::detail
