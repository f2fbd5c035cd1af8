#include "runtime/nvrtc_library.hpp"

#include <fmt/format.h>

#include <csignal>
#include <optional>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "base/dynamic_library.hpp"
#include "base/environment.hpp"
#include "base/files.hpp"
#include "base/once.hpp"
#include "kachel/kachel.hpp"
#include "runtime/cuda_driver.hpp"
#include "runtime/nvrtc.hpp"

namespace kachel::detail {
namespace {

namespace fs = std::filesystem;

/// Up to 12.2 there is no __builtin_bit_cast, and 12.3 compiles the dropped branch of some `if constexpr` in a lambda.
constexpr std::pair kOldestVersion = {12, 4};
constexpr std::string_view kTooOld = "but the oldest that works is";
constexpr std::string_view kHowToGetIt =
    "Install the CUDA toolkit 12.4 or later, or for Python NVIDIA's package (pip install nvidia-cuda-nvrtc, or "
    "nvidia-cuda-nvrtc-cu12 for a CUDA 12 driver), or set KACHEL_NVRTC to the path of libnvrtc.so.";

/// Only use them under a ProcessLock. They are never destroyed: another thread may be compiling when the process exits.
std::vector<fs::path>& added_folders() {
  static auto& folders = *new std::vector<fs::path>;
  return folders;
}

fs::path file_of(const Nvrtc& library) {
  Dl_info info = {};
  std::error_code ignored;
  return dladdr(reinterpret_cast<void*>(library.version), &info) != 0 ? fs::absolute(info.dli_fname, ignored) : "";
}

/// NVRTC opens its builtins by name, which fails if they are off the loader's path, unless they are loaded already.
void load_builtins(const Nvrtc& library) {
  const std::string name = fmt::format("libnvrtc-builtins.so.{}.{}", library.major, library.minor);
  if (DynamicLibrary(library.path.parent_path() / name).is_open()) return;
  std::error_code ignored;
  const DynamicLibrary beside_link_target(fs::canonical(library.path, ignored).parent_path() / name);
}

/// While it compiles, NVRTC takes SIGINT and SIGTERM for itself and ends the process on either. Afterwards it restores
/// the handlers without their flags. No option turns that off, so it gets this in place of signal().
sighandler_t leave_signal_alone(int /*signal*/, sighandler_t /*handler*/) { return SIG_DFL; }

std::optional<Nvrtc> open(const fs::path& path, std::string& failure) {
  DynamicLibrary file(path);
  Nvrtc library;
  file.find("nvrtcGetErrorString", library.error_text);
  file.find("nvrtcVersion", library.version);
  file.find("nvrtcCreateProgram", library.create_program);
  file.find("nvrtcDestroyProgram", library.destroy_program);
  file.find("nvrtcCompileProgram", library.compile);
  file.find("nvrtcGetProgramLogSize", library.log_size);
  file.find("nvrtcGetProgramLog", library.log);
  file.find("nvrtcGetCUBINSize", library.cubin_size);
  file.find("nvrtcGetCUBIN", library.cubin);
  failure = file.failure();
  if (!failure.empty()) return std::nullopt;
  if (library.version(&library.major, &library.minor) != 0 ||
      std::pair(library.major, library.minor) < kOldestVersion) {
    failure = fmt::format("{} is NVRTC {}.{}, {} {}.{}", file_of(library).string(), library.major, library.minor,
                          kTooOld, kOldestVersion.first, kOldestVersion.second);
    return std::nullopt;
  }
  file.redirect_calls("signal", reinterpret_cast<void*>(&leave_signal_alone));
  library.path = file_of(library);
  load_builtins(library);
  return library;
}

/// The empty path stands for the loader's own search.
std::vector<fs::path> folders_to_search() {
  std::vector<fs::path> folders = {""};
  for (const auto& toolkit : {environment("CUDA_HOME"), environment("CUDA_PATH"), {"/usr/local/cuda"}}) {
    if (toolkit) folders.insert(folders.end(), {fs::path(*toolkit) / "lib64", fs::path(*toolkit) / "lib"});
  }
  const ProcessLock lock;
  folders.insert(folders.end(), added_folders().begin(), added_folders().end());
  return folders;
}

Nvrtc find() {
  std::string failure;
  if (const auto path = environment("KACHEL_NVRTC")) {
    if (auto library = open(*path, failure)) return *std::move(library);
    throw Unavailable(
        fmt::format("no NVRTC: KACHEL_NVRTC is '{}', which cannot be used ({}). {}", *path, failure, kHowToGetIt));
  }
  // A driver cannot load what a later major version has compiled.
  const bool driver_is_12 = cuda::driver_version() / 1000 == 12;
  std::string reason =
      "libnvrtc.so.13 or .12 is not on the loader's path, nor under CUDA_HOME, CUDA_PATH or /usr/local/cuda";
  bool saw_an_old_one = false;
  for (const int major : driver_is_12 ? std::vector{12, 13} : std::vector{13, 12}) {
    for (const fs::path& folder : folders_to_search()) {
      if (auto library = open(folder / fmt::format("libnvrtc.so.{}", major), failure)) return *std::move(library);
      if (failure.find(kTooOld) != std::string::npos && !std::exchange(saw_an_old_one, true)) reason = failure;
    }
    if (saw_an_old_one && driver_is_12) break;
  }
  throw Unavailable(fmt::format("no NVRTC, which compiles kernels for the GPU: {}. {}", reason, kHowToGetIt));
}

/// The loader keeps the file's pages once its folder is gone.
Nvrtc load_copy_of(const Nvrtc& original) {
  try {
    const TemporaryFolder folder;
    const fs::path copy = folder.path() / original.path.filename();
    fs::copy_file(original.path, copy);
    std::string failure;
    return open(copy, failure).value_or(original);
  } catch (const std::runtime_error&) {
    return original;
  }
}

}  // namespace

const Nvrtc& nvrtc() {
  static Once<Nvrtc> library;
  return library.get(find);
}

const Nvrtc& nvrtc_instance(int number) {
  static Memo<int, Nvrtc> copies;
  return number == 0 ? nvrtc() : copies.get(number, [] { return load_copy_of(nvrtc()); });
}

void add_nvrtc_folder(const fs::path& folder) {
  const ProcessLock lock;
  added_folders().push_back(folder);
}

}  // namespace kachel::detail
