#include "runtime/sim_target.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <optional>
#include <tuple>

#include "base/dynamic_library.hpp"
#include "base/environment.hpp"
#include "base/files.hpp"
#include "base/interrupt.hpp"
#include "base/once.hpp"
#include "base/parallel.hpp"
#include "base/sha256.hpp"
#include "runtime/host_compiler.hpp"
#include "runtime/kernel_table.hpp"
#include "runtime/sim_units.hpp"
#include "sim/checked_scope.hpp"
#include "sim/simulator.hpp"

namespace kachel::detail {
namespace {

constexpr std::size_t kAlignment = 256;

std::atomic<std::optional<Completion>> chosen_completion;
std::atomic<SimLoadHook> before_loading = nullptr;

Completion completion_from_environment() {
  const std::string setting = environment("KACHEL_SIM_COMPLETION").value_or("late");
  if (setting == "early") return Completion::early;
  if (setting == "late") return Completion::late;
  throw BadCall(fmt::format("KACHEL_SIM_COMPLETION is '{}'. Set it to early or late.", setting));
}

Completion completion() {
  if (const auto chosen = chosen_completion.load()) return *chosen;
  static const Completion at_start = completion_from_environment();
  return at_start;
}

/// Loads a private copy, so that nothing that happens to the cache later can pull the code from under a running kernel.
DynamicLibrary open_copy(const std::string& name, const std::string& binary) {
  const TemporaryFolder folder;
  // The loader takes a path that it has seen for the library that it saw there, and a folder's name can come again.
  const std::filesystem::path path = folder.path() / (sha256(binary) + ".so");
  write_file(path, binary);
  DynamicLibrary library(path);
  if (!library.is_open()) {
    throw Error(fmt::format("cannot load the kernel {}: {}. If that folder is mounted noexec, set TMPDIR to another.",
                            name, library.failure()));
  }
  return library;
}

sim::Entry entry_at(const KernelPlace& place, Arch arch) {
  static Memo<std::tuple<Arch, std::string>, DynamicLibrary> libraries;
  DynamicLibrary library = libraries.get(std::tie(arch, place.unit.text), [&] {
    return open_copy(place.symbol, compile_for_simulator(place.unit, arch).binary);
  });
  sim::Entry entry = nullptr;
  library.find(place.symbol.c_str(), entry);
  if (entry == nullptr) {
    throw Error(fmt::format("the source has no kernel {0}. Add KACHEL_EXPORT_KERNEL({0}, ...) to it.", place.symbol));
  }
  return entry;
}

class SimKernel final : public Kernel {
 public:
  SimKernel(const KernelPlace& place, const Hardware& hardware)
      : source_(place.unit), entry_(entry_at(place, hardware.arch)), hardware_(hardware) {}

  void launch(const Launch& launch) const override {
    // Only a finding or a count needs lines, so only they pay for the debug information.
    const auto debug_build = [this] { return compile_for_simulator(source_, hardware_.arch, DebugInfo::lines).binary; };
    const auto run = [&] { sim::run(entry_, launch, hardware_, completion(), debug_build); };
    // A kernel keeps its machine in a thread-local variable, and the interrupted launch may be in the same library.
    if (is_in_interrupt_hook()) return in_parallel(1, [&](std::size_t) { run(); });
    run();
  }

 private:
  KernelSource source_;
  sim::Entry entry_;
  const Hardware& hardware_;
};

class SimTarget final : public Target {
 public:
  explicit SimTarget(Arch arch)
      : name_(fmt::format("sim:{}", traits_of(arch).name)), hardware_(typical_hardware(arch)) {}

  const std::string& name() const override { return name_; }
  Device device() const override { return Device::cpu(); }
  const Hardware& hardware() const override { return hardware_; }

  const Kernel& kernel(const KernelSource& source) override {
    return kernels_.find_or_load(source, [&] {
      if (const auto hook = before_loading.load()) hook(source, hardware_.arch);
      return std::make_unique<SimKernel>(place_of(source, hardware_.arch), hardware_);
    });
  }

  std::shared_ptr<void> allocate(std::size_t bytes) override {
    void* data = nullptr;
    if (posix_memalign(&data, kAlignment, std::max<std::size_t>(bytes, 1)) != 0) {
      throw Error(fmt::format("{} is out of memory: cannot allocate {} bytes", name_, bytes));
    }
    return {data, [](void* memory) { std::free(memory); }};
  }

  void fill(void* data, std::uint8_t value, std::size_t bytes, Stream /*stream*/) override {
    if (bytes != 0) std::memset(data, value, bytes);
  }

  void upload(void* to, const void* from_host, std::size_t bytes, Stream /*stream*/) override {
    if (bytes != 0) std::memcpy(to, from_host, bytes);
  }

  void download(void* to_host, const void* from, std::size_t bytes, Stream /*stream*/) override {
    if (bytes != 0) std::memcpy(to_host, from, bytes);
  }

  void synchronize() override {}  // a simulated launch has ended when it returns
  bool is_capturing(Stream /*stream*/) override { return false; }

  TensorMap make_tensor_map(const TensorMapSpec& spec) override { return sim::make_tensor_map(spec); }

  double time_graph(const std::function<void(Stream)>& /*enqueue*/, Replays /*replays*/) override {
    throw BadCall(
        fmt::format("the target is {}, and a simulator's speed means nothing. Time kernels on a GPU.", name_));
  }

 private:
  std::string name_;
  Hardware hardware_;
  KernelTable kernels_;
};

}  // namespace

Target& sim_target(Arch arch) {
  static std::array<Once<SimTarget>, std::size(kAllArchs)> targets;
  return targets.at(static_cast<std::size_t>(arch)).get([arch] { return SimTarget(arch); });
}

void launch_on_simulator(Arch arch, sim::Entry entry, const Launch& launch) {
  const sim::CheckedScope checked;
  sim::run(entry, launch, sim_target(arch).hardware(), completion());
}

void set_sim_load_hook(SimLoadHook hook) { before_loading = hook; }

void set_sim_completion(Completion completion) { chosen_completion = completion; }

}  // namespace kachel::detail
