// Memory on a device, for programs that have no allocator of their own or that also run on the simulator.
#pragma once

#include <memory>

#include "kachel/host/types.hpp"

namespace kachel {

/// Aligned to 256 bytes. Copies of this handle share the memory, and the last one frees it when the device's work has
/// ended. Its first contents are undefined, which on the CPU means that every byte is 0xff: a NaN.
class Buffer {
 public:
  Buffer(Device device, std::size_t bytes);

  void* data() const { return memory_.get(); }
  std::size_t bytes() const { return memory_ ? bytes_ : 0; }
  Device device() const { return device_; }

  /// Both copy the buffer's first `bytes` in the stream's order, and have finished when they return.
  void upload(const void* from_host, std::size_t bytes, Stream stream = nullptr);
  void download(void* to_host, std::size_t bytes, Stream stream = nullptr) const;

 private:
  Device device_;
  std::size_t bytes_;
  std::shared_ptr<void> memory_;
};

/// Waits for the work of all the device's streams.
void synchronize(Device device);

}  // namespace kachel
