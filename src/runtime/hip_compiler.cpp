#include "runtime/hip_compiler.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <utility>

#include "base/environment.hpp"
#include "runtime/cache.hpp"

namespace kachel::detail {
namespace {

constexpr CompilerNeed kNeed = {.need = "AMD's GPUs need clang and its linker lld",
                                .remedy =
                                    "Install them (sudo apt-get install clang-22 lld-22) or ROCm 6.4 or later, or set "
                                    "KACHEL_HIP_COMPILER to a clang++.",
                                .oldest_clang = 19};

/// Debian's comes first: it is the one that the tests read the machine code of.
std::vector<Command> candidates() {
  if (auto command = command_in("KACHEL_HIP_COMPILER", kNeed)) return {*std::move(command)};
  const std::string rocm = environment("ROCM_PATH").value_or("/opt/rocm");
  std::vector<Command> found;
  for (const std::string& name : Command{"clang++-22", rocm + "/llvm/bin/clang++", "amdclang++"}) {
    if (const auto program = find_program(name)) found.push_back({*program});
  }
  if (found.empty()) kNeed.refuse(fmt::format("there is no clang++-22 or amdclang++ on the PATH, nor one in {}", rocm));
  return found;
}

/// clang answers with the bare name if it has none.
bool has_linker(const Command& command) {
  const ProcessResult linker = ask(command, "-print-prog-name=lld");
  return linker.succeeded && find_program(linker.output);
}

/// Version 5 of the code object is the one that every ROCm with these GPUs loads. Without a unit's ID, which is a hash
/// of the temporary path, the same source gives the same bytes. The vectoriser would pair up the scaling of partial
/// sums, and keep so many of those waiting that they spill.
Command options_for(Arch arch) {
  return {"-xhip",
          "-std=c++20",
          "-O3",
          "-fno-slp-vectorize",
          fmt::format("--offload-arch={}", traits_of(arch).name),
          "--offload-device-only",
          "--no-gpu-bundle-output",
          "-nogpuinc",
          "-nogpulib",
          "-mcode-object-version=5",
          "-fuse-cuid=none",
          "-Rpass-analysis=kernel-resource-usage"};
}

/// Tells a compiler that is too old from a source that is wrong.
void require_support(const CompilerProgram& compiler, Arch arch) {
  const ProcessResult dry_run = run_process(with(with(compiler.command, options_for(arch)), {"-###", "/dev/null"}));
  if (dry_run.succeeded && dry_run.output.find("error: ") == std::string::npos) return;
  kNeed.refuse(fmt::format("{} cannot compile for {}", compiler.version, traits_of(arch).name), dry_run.output);
}

Compilation run_clang(const CompilerProgram& compiler, const KernelSource& source, Arch arch) {
  try {
    return run_compiler(with(compiler.command, options_for(arch)), source, traits_of(arch).name);
  } catch (const Error&) {
    require_support(compiler, arch);
    throw;
  }
}

/// The largest 12 of any "remark:     VGPRs: 12" for the label "VGPRs", or 0.
int remarked(std::string_view log, std::string_view label) {
  const std::string start = fmt::format("remark:     {}: ", label);
  int largest = 0;
  for (auto at = log.find(start); at != std::string_view::npos; at = log.find(start, at + 1)) {
    int number = 0;
    std::from_chars(log.data() + at + start.size(), log.data() + log.size(), number);
    largest = std::max(largest, number);
  }
  return largest;
}

}  // namespace

std::optional<Arch> amd_arch_named(std::string_view name) {
  for (const Arch arch : kAllArchs) {
    if (is_amd(arch) && name == traits_of(arch).name) return arch;
  }
  return std::nullopt;
}

CompilerProgram find_hip_compiler() {
  const std::vector<Command> commands = candidates();
  const auto complete = std::ranges::find_if(commands, has_linker);
  if (complete == commands.end()) kNeed.refuse(fmt::format("{} finds no lld", commands.front().front()));
  return identify(*complete, kNeed);
}

CompiledKernel compile_hip(const KernelSource& source, Arch arch) {
  if (!is_amd(arch)) {
    throw BadCall(fmt::format("the architecture is {}. Use gfx942, gfx950 or gfx1201.", traits_of(arch).name));
  }
  const CompilerProgram compiler = find_hip_compiler();
  const std::string key = cache_key(source, compiler.version, with(compiler.command, options_for(arch)));
  Compilation result = cached(key, [&] { return run_clang(compiler, source, arch); });
  KernelResources resources = parse_hip_resources(result.log);
  return {std::move(result.binary), std::move(result.log), result.seconds, result.from_cache, std::move(resources)};
}

KernelResources parse_hip_resources(std::string_view log) {
  constexpr int kRegisterBytes = 4;
  return {.registers = remarked(log, "VGPRs") + remarked(log, "AGPRs"),
          .spill_bytes = kRegisterBytes * remarked(log, "VGPRs Spill"),
          .stack_frame_bytes = remarked(log, "ScratchSize [bytes/lane]")};
}

}  // namespace kachel::detail
