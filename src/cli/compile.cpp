// kachel compile
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <fstream>

#include "cli/commands.hpp"
#include "cli/loader_report.hpp"
#include "cli/plan.hpp"
#include "cli/problem.hpp"
#include "ops/gemm/config_text.hpp"
#include "runtime/hip_compiler.hpp"
#include "runtime/nvrtc.hpp"

namespace kachel::detail::cli {
namespace {

/// A plan for all of an A100's shared memory could not be launched on these.
bool has_small_shared_memory(std::string_view arch) {
  constexpr std::array kChips{"sm_86", "sm_89", "sm_120", "sm_121"};
  return std::ranges::any_of(kChips, [arch](const char* chip) { return arch.starts_with(chip); });
}

Hardware hardware_for(const std::string& arch) {
  if (const auto amd = amd_arch_named(arch)) return typical_hardware(*amd);
  if (!arch.starts_with("sm_")) {
    throw BadCall(fmt::format("--arch is '{}'. Use gfx942, gfx950, gfx1201, or one such as sm_80 or sm_90a", arch));
  }
  if (arch == "sm_90") throw BadCall("--arch is sm_90, which lacks Hopper's wgmma instructions. Use --arch sm_90a");
  Hardware hardware = typical_hardware(arch == "sm_90a" ? Arch::sm90 : Arch::sm80);
  if (has_small_shared_memory(arch)) {
    hardware.name += ", but with 100 KiB of shared memory an SM";
    hardware.shared_bytes_per_sm = 100 * 1024;
    hardware.shared_bytes_per_block = 99 * 1024;
  }
  return hardware;
}

void write_binary(const std::string& path, const std::string& binary) {
  std::ofstream file(path, std::ios::binary);
  file << binary;
  file.close();
  if (file) return;
  throw BadCall(fmt::format("-o is '{}', which cannot be written: {}. Give another file", path, std::strerror(errno)));
}

void report_kernel(Report& report, const std::string& name, const CompiledKernel& kernel) {
  const KernelResources& used = kernel.resources;
  report.say("kernel", fmt::format("{}: {} registers, {} bytes spilled, a stack frame of {} bytes", name,
                                   used.registers, used.spill_bytes, used.stack_frame_bytes));
  if (used.notes.empty()) report.say("notes", "none");
  for (const std::string& note : used.notes) report.say("notes", note);
  report.say("compiled", fmt::format("in {:.2f} s{}", kernel.seconds, kernel.from_cache ? ", earlier (cached)" : ""));
  report.set("/kernel/name", name);
  report.set("/kernel/registers", used.registers);
  report.set("/kernel/spill_bytes", used.spill_bytes);
  report.set("/kernel/stack_frame_bytes", used.stack_frame_bytes);
  report.set("/kernel/notes", used.notes);
  report.set("/kernel/bytes", std::ssize(kernel.binary));
  report.set("/kernel/compile_seconds", kernel.seconds);
  report.set("/kernel/from_cache", kernel.from_cache);
}

}  // namespace

Report run_compile(const CompileOptions& options) {
  check_problem(options.problem);
  const Hardware hardware = hardware_for(options.arch);
  const Plan plan = plan_for(options.problem, hardware);
  const KernelSource source = gemm_source(plan.config);
  const bool amd = is_amd(hardware.arch);
  const auto kernel = amd ? compile_hip(source, hardware.arch) : compile_cuda(source, options.arch);
  if (options.output) write_binary(*options.output, kernel.binary);

  Report report;
  report_problem(report, options.problem);
  report.say("arch", fmt::format("{} (planned for the {})", options.arch, hardware.name));
  report.set("/arch", options.arch);
  report_plan(report, plan, hardware);
  report_kernel(report, source.name, kernel);
  const std::string size = size_text(static_cast<double>(kernel.binary.size()));
  report.say(amd ? "code object" : "cubin",
             options.output ? fmt::format("{}, in {}", size, *options.output) : size + "; -o FILE writes it");
  report.set("/output", options.output ? Report::Value(*options.output) : nullptr);
  if (options.describe) report_for_loader(report, options.problem, hardware, source.name);
  return report;
}

}  // namespace kachel::detail::cli
