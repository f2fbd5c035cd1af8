// State that threads share, in forms that survive fork(). A child has only the thread that forked, so a std::mutex or
// the guard of a static variable that another thread held would stay locked there for ever. The library uses these
// instead.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>

namespace kachel::detail {

/// Holds the library's one lock, which fork() waits for. It nests. Keep it for a look-up or an insertion, and never
/// plan, compile, wait or call a driver under it.
class ProcessLock {
 public:
  ProcessLock();
  ProcessLock(const ProcessLock&) = delete;
  ProcessLock& operator=(const ProcessLock&) = delete;
  ~ProcessLock();
};

/// Once, without its type.
class OncePointer {
 public:
  void* find() const { return value_.load(std::memory_order_acquire); }
  void* make_or_await(const std::function<void*()>& make);

 private:
  bool try_to_claim();

  std::atomic<void*> value_ = nullptr;
  std::atomic<std::uint64_t> maker_ = 0;  ///< the process in the upper half and the thread in the lower, or 0
};

/// A value that is made when it is first asked for, and then lives as long as the process: other threads and static
/// destructors may use it during exit(). As a static variable it needs neither a guard nor a destructor.
template <class Value>
class Once {
 public:
  /// One thread calls `make`, with no lock held, and the others wait, which Ctrl-C can end. If `make` throws, or its
  /// thread stayed behind in the parent of a fork, the next caller makes the value.
  template <class Make>
  Value& get(const Make& make) {
    if (Value* value = find()) return *value;
    return *static_cast<Value*>(
        pointer_.make_or_await([&make]() -> void* { return static_cast<void*>(new Value(make())); }));
  }

  /// Null until the value has been made.
  Value* find() const { return static_cast<Value*>(pointer_.find()); }

 private:
  OncePointer pointer_;
};

/// A Once for each key, so values for different keys are made in parallel. It never frees its memory, and belongs in a
/// static variable or a target.
template <class Key, class Value>
class Memo {
 public:
  /// `key` is a Key, or what compares with one and converts to it, such as a tuple of references.
  template <class KeyLike, class Make>
  Value& get(const KeyLike& key, const Make& make) {
    return slot(key).get(make);
  }

  template <class KeyLike>
  Once<Value>& slot(const KeyLike& key) {
    const ProcessLock lock;
    if (slots_ == nullptr) slots_ = new Slots;
    const auto found = slots_->find(key);
    return found != slots_->end() ? found->second : (*slots_)[Key(key)];
  }

 private:
  using Slots = std::map<Key, Once<Value>, std::less<>>;

  Slots* slots_ = nullptr;
};

}  // namespace kachel::detail
