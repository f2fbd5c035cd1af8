#include "cli/memory.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <fstream>
#include <string>

#include "cli/report.hpp"

namespace kachel::detail::cli {
namespace {

constexpr double kMoreThanAnyMemory = 0x1p56;

double available_on_machine() {
  std::ifstream file("/proc/meminfo");
  for (std::string word; file >> word;) {
    if (double kibibytes = 0; word == "MemAvailable:" && file >> kibibytes) return 1024 * kibibytes;
  }
  return kMoreThanAnyMemory;
}

double container_limit() {
  for (const char* path : {"/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"}) {
    if (double bytes = 0; std::ifstream(path) >> bytes) return bytes;
  }
  return kMoreThanAnyMemory;
}

OutOfMemory refusal(const Target& target, double bytes, const std::string& reason) {
  return OutOfMemory(fmt::format("this problem needs {} of memory on {}, but {}. Use a smaller -m, -n or -k",
                                 size_text(bytes), target.name(), reason));
}

}  // namespace

std::shared_ptr<void> allocate(Target& target, std::size_t bytes) {
  try {
    return target.allocate(bytes);
  } catch (const Error& error) {
    target.synchronize();  // if an earlier kernel's fault is the real cause, this throws it
    throw refusal(target, static_cast<double>(bytes), error.what());
  }
}

void check_memory(Target& target, double bytes) {
  if (bytes >= kMoreThanAnyMemory) throw refusal(target, bytes, "no machine has that much");
  if (target.device() == Device::cpu()) {
    // Linux grants more than it has, and kills the process that then uses it.
    const double available = std::min(available_on_machine(), container_limit());
    if (bytes > available) throw refusal(target, bytes, fmt::format("only {} is available", size_text(available)));
  }
  allocate(target, static_cast<std::size_t>(bytes));
}

}  // namespace kachel::detail::cli
