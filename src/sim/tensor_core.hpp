// NVIDIA's matrix instructions for one warp, written from the PTX manual's fragment tables. They share nothing with
// the tile layer's distributions, which they are there to check.
#pragma once

#include <array>
#include <cstddef>
#include <vector>

#include "kachel/core/hardware.hpp"
#include "sim/memory.hpp"

namespace kachel::detail::sim {

inline constexpr std::size_t kWarpLanes = 32;

template <class T>
using PerLane = std::array<T, kWarpLanes>;

/// One lane's operands of ldmatrix or stmatrix.
struct MatrixRow {
  u8* row = nullptr;
  u32 address = 0;  ///< of the row
  std::array<u32, 4> words = {};
  std::array<u8, 16> old_row = {};  ///< before a store
};

void read_matrices(const PerLane<MatrixRow*>& lanes, bool transpose);
void write_matrices(const PerLane<MatrixRow*>& lanes, bool transpose);

/// One lane's operands of mma.sync.
struct MmaOperands {
  void* c = nullptr;  ///< floats, or for int8 words
  const u32* a = nullptr;
  const u32* b = nullptr;
  u32 metadata = 0;
};

void multiply(Type type, const PerLane<MmaOperands*>& lanes);

/// Fails for metadata that is undefined or out of order.
void multiply_sparse(Type type, int selector, const PerLane<MmaOperands*>& lanes);

/// One warp's 16 rows of a wgmma.
struct WgmmaSlice {
  WgmmaForm form;
  u32 first_row = 0;
  bool add = false;
  bool a_in_registers = false;
  u64 a = 0;
  u64 b = 0;
  PerLane<std::array<u32, 4>> a_registers = {};
  PerLane<u32> metadata = {};
  PerLane<void*> c = {};
};

/// Fails unless the operands lie in shared memory, and the metadata of a sparse A is valid.
void check_operands(const WgmmaSlice& slice, SharedMemory& shared);

/// The addresses of the 16-byte chunks of shared memory that it reads.
void list_chunks(const WgmmaSlice& slice, std::vector<u32>& addresses);

void multiply(const WgmmaSlice& slice, SharedMemory& shared);

}  // namespace kachel::detail::sim
