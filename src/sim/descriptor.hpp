// A wgmma operand in shared memory, written from the PTX manual's canonical layouts.
#pragma once

#include <array>
#include <vector>

#include "kachel/core/base.hpp"
#include "sim/memory.hpp"

namespace kachel::detail::sim {

/// A row of A or a column of B. A dense instruction goes over 32 bytes of K whatever its type, a sparse one over two
/// such runs of B.
using BytesAlongK = std::array<u8, 32>;
using EightRows = std::array<BytesAlongK, 8>;

class Descriptor {
 public:
  /// An MN-major operand has elements of 16 bits.
  Descriptor(u64 bits, bool mn_major);

  /// The next 32 bytes along K of a K-major operand.
  Descriptor second_run() const;

  /// `first` is a multiple of 8.
  void read_rows(SharedMemory& shared, u32 first, EightRows& rows) const;

  /// Fails unless the rows lie in shared memory.
  void check_rows(SharedMemory& shared, u32 first, u32 count) const;

  /// Appends the addresses of the rows' 16-byte chunks.
  void list_chunks(u32 first, u32 count, std::vector<u32>& addresses) const;

 private:
  /// Eight rows lie in 16 chunks of 16 bytes: two for each row if K-major, and one for each k if MN-major.
  u32 chunk_address(u32 first_row, u32 index) const;
  const u8* chunk(SharedMemory& shared, u32 first_row, u32 index) const;
  u32 k_major_offset(u32 row, u32 half) const;
  u32 mn_major_offset(u32 first_row, u32 k) const;

  u32 start_;
  u32 leading_;
  u32 stride_;
  u32 width_;  ///< of the swizzle, or 0
  bool mn_major_;
};

}  // namespace kachel::detail::sim
