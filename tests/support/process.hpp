// For tests of what depends on the environment, or happens once in a process.
#pragma once

#include <gmock/gmock.h>
#include <sys/types.h>

#include <cstdlib>
#include <functional>
#include <optional>
#include <string>

namespace kachel::detail::test {

/// Sets an environment variable, or with no value removes it, until the end of the scope.
class ScopedVariable {
 public:
  ScopedVariable(const char* name, const std::optional<std::string>& value) : name_(name) {
    if (const char* old = std::getenv(name)) old_value_ = old;
    set(value);
  }

  ScopedVariable(const ScopedVariable&) = delete;
  ScopedVariable& operator=(const ScopedVariable&) = delete;
  ~ScopedVariable() { set(old_value_); }

 private:
  void set(const std::optional<std::string>& value) const {
    if (value) {
      setenv(name_, value->c_str(), /*replace=*/1);
    } else {
      unsetenv(name_);
    }
  }

  const char* name_;
  std::optional<std::string> old_value_;
};

/// Starts this test again in a new process, and runs `body` there. What comes before the call runs in both.
void in_new_process(const std::function<void()>& body);

/// Forks. The child exits with 0 if `body` returns true, and is ended by SIGALRM if it hangs.
pid_t start_child(const std::function<bool()>& body);

/// Waits for the child, and returns its status as waitpid gives it.
int status_of(pid_t child);

std::string stderr_of(const std::function<void()>& body);

/// Matches a function that throws `Exception` with all of these in its message.
template <class Exception, class... Parts>
auto throws_with(const Parts&... parts) {
  return testing::ThrowsMessage<Exception>(testing::AllOf(testing::HasSubstr(parts)...));
}

}  // namespace kachel::detail::test
