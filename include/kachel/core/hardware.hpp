// The host, the instruction functions and the simulator all share this plain data.
#pragma once

#include "kachel/core/number.hpp"

namespace kachel {

/// Names an instruction set. sm80 also serves every later NVIDIA GPU that is not a Hopper.
enum class Arch : detail::u8 { sm80, sm90, gfx942, gfx950, gfx1201 };

/// Addresses a byte in this block's shared memory.
struct SharedAddress {
  u32 value = 0;
  KACHEL_CONSTEXPR SharedAddress operator+(int bytes) const { return {value + static_cast<u32>(bytes)}; }
};

/// Tells TMA about an array in global memory, and the box that one copy moves (CUtensorMap). The target fills it.
struct alignas(64) TensorMap {
  detail::u64 opaque[16];
};

namespace detail {

inline constexpr int kMaxMapRank = 5;

inline constexpr Arch kAllArchs[] = {Arch::sm90, Arch::sm80, Arch::gfx942, Arch::gfx950, Arch::gfx1201};

KACHEL_CONSTEXPR bool is_gfx9(Arch arch) { return arch == Arch::gfx942 || arch == Arch::gfx950; }
KACHEL_CONSTEXPR bool is_amd(Arch arch) { return is_gfx9(arch) || arch == Arch::gfx1201; }

struct ArchTraits {
  const char* name = "";
  int lanes = 0;            ///< A warp has this many threads.
  int shared_bytes = 0;     ///< One block can have this much on the largest chip of this kind.
  int max_cluster = 1;      ///< This many blocks can reach each other's shared memory.
  bool warpgroups = false;  ///< It has wgmma, TMA, mbarriers and stmatrix.
  bool fp8_conversions = false;
  int async_bytes = 0;  ///< A lane can load up to this much straight to shared memory.
};

KACHEL_CONSTEXPR ArchTraits traits_of(Arch arch) {
  switch (arch) {
    case Arch::sm90: return {"sm90", 32, 227 * 1024, 8, true, true, 16};
    case Arch::gfx942: return {.name = "gfx942", .lanes = 64, .shared_bytes = 64 * 1024, .async_bytes = 4};
    case Arch::gfx950: return {.name = "gfx950", .lanes = 64, .shared_bytes = 160 * 1024, .async_bytes = 16};
    case Arch::gfx1201: return {.name = "gfx1201", .lanes = 32, .shared_bytes = 64 * 1024};
    default: return {.name = "sm80", .lanes = 32, .shared_bytes = 163 * 1024, .async_bytes = 16};
  }
}

/// Addresses a byte in the shared memory of any block of this cluster (distributed shared memory).
struct ClusterAddress {
  u32 value = 0;
  KACHEL_CONSTEXPR ClusterAddress operator+(int bytes) const { return {value + static_cast<u32>(bytes)}; }
};

/// Addresses a byte in global memory, as AMD's buffer instructions do. `start` moves with the window, so an array may
/// be of any size.
struct BufferAddress {
  static constexpr u32 kReach = 1U << 31;

  char* start = nullptr;  ///< It is the same in all lanes of a wave.
  u32 offset = 0;         ///< It is below kReach.
};

/// Holds what one load or store moves. Fewer than four bytes lie in the low end of the word, with zeros above.
template <int Bytes>
struct Packet {
  static_assert(Bytes == 1 || Bytes == 2 || Bytes == 4 || Bytes == 8 || Bytes == 16,
                "one access moves 1, 2, 4, 8 or 16 bytes");
  u32 words[(Bytes + 3) / 4];
};

/// Only these widths are spelled out in arch/wgmma.hpp.
KACHEL_CONSTEXPR bool is_wgmma_width(int n) { return n == 8 || (n > 0 && n <= 256 && n % 16 == 0); }

/// Selects a wgmma. The types are the same, or each is fp8 or bf8. fp32 stands for tf32.
struct WgmmaForm {
  int n = 8;
  Type a = Type::bf16;
  Type b = a;
  bool a_mn_major = false;  ///< M (or N) is contiguous in shared memory, and not K. It needs a 16-bit type.
  bool b_mn_major = false;
  bool sparse = false;  ///< A holds two of every four values along K, and K is twice as long.
  int selector = 0;     ///< A sparse 16-bit A takes its metadata from lanes 0 and 1 (0), or 2 and 3 (1), of each quad.
};

/// Selects one of AMD's matrix instructions, of shape side x side x k.
struct WaveMmaForm {
  Type a = Type::bf16;
  Type b = a;
  bool sparse = false;
  int side = 16;
  int k = 16;
};

/// A scheduling hint names these kinds of instructions.
enum class Issue : u8 { product, shared_load, global_load };

}  // namespace detail
}  // namespace kachel
