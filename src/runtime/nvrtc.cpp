#include "runtime/nvrtc.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <memory>
#include <span>
#include <system_error>
#include <utility>

#include "base/interrupt.hpp"
#include "base/once.hpp"
#include "base/parallel.hpp"
#include "runtime/cache.hpp"
#include "runtime/embedded_headers.hpp"
#include "runtime/nvrtc_library.hpp"

namespace kachel::detail {
namespace {

constexpr std::string_view kDigits = "0123456789";

/// Fails on "compute_90" too, for which NVRTC would give no cubin.
void check_gpu_arch(std::string_view gpu_arch) {
  constexpr std::string_view kPrefix = "sm_";
  int capability = 0;
  if (gpu_arch.starts_with(kPrefix)) {
    std::from_chars(gpu_arch.data() + kPrefix.size(), gpu_arch.data() + gpu_arch.size(), capability);
  }
  if (capability < 80) {
    throw BadCall(fmt::format("the GPU architecture is '{}'. Use sm_80 or a later one, such as sm_90a.", gpu_arch));
  }
}

class Program {
 public:
  Program(const Nvrtc& library, const KernelSource& source) : library_(library) {
    std::vector<const char*> names;
    std::vector<const char*> texts;
    for (const EmbeddedHeader* header : headers_for(source.text)) {
      names.push_back(header->name);
      texts.push_back(header->text);
    }
    check(library_.create_program(&program_, source.text.c_str(), "kernel.cu", static_cast<int>(names.size()),
                                  texts.data(), names.data()));
  }

  Program(const Program&) = delete;
  Program& operator=(const Program&) = delete;
  ~Program() { library_.destroy_program(&program_); }

  int compile(const std::vector<std::string>& options) {
    std::vector<const char*> words(options.size());
    std::ranges::transform(options, words.begin(), [](const std::string& option) { return option.c_str(); });
    return library_.compile(program_, static_cast<int>(words.size()), words.data());
  }

  std::string log() const {
    std::string text = read(library_.log_size, library_.log);
    std::erase(text, '\0');
    return text;
  }

  std::string cubin() const { return read(library_.cubin_size, library_.cubin); }

 private:
  void check(int result) const {
    if (result != 0) throw Error(fmt::format("NVRTC failed: {}", library_.error_text(result)));
  }

  std::string read(decltype(Nvrtc::log_size) get_size, decltype(Nvrtc::log) get_bytes) const {
    std::size_t size = 0;
    check(get_size(program_, &size));
    std::string bytes(size, '\0');
    check(get_bytes(program_, bytes.data()));
    return bytes;
  }

  const Nvrtc& library_;
  Nvrtc::Program program_ = nullptr;
};

std::vector<std::string> options_for(const Nvrtc& library, std::string_view gpu_arch) {
  std::vector<std::string> options = {"-std=c++20", fmt::format("-arch={}", gpu_arch), "-default-device",
                                      "--ptxas-options=-v"};
  // From 12.9 on NVRTC has a cache of its own, and a hit there would skip ptxas and its report.
  if (std::pair(library.major, library.minor) >= std::pair(12, 9)) options.emplace_back("--no-cache");
  return options;
}

/// NVRTC tells no patch level, but the size of its file does.
std::string exact_version(const Nvrtc& library) {
  std::error_code ignored;
  return fmt::format("NVRTC {}.{} {}", library.major, library.minor, std::filesystem::file_size(library.path, ignored));
}

/// Counts a compile against an instance of NVRTC. Each instance runs one front end at a time, which is a third of a
/// compile, so further cores need further instances. A fork during a compile would leave that lock taken in the child.
class RunningCompile {
 public:
  RunningCompile() {
    const auto usable = std::span(counts).first(std::min(ceil_div(parallel_workers(), kCoresOfEach), counts.size()));
    const ProcessLock lock;
    if (std::ranges::max(counts) > 0 && process != getpid()) {
      throw Unavailable(
          "this process was forked while NVRTC was compiling, so it cannot compile for the GPU. Start it with spawn or "
          "forkserver, as CUDA needs too.");
    }
    process = getpid();
    const auto with_room = std::ranges::find_if(usable, [](std::size_t count) { return count < kCoresOfEach; });
    instance_ = (with_room != usable.end() ? with_room : std::ranges::min_element(usable)) - usable.begin();
    ++counts.at(instance_);
  }

