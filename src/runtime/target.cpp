// Finds targets by name and by device.
#include "runtime/target.hpp"

#include <fmt/format.h>

#include <atomic>
#include <charconv>
#include <cstdio>
#include <optional>

#include "runtime/cuda_target.hpp"
#include "runtime/environment.hpp"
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

std::optional<int> cuda_index(std::string_view name) {
  constexpr std::string_view kPrefix = "cuda:";
  if (name == "cuda") return 0;
  if (!name.starts_with(kPrefix)) return std::nullopt;
  name.remove_prefix(kPrefix.size());
  int index = 0;
  const auto parsed = std::from_chars(name.data(), name.data() + name.size(), index);
  if (parsed.ec != std::errc() || parsed.ptr != name.data() + name.size() || index < 0) return std::nullopt;
  return index;
}

Target& cpu_target() {
  const std::string name = environment("KACHEL_TARGET").value_or("auto");
  if (const auto arch = simulated_arch(name)) return sim_target(*arch);
  // A GPU's name is a valid target, but says nothing about what the simulator models.
  if (name == "auto" || cuda_index(name)) return sim_target(Arch::sm90);
  throw BadCall(fmt::format("KACHEL_TARGET is '{}'. Set it to {}.", name, kSimulators));
}

Target& gpu_or_simulator() {
  try {
    return cuda_target(0);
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
  if (const auto index = cuda_index(name)) return cuda_target(*index);
  throw BadCall(fmt::format("there is no target '{}'. Use auto, cuda, cuda:N, {}.", name, kSimulators));
}

Target& target_for(Device device) {
  return device.kind == Device::Kind::cuda ? cuda_target(device.index) : cpu_target();
}

std::string to_string(Device device) {
  return device.kind == Device::Kind::cuda ? fmt::format("cuda:{}", device.index) : "cpu";
}

}  // namespace kachel::detail
