// Implements `kachel info` and `kachel cache`, which say what this machine has.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <functional>

#include "cli/commands.hpp"
#include "runtime/cache.hpp"
#include "runtime/cuda_driver.hpp"
#include "runtime/hip_compiler.hpp"
#include "runtime/hip_runtime.hpp"
#include "runtime/host_compiler.hpp"
#include "runtime/nvrtc_library.hpp"

namespace kachel::detail::cli {
namespace {

constexpr const char* kAmdStatus = "compiled and simulated, not yet run on AMD hardware";

/// The library's errors say what is missing and how to get it, so they stand in for the description.
void report_or_explain(Report& report, const char* label, const std::string& pointer,
                       const std::function<std::string()>& describe) {
  try {
    report.say(label, describe());
    report.set(pointer + "/problem", nullptr);
  } catch (const Error& error) {
    report.say(label, error.what());
    report.set(pointer + "/problem", error.what());
  }
}

std::string describe_driver(Report& report) {
  cuda::driver();
  const int number = cuda::driver_version();
  const std::string version = fmt::format("{}.{}", number / 1000, number % 1000 / 10);
  report.set("/driver/cuda_version", version);
  return "NVIDIA's, for CUDA " + version;
}

std::string describe_hip_runtime(Report& report) {
  const std::string version = hip::runtime_version();
  report.set("/hip_runtime/version", version);
  return version;
}

std::string describe_gpu(Report& report, const std::string& pointer, Device device) {
  const Target& target = target_for(device);
  const Hardware& gpu = target.hardware();
  report.set(pointer + "/name", gpu.name);
  report.set(pointer + "/kernels", traits_of(gpu.arch).name);
  report.set(pointer + "/sm_count", gpu.sm_count);
  return fmt::format("{}: {}, {} {}, runs the {} kernels", target.name(), gpu.name, gpu.sm_count,
                     is_amd(gpu.arch) ? "multiprocessors" : "SMs", traits_of(gpu.arch).name);
}

void report_gpus(Report& report) {
  report.set("/gpus", Report::List());
  int listed = 0;
  const auto report_gpu = [&](Device device) {
    const std::string pointer = fmt::format("/gpus/{}", listed++);
    report.set(pointer + "/target", to_string(device));
    report_or_explain(report, "GPU", pointer, [&] { return describe_gpu(report, pointer, device); });
  };
  for (int index = 0; index < cuda::device_count(); ++index) report_gpu(Device::cuda(index));
  for (int index = 0; index < hip::device_count(); ++index) report_gpu(Device::hip(index));
}

void report_targets(Report& report) {
  Report::List simulators;
  Report::List amd;
  for (const Arch arch : kAllArchs) {
    simulators.push_back(std::string("sim:") + traits_of(arch).name);
    if (is_amd(arch)) amd.emplace_back(traits_of(arch).name);
  }
  report.say("simulators", fmt::format("{}", fmt::join(simulators, ", ")));
  report.set("/simulators", simulators);
  report.say("AMD targets", fmt::format("{}: {}", fmt::join(amd, ", "), kAmdStatus));
  report.set("/amd/archs", amd);
  report.set("/amd/status", kAmdStatus);
}

std::string describe_nvrtc(Report& report) {
  const Nvrtc& library = nvrtc();
  const std::string version = fmt::format("{}.{}", library.major, library.minor);
  report.set("/nvrtc/version", version);
  report.set("/nvrtc/path", library.path.string());
  return fmt::format("{} ({})", version, library.path.string());
}

void report_compiler(Report& report, const char* label, const std::string& pointer, CompilerProgram (*find)()) {
  report_or_explain(report, label, pointer, [&] {
    const CompilerProgram compiler = find();
    report.set(pointer + "/version", compiler.version);
    report.set(pointer + "/command", compiler.command);
    return fmt::format("{} ({})", compiler.version, fmt::join(compiler.command, " "));
  });
}

/// It chooses as find_target("auto") does, but without its note on stderr, which would repeat this report.
const Target& default_target() {
  try {
    return first_gpu();
  } catch (const Unavailable&) {
    return target_for(Device::cpu());
  }
}

std::string describe_default_target(Report& report) {
  const std::string& name = default_target().name();
  report.set("/default_target/name", name);
  return name;
}

std::string describe_usage(Report& report, const std::string& pointer, const CacheUsage& usage) {
  report.set(pointer + "/entries", usage.entries);
  report.set(pointer + "/bytes", static_cast<std::int64_t>(usage.bytes));
  return fmt::format("{}, {}", count_text(usage.entries, "entry", "entries"),
                     size_text(static_cast<double>(usage.bytes)));
}

void report_cache(Report& report, const std::string& pointer) {
  const auto folder = cache_folder();
  report.say("cache", folder ? folder->string() : "none, as HOME is not set. Set KACHEL_CACHE_DIR to a folder");
  report.set(pointer + "/folder", folder ? Report::Value(folder->string()) : nullptr);
  report.say("cached", describe_usage(report, pointer, cache_usage()));
  report.say("tuned", describe_usage(report, pointer + "/tuned", cache_usage(Shelf::choices)));
}

}  // namespace

Report run_cache(const CacheOptions& options) {
  CacheUsage removed;
  const auto clear = [&removed](Shelf shelf) {
    const CacheUsage gone = clear_cache(shelf);
    removed = {removed.entries + gone.entries, removed.bytes + gone.bytes};
  };
  if (options.clear) clear(Shelf::kernels);
  if (options.clear_tuned) clear(Shelf::choices);
  Report report;
  report_cache(report, "");
  if (options.clear || options.clear_tuned) report.say("removed", describe_usage(report, "/removed", removed));
  return report;
}

Report run_info() {
  Report report;
  report.say("version", KACHEL_VERSION);
  report.set("/version", KACHEL_VERSION);
  report_or_explain(report, "driver", "/driver", [&] { return describe_driver(report); });
  report_or_explain(report, "HIP runtime", "/hip_runtime", [&] { return describe_hip_runtime(report); });
  report_gpus(report);
  report_or_explain(report, "NVRTC", "/nvrtc", [&] { return describe_nvrtc(report); });
  report_compiler(report, "AMD compiler", "/hip_compiler", find_hip_compiler);
  report_compiler(report, "host compiler", "/host_compiler", find_host_compiler);
  report_targets(report);
  report_or_explain(report, "default target", "/default_target", [&] { return describe_default_target(report); });
  report_cache(report, "/cache");
  return report;
}

}  // namespace kachel::detail::cli
