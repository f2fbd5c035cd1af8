// Plain data that the host, the instruction functions and the simulator all speak of.
#pragma once

#include "kachel/core/number.hpp"

namespace kachel {

/// An instruction set. sm80 also serves every later NVIDIA GPU that is not a Hopper.
enum class Arch : u8 { sm80, sm90 };

struct ArchTraits {
  const char* name = "";
  int lanes = 0;            ///< threads in a warp
  int shared_bytes = 0;     ///< the most that one block can have on the largest chip of this kind
  int max_cluster = 1;      ///< blocks that can reach each other's shared memory
  bool warpgroups = false;  ///< has wgmma, TMA, mbarriers and stmatrix
  bool fp8_conversions = false;
};

KACHEL_CONSTEXPR ArchTraits traits_of(Arch arch) {
  if (arch == Arch::sm90) return {"sm90", 32, 227 * 1024, 8, true, true};
  return {"sm80", 32, 163 * 1024, 1, false};
}

/// A byte in this block's shared memory.
struct SharedAddress {
  u32 value = 0;
  KACHEL_CONSTEXPR SharedAddress operator+(int bytes) const { return {value + static_cast<u32>(bytes)}; }
};

/// A byte in the shared memory of any block of this cluster.
struct ClusterAddress {
  u32 value = 0;
  KACHEL_CONSTEXPR ClusterAddress operator+(int bytes) const { return {value + static_cast<u32>(bytes)}; }
};

/// What one load or store moves. Fewer than four bytes lie in the low end of the word, with zeros above.
template <int Bytes>
struct Packet {
  static_assert(Bytes == 1 || Bytes == 2 || Bytes == 4 || Bytes == 8 || Bytes == 16,
                "one access moves 1, 2, 4, 8 or 16 bytes");
  u32 words[(Bytes + 3) / 4];
};

/// Which wgmma. The types are the same, or each is fp8 or bf8; fp32 stands for tf32.
struct WgmmaForm {
  int n = 8;
  Type a = Type::bf16;
  Type b = a;
  bool a_mn_major = false;  ///< in shared memory, M (or N) is the contiguous dimension and not K. Only for 16-bit types
  bool b_mn_major = false;
  bool sparse = false;  ///< A holds two of every four values along K, and K is twice as long
  int selector = 0;     ///< of a sparse 16-bit A: whether lanes 0 and 1, or 2 and 3, of every four give the metadata
};

/// Tells the copy engine (TMA) about an array in global memory, and the box that one copy moves. The target fills it.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

}  // namespace kachel
