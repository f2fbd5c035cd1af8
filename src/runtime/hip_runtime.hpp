// Opens libamdhip64, and wraps the rules that every call into it must keep.
#pragma once

#include <string>
#include <string_view>

#include "runtime/hip_api.hpp"

namespace kachel::detail::hip {

/// The runtime of a machine with an AMD GPU. Otherwise throws Unavailable, whose message begins with "no".
const Api& runtime();

/// Whether there is a library, with or without a device.
bool is_installed();

/// 0 where runtime() would throw.
int device_count();

/// Such as "6.3". Throws as runtime() does.
std::string runtime_version();

[[noreturn]] void throw_failure(Result result, std::string_view action);

/// `action` completes "HIP could not ...".
inline void check(Result result, std::string_view action) {
  if (result != Result::success) throw_failure(result, action);
}

/// Makes a device the thread's current one for a while. That costs one query if it already is.
class DeviceScope {
 public:
  explicit DeviceScope(int device);
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope();

 private:
  const Api& api_ = runtime();
  int device_;
  int previous_ = 0;
};

}  // namespace kachel::detail::hip
