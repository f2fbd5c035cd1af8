#include "sim/memory.hpp"

#include <algorithm>
#include <bit>
#include <iterator>

#include "sim/fault.hpp"

namespace kachel::detail::sim {
namespace {

constexpr std::string_view kOutside = "is outside every region of the launch";

bool contains(const Region& region, std::uintptr_t address, std::size_t bytes) {
  const std::uintptr_t offset = address - std::bit_cast<std::uintptr_t>(region.begin);
  return offset <= region.bytes && bytes <= region.bytes - offset;
}

}  // namespace

void SharedMemory::poison() { std::ranges::fill(bytes_, kPoison); }

void SharedMemory::refuse(u32 address, u32 bytes, u32 alignment, std::string_view instruction) const {
  if (address % alignment != 0) {
    fail_as(Finding::Kind::misaligned,
            "{} of {} bytes at shared address {:#x} is misaligned: it needs a multiple of {}", instruction, bytes,
            address, alignment);
  }
  fail_as(Finding::Kind::out_of_bounds,
          "{} of {} bytes at shared address {:#x} is out of bounds: the block has {} bytes from {:#x}", instruction,
          bytes, address, bytes_.size(), kSharedBase);
}

GlobalMemory::GlobalMemory(std::span<const Region> regions) : regions_(regions) {
  std::ranges::copy_if(regions, std::back_inserter(writable_), &Region::writable);
}

bool GlobalMemory::may_change(std::uintptr_t address, std::size_t bytes) const {
  for (const Region& region : writable_) {
    const auto begin = std::bit_cast<std::uintptr_t>(region.begin);
    if (address < begin + region.bytes && begin < address + bytes) return true;
  }
  return regions_.empty();
}

void GlobalMemory::check(const void* address, std::size_t bytes, std::size_t alignment,
                         const GlobalAccess& access) const {
  const auto number = std::bit_cast<std::uintptr_t>(address);
  if ((number & (alignment - 1)) != 0) {
    fail_as(Finding::Kind::misaligned,
            "{} of {} bytes at global address {:#x} is misaligned: it needs a multiple of {}", access.instruction,
            bytes, number, alignment);
  }
  if (const std::string_view reason = objection(number, bytes, access); !reason.empty()) {
    fail_as(reason == kOutside ? Finding::Kind::out_of_bounds : Finding::Kind::misuse,
            "{} of {} bytes at global address {:#x} {}", access.instruction, bytes, number, reason);
  }
}

// Regions may overlap, and it is enough that one of them allows the access.
std::string_view GlobalMemory::objection(std::uintptr_t address, std::size_t bytes, const GlobalAccess& access) const {
  if (access.writes && access.early) return "writes before this thread's wait_for_previous_kernel()";
  if (regions_.empty()) return {};
  std::string_view reason = kOutside;
  for (const Region& region : regions_) {
    if (!contains(region, address, bytes)) continue;
    if (access.writes && !region.writable) {
      reason = "writes to a region that is not writable";
    } else if (access.early && !region.readable_early) {
      reason = "reads a region that is not readable early before this thread's wait_for_previous_kernel()";
    } else {
      return {};
    }
  }
  return reason;
}

}  // namespace kachel::detail::sim
