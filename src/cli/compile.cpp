// Implements `kachel compile`.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <fstream>

#include "base/parallel.hpp"
#include "cli/call_flags.hpp"
#include "cli/commands.hpp"
#include "cli/loader_report.hpp"
#include "cli/problem.hpp"
#include "runtime/compile_for.hpp"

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

void report_arch(Report& report, const std::string& arch, const Hardware& hardware) {
  report.say("arch", fmt::format("{} (planned for the {})", arch, hardware.name));
  report.set("/arch", arch);
}

void report_kernel(Report& report, const std::string& pointer, const std::string& name, const CompiledKernel& kernel) {
  const KernelResources& used = kernel.resources;
  report.say("kernel", fmt::format("{}: {} registers, {} bytes spilled, a stack frame of {} bytes", name,
                                   used.registers, used.spill_bytes, used.stack_frame_bytes));
  if (used.notes.empty()) report.say("notes", "none");
  for (const std::string& note : used.notes) report.say("notes", note);
  report.say("compiled", fmt::format("in {:.2f} s{}", kernel.seconds, kernel.from_cache ? ", earlier (cached)" : ""));
  report.set(pointer + "/name", name);
  report.set(pointer + "/registers", used.registers);
  report.set(pointer + "/spill_bytes", used.spill_bytes);
  report.set(pointer + "/stack_frame_bytes", used.stack_frame_bytes);
  report.set(pointer + "/notes", used.notes);
  report.set(pointer + "/bytes", std::ssize(kernel.binary));
  report.set(pointer + "/compile_seconds", kernel.seconds);
  report.set(pointer + "/from_cache", kernel.from_cache);
}

void save_and_report(Report& report, const std::string& pointer, const CompiledKernel& kernel, const Hardware& hardware,
                     const std::optional<std::string>& file) {
  if (file) write_binary(*file, kernel.binary);
  const std::string size = size_text(static_cast<double>(kernel.binary.size()));
  report.say(is_amd(hardware.arch) ? "code object" : "cubin",
             file ? fmt::format("{}, in {}", size, *file) : size + "; -o FILE writes it");
  report.set(pointer + "/output", file ? Report::Value(*file) : nullptr);
}

/// A product with an empty C launches nothing, and gets the kernel of the smallest one that does.
op::Rehearsal rehearse_nonempty(ProblemOptions problem, const Hardware& hardware) {
  const bool was_empty = is_empty(problem);
  problem.m = std::max<std::int64_t>(problem.m, 1);
  problem.n = std::max<std::int64_t>(problem.n, is_gated(problem) ? 2 : 1);
  problem.batch = std::max<std::int64_t>(problem.batch, 1);
  op::Rehearsal rehearsal = rehearse(describe_gemm(problem), hardware);
  if (!was_empty) return rehearsal;
  rehearsal.steps = {rehearsal.steps.back()};
  rehearsal.steps.back().shape.blocks = 0;
  rehearsal.scratch_bytes = 0;
  return rehearsal;
}

}  // namespace

Report compile_gemm(const ProblemOptions& problem, const CompileOptions& options) {
  const Description description = describe_gemm(problem);
  const Hardware hardware = hardware_for(options.arch);
  const op::Rehearsal rehearsal = rehearse_nonempty(problem, hardware);
  const KernelSource source = rehearsal.steps.back().source();
  const CompiledKernel kernel = compile_for(options.arch, source);
  Report report;
  report_problem(report, problem);
  report_arch(report, options.arch, hardware);
  report_plan(report, rehearsal);
  report_kernel(report, "/kernel", source.name, kernel);
  save_and_report(report, "", kernel, hardware, options.output);
  if (options.for_loader) report_for_loader(report, description, hardware, source.name);
  return report;
}

Report compile_operator(const CallOptions& call, const CompileOptions& options) {
  const Description description = describe_call(call, op::SampleSize::large);
  const Hardware hardware = hardware_for(options.arch);
  const op::Rehearsal rehearsal = rehearse(description, hardware);
  const std::vector<KernelSource> sources = rehearsal.kernels();
  std::error_code ignored;
  const bool to_folder = options.output && std::filesystem::is_directory(*options.output, ignored);
  if (options.output && !to_folder && sources.size() != 1) {
    throw BadCall(fmt::format("-o is '{}', but this call has {} kernels. Give a folder that exists", *options.output,
                              sources.size()));
  }
  std::vector<CompiledKernel> kernels(sources.size());
  in_parallel(sources.size(), [&](std::size_t i) { kernels[i] = compile_for(options.arch, sources[i]); });
  Report report;
  report_call(report, description);
  report_arch(report, options.arch, hardware);
  report_launches(report, rehearsal);
  report.set("/kernels", Report::List());
  for (std::size_t i = 0; i < kernels.size(); ++i) {
    const std::string pointer = fmt::format("/kernels/{}", i);
    std::optional<std::string> file = options.output;
    if (to_folder) *file += fmt::format("/{}-{}.{}", i, sources[i].name, is_amd(hardware.arch) ? "hsaco" : "cubin");
    report_kernel(report, pointer, sources[i].name, kernels[i]);
    save_and_report(report, pointer, kernels[i], hardware, file);
  }
  return report;
}

}  // namespace kachel::detail::cli
