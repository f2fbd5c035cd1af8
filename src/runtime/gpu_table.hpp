// One vendor's targets, each opened when it is first asked for.
#pragma once

#include <fmt/format.h>

#include <utility>
#include <vector>

#include "base/once.hpp"
#include "runtime/target.hpp"

namespace kachel::detail {

/// Takes no lock once the device is open. `count_devices` throws Unavailable if there is none, and `hiding_variable` is
/// the one with which a user picks the devices that a process sees.
template <class GpuTarget>
GpuTarget& opened_gpu(Device device, int (*count_devices)(), const char* hiding_variable) {
  if (device.index < 0) throw BadCall(fmt::format("the device index is {}, and must be 0 or more", device.index));
  static Once<std::vector<Once<GpuTarget>>> table;
  auto& slots = table.get([&] { return std::vector<Once<GpuTarget>>(count_devices()); });
  if (std::cmp_greater_equal(device.index, slots.size())) {
    const Device last = {device.kind, static_cast<int>(slots.size()) - 1};
    throw Unavailable(fmt::format("no GPU {}: the last one is {}. {} may hide others.", to_string(device),
                                  to_string(last), hiding_variable));
  }
  return slots[device.index].get([&] { return GpuTarget(device.index); });
}

}  // namespace kachel::detail
