#include "runtime/buffer.hpp"

#include <fmt/format.h>

#include <map>
#include <utility>

#include "base/once.hpp"
#include "kachel/host/buffer.hpp"

namespace kachel {
namespace {

/// Their sizes by address. Only use them under a ProcessLock. They are never destroyed, as a Buffer can be static.
std::map<const void*, std::size_t>& cpu_buffers() {
  static auto& sizes = *new std::map<const void*, std::size_t>;
  return sizes;
}

/// The same memory, which is among cpu_buffers() for as long as it lives.
std::shared_ptr<void> listed(const std::shared_ptr<void>& memory, std::size_t bytes) {
  const auto strike_out = [owner = memory](void* data) {
    const detail::ProcessLock lock;
    cpu_buffers().erase(data);
  };
  std::shared_ptr<void> handle(memory.get(), strike_out);
  const detail::ProcessLock lock;
  cpu_buffers()[memory.get()] = bytes;
  return handle;
}

void check_copy(const char* name, const void* host, std::size_t bytes, const Buffer& buffer) {
  if (bytes > buffer.bytes()) {
    throw BadCall(fmt::format("bytes is {}, but the buffer has only {}. Copy fewer", bytes, buffer.bytes()));
  }
  if (host == nullptr && bytes != 0) {
    throw BadCall(fmt::format("{} is null. Give the address of {} bytes of host memory", name, bytes));
  }
}

}  // namespace

Buffer::Buffer(Device device, std::size_t bytes) : device_(device), bytes_(bytes) {
  detail::Target& target = detail::target_for(device);
  memory_ = target.allocate(bytes);
  if (device.kind != Device::Kind::cpu) return;
  target.fill(data(), 0xff, bytes, nullptr);
  memory_ = listed(memory_, bytes);
}

void Buffer::upload(const void* from_host, std::size_t bytes, Stream stream) {
  check_copy("from_host", from_host, bytes, *this);
  detail::target_for(device_).upload(data(), from_host, bytes, stream);
}

void Buffer::download(void* to_host, std::size_t bytes, Stream stream) const {
  check_copy("to_host", to_host, bytes, *this);
  detail::target_for(device_).download(to_host, data(), bytes, stream);
}

void synchronize(Device device) { detail::target_for(device).synchronize(); }

std::vector<detail::Region> detail::cpu_buffer_regions() {
  const detail::ProcessLock lock;
  std::vector<Region> regions;
  regions.reserve(cpu_buffers().size());
  for (const auto& [data, bytes] : cpu_buffers()) regions.push_back({data, bytes, /*writable=*/true});
  return regions;
}

}  // namespace kachel
