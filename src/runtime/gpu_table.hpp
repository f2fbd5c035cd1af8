// One vendor's targets, each opened when it is first asked for.
#pragma once

#include <fmt/format.h>

#include <atomic>
#include <mutex>
#include <utility>
#include <vector>

#include "runtime/target.hpp"

namespace kachel::detail {

/// Takes no lock once the device is open. `count_devices` throws Unavailable if there is none, and `hiding_variable` is
/// the one with which a user picks the devices that a process sees.
template <class GpuTarget>
GpuTarget& opened_gpu(Device device, int (*count_devices)(), const char* hiding_variable) {
  struct Slot {
    std::mutex mutex;
    std::atomic<GpuTarget*> target = nullptr;
  };
  if (device.index < 0) throw BadCall(fmt::format("the device index is {}, and must be 0 or more", device.index));
  // Never destroyed: other threads and static destructors may still use a target while the process exits.
  static auto& slots = *new std::vector<Slot>(count_devices());
  if (std::cmp_greater_equal(device.index, slots.size())) {
    const Device last = {device.kind, static_cast<int>(slots.size()) - 1};
    throw Unavailable(fmt::format("no GPU {}: the last one is {}. {} may hide others.", to_string(device),
                                  to_string(last), hiding_variable));
  }
  Slot& slot = slots[device.index];
  if (slot.target == nullptr) {
    const std::scoped_lock lock(slot.mutex);
    if (slot.target == nullptr) slot.target = new GpuTarget(device.index);
  }
  return *slot.target;
}

}  // namespace kachel::detail
