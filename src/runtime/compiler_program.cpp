#include "runtime/compiler_program.hpp"

#include <fmt/format.h>

#include <charconv>
#include <iterator>
#include <sstream>
#include <utility>

#include "base/environment.hpp"
#include "base/files.hpp"
#include "base/once.hpp"
#include "runtime/embedded_headers.hpp"
#include "sim/check/sites.hpp"

namespace kachel::detail {
namespace {

/// The temporary folder is gone by the time that someone reads the log.
std::string without(std::string text, const std::string& part) {
  for (auto at = text.find(part); at != std::string::npos; at = text.find(part, at)) text.erase(at, part.size());
  return text;
}

}  // namespace

void CompilerNeed::refuse(std::string_view reason, std::string_view output) const {
  throw Unavailable(fmt::format("{}, and {}. {}{}{}", need, reason, remedy, output.empty() ? "" : "\n", output));
}

Command with(Command command, const Command& arguments) {
  command.insert(command.end(), arguments.begin(), arguments.end());
  return command;
}

std::optional<Command> command_in(const char* variable, const CompilerNeed& need) {
  const auto setting = environment(variable);
  if (!setting) return std::nullopt;
  if (const auto program = find_program(*setting)) return Command{*program};
  std::istringstream words(*setting);
  Command command(std::istream_iterator<std::string>(words), {});
  const auto program = command.empty() ? std::nullopt : find_program(command.front());
  if (!program) need.refuse(fmt::format("{} is '{}', which is no program", variable, *setting));
  command.front() = *program;
  return command;
}

ProcessResult ask(const Command& command, const std::string& question) {
  static Memo<Command, ProcessResult> answers;
  const Command asking = with(command, {question});
  Once<ProcessResult>& answer = answers.slot(asking);
  if (const ProcessResult* known = answer.find()) return *known;
  ProcessResult result = run_process(asking);
  if (!result.succeeded) return result;
  return answer.get([&] { return ProcessResult{true, result.output.substr(0, result.output.find('\n'))}; });
}

std::optional<int> clang_version(const CompilerProgram& compiler) {
  constexpr std::string_view kLabel = "clang version ";
  const std::string& text = compiler.version;
  const std::size_t label = text.find(kLabel);
  if (label == std::string::npos) return std::nullopt;
  int major = 0;
  std::from_chars(text.data() + label + kLabel.size(), text.data() + text.size(), major);
  return major;
}

CompilerProgram identify(const Command& command, const CompilerNeed& need) {
  ProcessResult version = ask(command, "--version");
  if (!version.succeeded) need.refuse(fmt::format("'{} --version' failed", command.front()), version.output);
  CompilerProgram compiler = {command, std::move(version.output)};
  if (const auto major = clang_version(compiler); major && *major < need.oldest_clang) {
    need.refuse(fmt::format("{} is clang {}, but the oldest that works is clang {}", command.front(), *major,
                            need.oldest_clang));
  }
  return compiler;
}

Compilation run_compiler(const Command& command, const KernelSource& source, std::string_view target) {
  const TemporaryFolder folder;
  const std::string prefix = folder.path().string() + "/";
  const std::string input = prefix + "kernel.cpp";
  const std::string output = prefix + "kernel.so";
  for (const EmbeddedHeader* header : headers_for(source.text)) write_file(prefix + header->name, header->text);
  write_file(input, source.text);

  ProcessResult result = run_process(
      with(command, {"-I", prefix, "-fmacro-prefix-map=" + prefix + "=",
                     fmt::format("-fdebug-prefix-map={}={}", prefix, sim::kDebugBuildFolder), input, "-o", output}));
  std::string log = without(std::move(result.output), prefix);
  auto binary = read_file(output);
  if (!result.succeeded || !binary) {
    throw CompileError(
        fmt::format("{} could not compile the kernel {} for {}:\n{}", command.front(), source.name, target, log));
  }
  return {.binary = *std::move(binary), .log = std::move(log)};
}

}  // namespace kachel::detail
