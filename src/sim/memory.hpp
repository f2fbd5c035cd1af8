// The two memories of a GPU, and what a thread may do with them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "gpu/launch.hpp"
#include "kachel/core/base.hpp"

namespace kachel::detail::sim {

/// Stands wherever the GPU's contents are undefined. It is NaN in fp32, fp16, bf16 and fp8.
inline constexpr u8 kPoison = 0xff;

/// The address of shared memory's first byte. Hopper too keeps the first 1024 for the system.
inline constexpr u32 kSharedBase = 1024;

/// TMA and wgmma move 16-byte chunks within each `width` bytes, by the address bits from 7 up. Width 0 moves nothing.
constexpr u32 swizzle(u32 address, u32 width) {
  return width == 0 ? address : address ^ ((address >> 3) & (width - 16));
}

class SharedMemory {
 public:
  explicit SharedMemory(int bytes) : bytes_(static_cast<std::size_t>(bytes)) {}

  void poison();

  /// Fails unless the bytes lie inside and the address is a multiple of `alignment`, a power of two.
  u8* at(u32 address, u32 bytes, u32 alignment, std::string_view instruction) {
    if (address < kSharedBase || u64{address} - kSharedBase + bytes > bytes_.size() ||
        (address & (alignment - 1)) != 0) {
      refuse(address, bytes, alignment, instruction);
    }
    return &bytes_[address - kSharedBase];
  }

 private:
  [[noreturn]] void refuse(u32 address, u32 bytes, u32 alignment, std::string_view instruction) const;

  std::vector<u8> bytes_;
};

/// Who touches global memory, and how.
struct GlobalAccess {
  std::string_view instruction;
  bool writes = false;
  bool early = false;  ///< the previous kernel may still be running
};

/// Global memory is the host's own, so there is only something to check.
class GlobalMemory {
 public:
  explicit GlobalMemory(std::span<const Region> regions);

  /// `alignment` is a power of two.
  void check(const void* address, std::size_t bytes, std::size_t alignment, const GlobalAccess& access) const;

  /// False if the launch can write none of the bytes, so that a read of them races with nothing.
  bool may_change(std::uintptr_t address, std::size_t bytes) const;

 private:
  std::string_view objection(std::uintptr_t address, std::size_t bytes, const GlobalAccess& access) const;

  std::span<const Region> regions_;
  std::vector<Region> writable_;
};

}  // namespace kachel::detail::sim
