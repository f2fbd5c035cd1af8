#include "runtime/hip_runtime.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <vector>

#include "base/dynamic_library.hpp"
#include "base/environment.hpp"
#include "base/once.hpp"
#include "kachel/kachel.hpp"

namespace kachel::detail::hip {
namespace {

struct Runtime {
  Api api = {};
  bool installed = false;
  int devices = 0;
  std::string why_none = {};
};

/// A copy that the process has loaded comes first: a framework brings its own, and its streams mean nothing to another.
std::vector<std::string> candidates() {
  if (const auto path = environment("KACHEL_HIP_LIBRARY")) return {*path};
  std::vector<std::string> names = {"libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so",
                                    environment("ROCM_PATH").value_or("/opt/rocm") + "/lib/libamdhip64.so",
                                    "libamdhip64.so.5"};
  const auto loaded = std::ranges::find_if(names, DynamicLibrary::is_loaded);
  if (loaded != names.end()) std::rotate(names.begin(), loaded, loaded + 1);
  return names;
}

std::string describe(const Api& api, Result result) {
  const char* name = api.error_name(result);
  return fmt::format("{} (error {})", name == nullptr ? "unknown" : name, static_cast<int>(result));
}

/// Devices are counted even by a library that is too old, since an update would not help a machine without any.
Runtime start(DynamicLibrary& file, const std::string& name) {
  Runtime started = {.installed = true};
  Api& api = started.api;
  file.find("hipGetErrorName", api.error_name);
#define KACHEL_FIND(name, symbol, parameters) file.find(#symbol, api.name);
  KACHEL_HIP_FUNCTIONS(KACHEL_FIND)
#undef KACHEL_FIND
  int count = 0;
  if (api.error_name == nullptr || api.device_count == nullptr) {
    started.why_none = fmt::format("{} is not HIP's runtime ({})", name, file.failure());
  } else if (const Result result = api.device_count(&count); result != Result::success || count == 0) {
    started.why_none = fmt::format("{} is installed, but finds no device{}", name,
                                   result == Result::success ? "" : ": " + describe(api, result));
  } else if (!file.failure().empty()) {
    started.why_none = fmt::format("{} is too old ({})", name, file.failure());
  } else {
    started.devices = count;
  }
  return started;
}

Runtime find_runtime() {
  std::string first_failure;
  for (const std::string& name : candidates()) {
    DynamicLibrary file(name);
    if (file.is_open()) return start(file, name);
    if (first_failure.empty()) first_failure = file.failure();
  }
  return {.why_none = fmt::format("HIP's runtime is not installed, or does not load ({})", first_failure)};
}

const Runtime& found() {
  static Once<Runtime> instance;
  return instance.get(find_runtime);
}

}  // namespace

const Api& runtime() {
  if (found().devices == 0) {
    throw Unavailable(fmt::format(
        "no AMD GPU: {}. The hip target needs a gfx942, gfx950 or gfx1201, access to /dev/kfd, and ROCm 6 or later.",
        found().why_none));
  }
  return found().api;
}

bool is_installed() { return found().installed; }

int device_count() { return found().devices; }

std::string runtime_version() {
  int version = 0;
  check(runtime().runtime_version(&version), "tell its version");
  return fmt::format("{}.{}", version / 10'000'000, version / 100'000 % 100);
}

void throw_failure(Result result, std::string_view action) {
  runtime().take_last_error();  // or a framework would take it for the error of its own next launch
  throw Error(fmt::format("HIP could not {}: {}", action, describe(runtime(), result)));
}

DeviceScope::DeviceScope(int device) : device_(device) {
  check(api_.current_device(&previous_), "tell the current device");
  if (previous_ != device_) check(api_.set_device(device_), "switch to the device");
}

DeviceScope::~DeviceScope() {
  if (previous_ != device_) api_.set_device(previous_);
}

}  // namespace kachel::detail::hip