  RunningCompile(const RunningCompile&) = delete;
  RunningCompile& operator=(const RunningCompile&) = delete;

  ~RunningCompile() {
    const ProcessLock lock;
    --counts.at(instance_);
  }

  const Nvrtc& library() const { return nvrtc_instance(static_cast<int>(instance_)); }

 private:
  static constexpr std::size_t kCoresOfEach = 3;
  static constexpr std::size_t kMostInstances = 5;

  static inline std::array<std::size_t, kMostInstances> counts{};
  static inline pid_t process = 0;  ///< They run in this one.
  std::size_t instance_ = 0;
};

Compilation run_compiler(const KernelSource& source, std::string_view gpu_arch) {
  const RunningCompile running;
  const Nvrtc& library = running.library();
  Program program(library, source);
  const int result = program.compile(options_for(library, gpu_arch));
  if (result == Nvrtc::kInvalidOption) {
    throw BadCall(
        fmt::format("NVRTC {}.{} cannot compile for '{}'. Use a name such as sm_80 or sm_90a, or a later NVRTC.\n{}",
                    library.major, library.minor, gpu_arch, program.log()));
  }
  if (result != 0) {
    throw CompileError(fmt::format("NVRTC could not compile the kernel {} for {} ({}):\n{}", source.name, gpu_arch,
                                   library.error_text(result), program.log()));
  }
  return {.binary = program.cubin(), .log = program.log()};
}

Compilation run_compiler_interruptibly(const KernelSource& source, std::string_view gpu_arch) {
  const auto result = std::make_shared<Compilation>();
  run_or_abandon([result, source, arch = std::string(gpu_arch)] { *result = run_compiler(source, arch); });
  return std::move(*result);
}

/// The 12 of "12 bytes stack frame" for the label " bytes stack frame", or 0.
int number_before(std::string_view line, std::string_view label) {
  const std::size_t end = line.find(label);
  if (end == std::string_view::npos) return 0;
  const std::size_t begin = line.substr(0, end).find_last_not_of(kDigits) + 1;  // npos + 1 is the line's start
  int number = 0;
  std::from_chars(line.data() + begin, line.data() + end, number);
  return number;
}

bool is_note(std::string_view line) {
  const auto has = [&](std::string_view part) { return line.find(part) != std::string_view::npos; };
  // Each reason for ignoring setmaxnreg has a code of its own.
  return has("(C751") || has("(C7508)") || has("'setmaxnreg' ignored") || has("instructions are serialized");
}

}  // namespace

CompiledKernel compile_cuda(const KernelSource& source, std::string_view gpu_arch) {
  check_gpu_arch(gpu_arch);
  const Nvrtc& library = nvrtc();
  const std::string key = cache_key(source, exact_version(library), options_for(library, gpu_arch));
  Compilation result = cached(key, [&] { return run_compiler_interruptibly(source, gpu_arch); });
  KernelResources resources = parse_resources(result.log);
  return {std::move(result.binary), std::move(result.log), result.seconds, result.from_cache, std::move(resources)};
}

KernelResources parse_resources(std::string_view log) {
  KernelResources resources;
  while (!log.empty()) {
    const std::string_view line = log.substr(0, log.find('\n'));
    log.remove_prefix(std::min(log.size(), line.size() + 1));
    if (is_note(line)) resources.notes.emplace_back(line);
    if (!line.starts_with("ptxas") && !line.ends_with("spill loads")) continue;  // a warning quotes the source
    resources.registers = std::max(resources.registers, number_before(line, " registers"));
    resources.stack_frame_bytes = std::max(resources.stack_frame_bytes, number_before(line, " bytes stack frame"));
    resources.spill_bytes += number_before(line, " bytes spill stores");
  }
  return resources;
}

}  // namespace kachel::detail
