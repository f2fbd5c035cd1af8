// A shared library that is opened at run time.
#pragma once

#include <dlfcn.h>

#include <string>
#include <string_view>

namespace kachel::detail {

/// It stays loaded as long as the process lives: kernels and function tables point into it.
class DynamicLibrary {
 public:
  /// A name without a slash is searched for on the loader's path.
  explicit DynamicLibrary(const std::string& name) : handle_(dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL)) {
    if (handle_ == nullptr) failure_ = dlerror();
  }

  /// Whether the process has it already, under this name.
  static bool is_loaded(const std::string& name) { return dlopen(name.c_str(), RTLD_LAZY | RTLD_NOLOAD) != nullptr; }

  bool is_open() const { return handle_ != nullptr; }

  /// Why it is not open, or else the first function that `find` did not find. Empty if all is well.
  const std::string& failure() const { return failure_; }

  template <class Function>
  void find(const char* name, Function*& function) {
    function = is_open() ? reinterpret_cast<Function*>(dlsym(handle_, name)) : nullptr;
    if (function == nullptr && failure_.empty()) failure_ = std::string("it has no function ") + name;
  }

  /// Makes this library call `replacement` in place of a function that it imports. No other library is affected.
  void redirect_calls(std::string_view name, void* replacement);

 private:
  void* handle_;
  std::string failure_;
};

}  // namespace kachel::detail
