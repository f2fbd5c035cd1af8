#include "runtime/cuda_device.hpp"

#include <fmt/format.h>

#include <array>
#include <optional>

#include "runtime/cuda_driver.hpp"
#include "runtime/gpu_graph.hpp"

namespace kachel::detail::cuda {
namespace {

/// The driver tells how many clusters fit only for a given kernel. As PTX, this one needs no NVRTC.
constexpr const char* kProbeKernel = R"(.version 7.8
.target sm_90
.address_size 64
.visible .entry kachel_probe()
{
  ret;
}
)";

int attribute(int device, DeviceAttribute which) {
  int value = 0;
  check(driver().device_attribute(&value, which, device), "read a property of the device");
  return value;
}

std::string name_of(int device) {
  std::array<char, 256> name = {};
  check(driver().device_name(name.data(), name.size() - 1, device), "read the device's name");
  return name.data();
}

Hardware read_hardware(int device, Arch arch) {
  constexpr double kTransfersPerClock = 2;
  const double memory_hertz = 1e3 * attribute(device, DeviceAttribute::memory_clock_kilohertz);
  const double bus_bytes = attribute(device, DeviceAttribute::memory_bus_bits) / 8.0;
  const int sm_count = attribute(device, DeviceAttribute::sm_count);
  return {.name = name_of(device),
          .arch = arch,
          .sm_count = sm_count,
          .shared_bytes_per_block = attribute(device, DeviceAttribute::shared_bytes_per_block),
          .shared_bytes_per_sm = attribute(device, DeviceAttribute::shared_bytes_per_sm),
          .l2_bytes = attribute(device, DeviceAttribute::l2_bytes),
          .bytes_per_second = kTransfersPerClock * memory_hertz * bus_bytes,
          .clock_hertz = 1e3 * attribute(device, DeviceAttribute::clock_kilohertz)};
}

/// Null if the driver cannot compile PTX, as in containers that lack that part of it.
Function load_probe(int shared_bytes) {
  const Api& api = driver();
  Module module = nullptr;
  Function probe = nullptr;
  const bool loaded =
      api.load_module(&module, kProbeKernel) == Result::success &&
      api.module_function(&probe, module, "kachel_probe") == Result::success &&
      api.set_function_attribute(probe, FunctionAttribute::max_dynamic_shared_bytes, shared_bytes) == Result::success;
  return loaded ? probe : nullptr;
}

/// Each block asks for so much shared memory that no more fit on an SM.
std::optional<int> resident_clusters(Function probe, const Hardware& hardware, unsigned size, int blocks_per_sm) {
  const int for_the_system = hardware.shared_bytes_per_sm - hardware.shared_bytes_per_block;
  const int shared_bytes = hardware.shared_bytes_per_sm / blocks_per_sm - for_the_system;
  LaunchAttribute cluster = {LaunchAttributeId::cluster_dimension, {size, 1, 1}};
  const LaunchConfig config = {.grid = {size * static_cast<unsigned>(hardware.sm_count * blocks_per_sm), 1, 1},
                               .block = {128, 1, 1},
                               .shared_bytes = static_cast<unsigned>(shared_bytes),
                               .attributes = &cluster,
                               .attribute_count = 1};
  int count = 0;
  if (probe == nullptr || driver().max_active_clusters(&count, probe, &config) != Result::success) return std::nullopt;
  return count;
}

void count_resident_clusters(Hardware& hardware) {
  Function probe = load_probe(hardware.shared_bytes_per_block);
  const Hardware typical = typical_hardware(hardware.arch);
  for (int blocks = 1; blocks <= std::ssize(hardware.resident_clusters); ++blocks) {
    for (int size = 2; size <= traits_of(hardware.arch).max_cluster; ++size) {
      // The figure steers only the planner, so an estimate is better than no GPU.
      const int estimate = typical.slots(size, blocks) * hardware.sm_count / typical.sm_count / size;
      hardware.resident_clusters.at(blocks - 1).at(size - 2) =
          resident_clusters(probe, hardware, size, blocks).value_or(estimate);
    }
  }
}

}  // namespace

OpenDevice open_device(int index) {
  const RelaxedCaptureScope relaxed(driver());
  int device = 0;
  check(driver().device_at(&device, index), "find the device");
  const int major = attribute(device, DeviceAttribute::capability_major);
  const int minor = attribute(device, DeviceAttribute::capability_minor);
  if (major < 8) {
    throw Unavailable(
        fmt::format("no usable GPU: cuda:{} ({}) has compute capability {}.{}, and Kachel needs 8.0 (Ampere) or later.",
                    index, name_of(device), major, minor));
  }
  const bool is_hopper = major == 9 && minor == 0;
  OpenDevice opened = {.gpu_arch = is_hopper ? "sm_90a" : fmt::format("sm_{}{}", major, minor),
                       .hardware = read_hardware(device, is_hopper ? Arch::sm90 : Arch::sm80)};
  check(driver().retain_primary_context(&opened.context, device), "open the device");
  if (is_hopper) {
    const ContextScope scope(opened.context);
    count_resident_clusters(opened.hardware);
  }
  return opened;
}

}  // namespace kachel::detail::cuda
