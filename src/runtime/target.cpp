// Finds targets by name and by device.
#include "runtime/target.hpp"

#include <fmt/format.h>

#include <atomic>
#include <charconv>
#include <cstdio>
#include <optional>

#include "base/environment.hpp"
#include "runtime/cuda_target.hpp"
#include "runtime/hip_runtime.hpp"
#include "runtime/hip_target.hpp"
#include "runtime/sim_target.hpp"

namespace kachel::detail {
namespace {

constexpr std::string_view kSimulators = "sim:sm90, sim:sm80, sim:gfx942, sim:gfx950 or sim:gfx1201";

std::optional<Arch> simulated_arch(std::string_view name) {
  for (const Arch arch : kAllArchs) {
    if (name.starts_with("sim:") && name.substr(4) == traits_of(arch).name) return arch;
  }
  return std::nullopt;
}

std::optional<int> index_after(std::string_view kind, std::string_view name) {
  if (name == kind) return 0;
  if (!name.starts_with(kind) || name[kind.size()] != ':') return std::nullopt;
  name.remove_prefix(kind.size() + 1);
  int index = 0;
  const auto parsed = std::from_chars(name.data(), name.data() + name.size(), index);
  if (parsed.ec != std::errc() || parsed.ptr != name.data() + name.size() || index < 0) return std::nullopt;
  return index;
}

std::optional<Device> gpu_named(std::string_view name) {
  if (const auto index = index_after("cuda", name)) return Device::cuda(*index);
  if (const auto index = index_after("hip", name)) return Device::hip(*index);
  return std::nullopt;
}

Target& cpu_target() {
  const std::string name = environment("KACHEL_TARGET").value_or("auto");
  if (const auto arch = simulated_arch(name)) return sim_target(*arch);
  // A GPU's name is a valid target, but says nothing about what the simulator models.
  if (name == "auto" || gpu_named(name)) return sim_target(Arch::sm90);
  throw BadCall(fmt::format("KACHEL_TARGET is '{}'. Set it to {}.", name, kSimulators));
}

Target& gpu_or_simulator() {
  try {
    return first_gpu();
  } catch (const Unavailable& reason) {
    static std::atomic_flag said;
    Target& simulator = cpu_target();
    if (!said.test_and_set()) {
      const std::string note =
          fmt::format("kachel: running on the simulator ({}), as there is {}\n", simulator.name(), reason.what());
      std::fputs(note.c_str(), stderr);
    }
    return simulator;
  }
}

}  // namespace

Target& find_target(std::string_view name) {
  if (name == "auto") return gpu_or_simulator();
  if (const auto arch = simulated_arch(name)) return sim_target(*arch);
  if (const auto device = gpu_named(name)) return target_for(*device);
  throw BadCall(fmt::format("there is no target '{}'. Use auto, cuda, cuda:N, hip, hip:N, {}.", name, kSimulators));
}

Target& first_gpu() {
  try {
    return cuda_target(0);
  } catch (const Unavailable& without_cuda) {
    if (!hip::is_installed()) throw;  // then AMD's GPUs are not what the user is missing
    try {
      return hip_target(0);
    } catch (const Unavailable& without_hip) {
      throw Unavailable(fmt::format("{} There is also {}", without_cuda.what(), without_hip.what()));
    }
  }
}

Target& target_for(Device device) {
  switch (device.kind) {
    case Device::Kind::cuda: return cuda_target(device.index);
    case Device::Kind::hip: return hip_target(device.index);
    default: return cpu_target();
  }
}

std::string to_string(Device device) {
  if (device.kind == Device::Kind::cpu) return "cpu";
  return fmt::format("{}:{}", device.kind == Device::Kind::hip ? "hip" : "cuda", device.index);
}

}  // namespace kachel::detail
