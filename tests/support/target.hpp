// Lets one test run on every target that this machine has.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <type_traits>
#include <vector>

#include "runtime/target.hpp"

namespace kachel::detail::test {

/// Those named in KACHEL_TEST_TARGETS, a comma list. By default NVIDIA's two simulators, and cuda:0 if it exists.
std::vector<Target*> test_targets();

/// AMD's among those named there. By default its three simulators.
std::vector<Target*> amd_targets();

/// Calls `body` with early and with late completion on a simulator, and once on a GPU. A failure names the run.
void for_each_completion(Target& target, const std::function<void()>& body);

/// Whether KACHEL_TEST_ALL asks for every kernel instead of a seeded sample.
bool test_all();

/// KACHEL_TEST_SEED, or 0. Every sampled or random choice of kernels follows it.
std::uint32_t test_seed();

/// An array in a target's memory. Copies share the memory.
template <class T>
class DeviceArray {
  static_assert(std::is_trivially_copyable_v<T>);

 public:
  /// Filled with 0xff, a NaN in the 16- and 32-bit formats, so that an element that no kernel wrote stands out.
  DeviceArray(Target& target, std::size_t size) : target_(&target), size_(size), memory_(target.allocate(bytes())) {
    target.fill(data(), 0xff, bytes(), nullptr);
    target.synchronize();
  }

  DeviceArray(Target& target, const std::vector<T>& values) : DeviceArray(target, values.size()) { upload(values); }

  T* data() const { return static_cast<T*>(memory_.get()); }
  std::size_t size() const { return size_; }
  std::size_t bytes() const { return size_ * sizeof(T); }

  Region input() const { return {.begin = data(), .bytes = bytes()}; }
  Region output() const { return {.begin = data(), .bytes = bytes(), .writable = true}; }

  void upload(const std::vector<T>& values) {
    if (values.size() != size_) throw BadCall("upload needs as many values as the array has elements");
    target_->upload(data(), values.data(), bytes(), nullptr);
  }

  /// Waits for all of the device's streams first.
  std::vector<T> download() const {
    std::vector<T> values(size_);
    target_->synchronize();
    target_->download(values.data(), data(), bytes(), nullptr);
    return values;
  }

 private:
  Target* target_;
  std::size_t size_;
  std::shared_ptr<void> memory_;
};

}  // namespace kachel::detail::test
