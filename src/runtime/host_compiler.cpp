#include "runtime/host_compiler.hpp"

#include <fmt/format.h>
#include <sys/utsname.h>

#include <iterator>
#include <map>
#include <mutex>
#include <sstream>
#include <utility>

#include "runtime/embedded_headers.hpp"
#include "runtime/environment.hpp"
#include "runtime/files.hpp"
#include "runtime/process.hpp"
#include "sim/check/sites.hpp"

namespace kachel::detail {
namespace {

using Command = std::vector<std::string>;

constexpr std::string_view kHowToGetOne =
    "Install one (on Debian or Ubuntu: sudo apt-get install g++), or set KACHEL_CXX to its path.";

/// A setting is a program, whose path may have spaces, or else a program and its first arguments.
Command command_from(const char* variable, const std::string& setting) {
  if (const auto program = find_program(setting)) return {*program};
  std::istringstream words(setting);
  Command command(std::istream_iterator<std::string>(words), {});
  const auto program = command.empty() ? std::nullopt : find_program(command.front());
  if (!program) {
    throw Unavailable(fmt::format("the simulator needs a C++20 compiler, and {} is '{}', which is no program. {}",
                                  variable, setting, kHowToGetOne));
  }
  command.front() = *program;
  return command;
}

Command find_command() {
  for (const char* variable : {"KACHEL_CXX", "CXX"}) {
    if (const auto setting = environment(variable)) return command_from(variable, *setting);
  }
  for (const char* name : {"c++", "g++", "clang++"}) {
    if (const auto program = find_program(name)) return {*program};
  }
  throw Unavailable(fmt::format(
      "the simulator needs a C++20 compiler, and none of c++, g++ and clang++ is on the PATH. {}", kHowToGetOne));
}

Command with(Command command, const Command& arguments) {
  command.insert(command.end(), arguments.begin(), arguments.end());
  return command;
}

std::string version_of(const Command& command) {
  static std::mutex mutex;
  static std::map<Command, std::string> versions;
  const std::scoped_lock lock(mutex);
  if (const auto known = versions.find(command); known != versions.end()) return known->second;
  const ProcessResult result = run_process(with(command, {"--version"}));
  if (!result.succeeded) {
    throw Unavailable(fmt::format("the simulator needs a C++20 compiler, and '{} --version' failed. {}\n{}",
                                  command.front(), kHowToGetOne, result.output));
  }
  return versions[command] = result.output.substr(0, result.output.find('\n'));
}

/// Machines with different processors can share a home folder and a compiler's version.
std::string processor() {
  utsname system = {};
  uname(&system);
  return system.machine;
}

/// The temporary folder is gone by the time that someone reads the log.
std::string without(std::string text, const std::string& part) {
  for (auto at = text.find(part); at != std::string::npos; at = text.find(part, at)) text.erase(at, part.size());
  return text;
}

Compilation run_compiler(const Command& command, const KernelSource& source) {
  const TemporaryFolder folder;
  const std::string prefix = folder.path().string() + "/";
  const std::string input = prefix + "kernel.cpp";
  const std::string output = prefix + "kernel.so";
  for (const EmbeddedHeader& header : embedded_headers()) write_file(prefix + header.name, header.text);
  write_file(input, source.text);

  ProcessResult result = run_process(
      with(command, {"-I", prefix, "-fmacro-prefix-map=" + prefix + "=",
                     fmt::format("-fdebug-prefix-map={}={}", prefix, sim::kDebugBuildFolder), input, "-o", output}));
  std::string log = without(std::move(result.output), prefix);
  auto library = read_file(output);
  if (!result.succeeded || !library) {
    throw Error(
        fmt::format("{} could not compile the kernel {} for the simulator:\n{}", command.front(), source.name, log));
  }
  return {.binary = *std::move(library), .log = std::move(log)};
}

}  // namespace

HostCompiler find_host_compiler() {
  const Command command = find_command();
  return {command, version_of(command)};
}

Compilation compile_for_simulator(const KernelSource& source, Arch arch, DebugInfo debug_info) {
  const HostCompiler compiler = find_host_compiler();
  // The checker finds an instruction's callers by the frame pointers.
  Command command =
      with(compiler.command, {"-std=c++20", "-O1", "-fPIC", "-shared", "-fvisibility=hidden", "-fno-strict-aliasing",
                              "-ffp-contract=off", "-fno-omit-frame-pointer", "-fno-optimize-sibling-calls",
                              fmt::format("-DKACHEL_ARCH={}", traits_of(arch).name)});
  if (debug_info == DebugInfo::lines) command = with(command, {"-gdwarf-4", "-g1"});
  const std::string key = cache_key(source, compiler.version + " " + processor(), command);
  return cached(key, [&] { return run_compiler(command, source); });
}

}  // namespace kachel::detail
