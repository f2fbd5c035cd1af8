// Opens the CUDA driver, and wraps the rules that every call into it must keep.
#pragma once

#include <string>
#include <string_view>

#include "runtime/cuda_api.hpp"

namespace kachel::detail::cuda {

/// The initialised driver of a machine with a GPU. Otherwise throws Unavailable, whose message begins with "no".
const Api& driver();

/// 0 where driver() would throw.
int device_count();

/// The newest CUDA that the driver runs, as 1000 * major + 10 * minor, or 0. It does not initialise the driver.
int driver_version();

/// Such as "out of memory (CUDA_ERROR_OUT_OF_MEMORY)".
std::string describe(Result result);

[[noreturn]] void throw_failure(Result result, std::string_view action);

/// `action` completes "CUDA could not ...".
inline void check(Result result, std::string_view action) {
  if (result != Result::success) throw_failure(result, action);
}

/// Makes a context the thread's current one for a while. That costs one query if it already is.
class ContextScope {
 public:
  explicit ContextScope(Context context);
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;
  ~ContextScope();

 private:
  const Api& api_ = driver();
  bool pushed_ = false;
};

}  // namespace kachel::detail::cuda
