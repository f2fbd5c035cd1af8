#include "runtime/cuda_driver.hpp"

#include <fmt/format.h>

#include "base/dynamic_library.hpp"
#include "base/once.hpp"
#include "kachel/kachel.hpp"

namespace kachel::detail::cuda {
namespace {

constexpr const char* kLibraryName = "libcuda.so.1";

struct Library {
  Api api;
  std::string failure;
};

struct Devices {
  int count = 0;
  std::string why_none = {};
};

Library open_library() {
  DynamicLibrary file(kLibraryName);
  if (!file.is_open()) return {{}, fmt::format("NVIDIA's driver is not installed ({})", file.failure())};
  Api api;
#define KACHEL_FIND(name, symbol, parameters) file.find(#symbol, api.name);
  KACHEL_CUDA_FUNCTIONS(KACHEL_FIND)
#undef KACHEL_FIND
  if (!file.failure().empty()) return {{}, fmt::format("NVIDIA's driver is too old ({})", file.failure())};
  return {api, ""};
}

const Library& library() {
  static Once<Library> opened;
  return opened.get(open_library);
}

Devices find_devices() {
  if (!library().failure.empty()) return {.why_none = library().failure};
  int count = 0;
  Result result = library().api.init(0);
  if (result == Result::success) result = library().api.device_count(&count);
  if (result != Result::success)
    return {.why_none = fmt::format("{} did not start: {}", kLibraryName, describe(result))};
  return {count, count == 0 ? "NVIDIA's driver sees no device" : ""};
}

const Devices& devices() {
  static Once<Devices> found;
  return found.get(find_devices);
}

}  // namespace

const Api& driver() {
  if (devices().count == 0) {
    throw Unavailable(
        fmt::format("no GPU: {}. The cuda target needs an NVIDIA GPU (Ampere or later) and driver 525 or later.",
                    devices().why_none));
  }
  return library().api;
}

int device_count() { return devices().count; }

int driver_version() {
  int version = 0;
  return library().failure.empty() && library().api.driver_version(&version) == Result::success ? version : 0;
}

std::string describe(Result result) {
  if (result == Result::stub_library) return "it is the toolkit's stub, not a driver";
  const char* name = nullptr;
  const char* text = nullptr;
  library().api.error_name(result, &name);
  library().api.error_text(result, &text);
  if (name == nullptr || text == nullptr) return fmt::format("error {}", static_cast<int>(result));
  return fmt::format("{} ({})", text, name);
}

void throw_failure(Result result, std::string_view action) {
  throw Error(fmt::format("CUDA could not {}: {}", action, describe(result)));
}

ContextScope::ContextScope(Context context) {
  Context current = nullptr;
  check(api_.current_context(&current), "tell the current context");
  if (current == context) return;
  check(api_.push_context(context), "switch to the device's context");
  pushed_ = true;
}

ContextScope::~ContextScope() {
  Context popped = nullptr;
  if (pushed_) api_.pop_context(&popped);
}

}  // namespace kachel::detail::cuda
