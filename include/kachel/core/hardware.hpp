// Plain data that the host, the instruction functions and the simulator all speak of.
#pragma once

#include "kachel/core/number.hpp"

namespace kachel {

/// An instruction set. sm80 also serves every later NVIDIA GPU that is not a Hopper.
enum class Arch : detail::u8 { sm80, sm90, gfx942, gfx950, gfx1201 };

/// A byte in this block's shared memory.
struct SharedAddress {
  u32 value = 0;
  KACHEL_CONSTEXPR SharedAddress operator+(int bytes) const { return {value + static_cast<u32>(bytes)}; }
};

/// Tells the copy engine (TMA) about an array in global memory, and the box that one copy moves. The target fills it.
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
  int lanes = 0;            ///< threads in a warp
  int shared_bytes = 0;     ///< the most that one block can have on the largest chip of this kind
  int max_cluster = 1;      ///< blocks that can reach each other's shared memory
  bool warpgroups = false;  ///< has wgmma, TMA, mbarriers and stmatrix
  bool fp8_conversions = false;
  int async_bytes = 0;  ///< the most that a lane can load straight to shared memory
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

/// A byte in the shared memory of any block of this cluster.
struct ClusterAddress {
  u32 value = 0;
  KACHEL_CONSTEXPR ClusterAddress operator+(int bytes) const { return {value + static_cast<u32>(bytes)}; }
};

/// A byte in global memory, as AMD's buffer instructions take it. `start` moves with the window, so an array may be
/// of any size.
struct BufferAddress {
  static constexpr u32 kReach = 1U << 31;

  char* start = nullptr;  ///< the same in all lanes of a wave
  u32 offset = 0;         ///< below kReach
};

/// What one load or store moves. Fewer than four bytes lie in the low end of the word, with zeros above.
template <int Bytes>
struct Packet {
  static_assert(Bytes == 1 || Bytes == 2 || Bytes == 4 || Bytes == 8 || Bytes == 16,
                "one access moves 1, 2, 4, 8 or 16 bytes");
  u32 words[(Bytes + 3) / 4];
};

/// The widths that arch/wgmma.hpp spells out.
KACHEL_CONSTEXPR bool is_wgmma_width(int n) { return n == 8 || (n > 0 && n <= 256 && n % (n <= 128 ? 16 : 32) == 0); }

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

/// Which of AMD's matrix instructions: side x side x k.
struct WaveMmaForm {
  Type a = Type::bf16;
  Type b = a;
  bool sparse = false;
  int side = 16;
  int k = 16;
};

/// Kinds of instructions, for a hint at their order.
enum class Issue : u8 { product, shared_load, global_load };

}  // namespace detail
}  // namespace kachel
