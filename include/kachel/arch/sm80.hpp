// NVIDIA's GPUs have these instructions from Ampere on, with one thin function each. sim/sm80.hpp models them.
#pragma once

#include "kachel/arch/missing.hpp"
#include "kachel/core/hardware.hpp"
#include "kachel/core/number.hpp"

namespace kachel::detail::arch {

// ---- Where this thread is. Grids and blocks have one dimension.

#if defined(__clang__)
KACHEL_DEVICE int thread_index() { return __nvvm_read_ptx_sreg_tid_x(); }
KACHEL_DEVICE int block_index() { return __nvvm_read_ptx_sreg_ctaid_x(); }
KACHEL_DEVICE int block_count() { return __nvvm_read_ptx_sreg_nctaid_x(); }
#else
KACHEL_DEVICE int thread_index() { return static_cast<int>(threadIdx.x); }
KACHEL_DEVICE int block_index() { return static_cast<int>(blockIdx.x); }
KACHEL_DEVICE int block_count() { return static_cast<int>(gridDim.x); }
#endif

/// Returns the start of the block's shared memory, which is aligned to 1024 bytes.
KACHEL_DEVICE SharedAddress shared_memory() {
  extern __attribute__((shared, aligned(1024))) char kachel_shared_memory[];
#if defined(__clang__)
  return {static_cast<u32>(reinterpret_cast<u64>((__attribute__((address_space(3))) char*)kachel_shared_memory))};
#else
  return {static_cast<u32>(__cvta_generic_to_shared(kachel_shared_memory))};
#endif
}

/// Hides where a value came from, and emits no instruction. The optimiser would otherwise take an address apart, and
/// recompute it in every pass of a loop to save a register.
KACHEL_DEVICE int opaque(int value) {
  asm("" : "+r"(value));
  return value;
}

KACHEL_DEVICE char* opaque(char* value) {
  asm("" : "+l"(value));
  return value;
}

// ---- Between threads

/// Waits until `threads` threads, whole warps, have reached the barrier with this id (0 to 15).
KACHEL_DEVICE void sync_threads(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

/// There is no cheaper barrier for shared memory alone.
KACHEL_DEVICE void sync_shared(int id, int threads) { sync_threads(id, threads); }

/// Arrives at a named barrier without waiting.
KACHEL_DEVICE void pass_threads(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

KACHEL_DEVICE void sync_warp() { asm volatile("bar.warp.sync 0xffffffff;" ::: "memory"); }

/// Returns the value that lane `source` passes.
KACHEL_DEVICE u32 shuffle(u32 value, int source) {
  u32 result = 0;
  asm volatile("shfl.sync.idx.b32 %0, %1, %2, 31, 0xffffffff;" : "=r"(result) : "r"(value), "r"(source));
  return result;
}

/// This is shuffle for a source that is the same in all lanes.
KACHEL_DEVICE u32 broadcast(u32 value, int source) { return shuffle(value, source); }

/// Returns the value that lane (this one ^ `distance`) passes. A constant distance takes no register.
KACHEL_DEVICE u32 shuffle_xor(u32 value, int distance) {
  u32 result = 0;
  asm volatile("shfl.sync.bfly.b32 %0, %1, %2, 31, 0xffffffff;" : "=r"(result) : "r"(value), "r"(distance));
  return result;
}

/// This is shuffle with `source` counted within this lane's quad. A constant source takes no register.
KACHEL_DEVICE u32 shuffle_in_quad(u32 value, int source) {
  u32 result = 0;
  asm volatile("shfl.sync.idx.b32 %0, %1, %2, 0x1c1f, 0xffffffff;" : "=r"(result) : "r"(value), "r"(source));
  return result;
}

/// Bit l is what lane l passes, or 0 if it has ended.
KACHEL_DEVICE u32 ballot(bool vote) {
  u32 result = 0;
  asm volatile("{.reg .pred p; setp.ne.b32 p, %1, 0; vote.sync.ballot.b32 %0, p, 0xffffffff;}"
               : "=r"(result)
               : "r"(vote ? 1 : 0));
  return result;
}

KACHEL_DEVICE u32 largest_in_warp(u32 value) {
  asm volatile("redux.sync.max.u32 %0, %0, 0xffffffff;" : "+r"(value));
  return value;
}

// ---- Global memory

/// Returns the cache policy that evicts lines first, so that a stream of weights does not push reused data out of the
/// L2.
KACHEL_DEVICE u64 evict_first() {
  u64 policy = 0;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

/// Gives zeros, and reads nothing, unless `valid`. ReadOnce is for 16 bytes that no running kernel writes and that will
/// not be needed again: they bypass the L1, and leave the L2 first.
template <int Bytes, bool ReadOnce = false>
KACHEL_DEVICE Packet<Bytes> load(const char* address, bool valid) {
  Packet<Bytes> packet{};
  u32* w = packet.words;
  const int flag = valid ? 1 : 0;
  if constexpr (Bytes == 16 && ReadOnce) {
    asm volatile(
        "{.reg .pred p; setp.ne.b32 p, %5, 0;"
        "@p ld.global.nc.L1::no_allocate.L2::cache_hint.v4.b32 {%0, %1, %2, %3}, [%4], %6;}"
        : "+r"(w[0]), "+r"(w[1]), "+r"(w[2]), "+r"(w[3])
        : "l"(address), "r"(flag), "l"(evict_first()));
  } else if constexpr (Bytes == 16) {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.v4.b32 {%0, %1, %2, %3}, [%4];}"
                 : "+r"(w[0]), "+r"(w[1]), "+r"(w[2]), "+r"(w[3])
                 : "l"(address), "r"(flag));
  } else if constexpr (Bytes == 8) {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %3, 0; @p ld.global.v2.b32 {%0, %1}, [%2];}"
                 : "+r"(w[0]), "+r"(w[1])
                 : "l"(address), "r"(flag));
  } else {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.u%3 %0, [%1];}"
                 : "+r"(w[0])
                 : "l"(address), "r"(flag), "n"(8 * Bytes));
  }
  return packet;
}

/// Writes nothing unless `valid`.
template <int Bytes>
KACHEL_DEVICE void store(char* address, const Packet<Bytes>& packet, bool valid) {
  const u32* w = packet.words;
  const int flag = valid ? 1 : 0;
  if constexpr (Bytes == 16) {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %1, 0; @p st.global.v4.b32 [%0], {%2, %3, %4, %5};}" ::"l"(address),
                 "r"(flag), "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]));
  } else if constexpr (Bytes == 8) {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %1, 0; @p st.global.v2.b32 [%0], {%2, %3};}" ::"l"(address), "r"(flag),
                 "r"(w[0]), "r"(w[1]));
  } else {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %1, 0; @p st.global.u%3 [%0], %2;}" ::"l"(address), "r"(flag),
                 "r"(w[0]), "n"(8 * Bytes));
  }
}

/// Loads a word that atomics may be changing. It gives any of the values that the word has had in this launch.
KACHEL_DEVICE u32 load_stale(const char* address) { return load<4>(address, true).words[0]; }

KACHEL_DEVICE void atomic_min(u64* address, u64 value) {
  asm volatile("red.global.min.u64 [%0], %1;" ::"l"(address), "l"(value) : "memory");
}

// ---- Shared memory

template <int Bytes>
KACHEL_DEVICE Packet<Bytes> load(SharedAddress address) {
  Packet<Bytes> packet{};
  u32* w = packet.words;
  if constexpr (Bytes == 16) {
    asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                 : "r"(address.value));
  } else if constexpr (Bytes == 8) {
    asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];" : "=r"(w[0]), "=r"(w[1]) : "r"(address.value));
  } else {
    asm volatile("ld.shared.u%2 %0, [%1];" : "=r"(w[0]) : "r"(address.value), "n"(8 * Bytes));
  }
  return packet;
}

template <int Bytes>
KACHEL_DEVICE void store(SharedAddress address, const Packet<Bytes>& packet) {
  const u32* w = packet.words;
  if constexpr (Bytes == 16) {
    asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address.value), "r"(w[0]), "r"(w[1]), "r"(w[2]),
                 "r"(w[3]));
  } else if constexpr (Bytes == 8) {
    asm volatile("st.shared.v2.b32 [%0], {%1, %2};" ::"r"(address.value), "r"(w[0]), "r"(w[1]));
  } else {
    asm volatile("st.shared.u%2 [%0], %1;" ::"r"(address.value), "r"(w[0]), "n"(8 * Bytes));
  }
}

/// ldmatrix loads four 8 x 8 matrices of 16-bit elements. Lane l gives the address of row l % 8 of matrix l / 8.
template <bool Transpose>
KACHEL_DEVICE Packet<16> load_matrices(SharedAddress row) {
  Packet<16> packet{};
  u32* w = packet.words;
  if constexpr (Transpose) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                 : "r"(row.value));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                 : "r"(row.value));
  }
  return packet;
}

// ---- Copies from global to shared memory that bypass the registers (cp.async)

/// Writes zeros, and reads nothing, unless `valid`. It takes no hint for the L2: where a term of `to` is warp-uniform,
/// ptxas 13.0 makes an illegal instruction of that for sm_90.
template <int Bytes>
KACHEL_DEVICE void copy_async(SharedAddress to, const char* from, bool valid) {
  const int read = valid ? Bytes : 0;
  if constexpr (Bytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to.value), "l"(from), "r"(read));
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(to.value), "l"(from), "r"(read), "n"(Bytes));
  }
}

/// Makes one group of this thread's copies since the last call.
KACHEL_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;"); }

/// Waits until at most the newest InFlight groups of this thread are unfinished.
template <int InFlight>
KACHEL_DEVICE void wait_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(InFlight) : "memory");
}

// ---- Arithmetic on pairs of fp16 or bf16, the first in the low half of a word

/// Computes (value & mask) | bits in one instruction. The compiler makes two of it when both are constants.
KACHEL_DEVICE u32 mask_and_set(u32 value, u32 mask, u32 bits) {
  u32 result = 0;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(value), "r"(mask), "r"(bits));
  return result;
}

/// Byte i of the result is the byte of (high, low) that the low three bits of the selector's nibble i name. If the
/// nibble's top bit is set, that byte's sign is spread over all eight bits: the result is 0x00 or 0xff.
KACHEL_DEVICE u32 pick_bytes(u32 low, u32 high, u32 selector) {
  u32 result = 0;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
  return result;
}

/// Returns the absolute differences of the four pairs of unsigned bytes.
KACHEL_DEVICE u32 byte_distances(u32 a, u32 b) {
  u32 result = 0;
  asm("vabsdiff4.u32.u32.u32 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(0));
  return result;
}

/// Copies one half of a word into both. Arithmetic on pairs does that to an operand at no cost.
KACHEL_DEVICE u32 double_half(u32 word, bool high) {
  u32 result = 0;
  if (high) {
    asm("{.reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {high, high};}" : "=r"(result) : "r"(word));
  } else {
    asm("{.reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {low, low};}" : "=r"(result) : "r"(word));
  }
  return result;
}

template <Type T>
KACHEL_DEVICE u32 fma_pairs(u32 a, u32 b, u32 c) {
  u32 result = 0;
  if constexpr (T == Type::fp16) {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  } else {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  }
  return result;
}

template <Type T>
KACHEL_DEVICE u32 round_to_pair(float first, float second) {
  u32 result = 0;
  if constexpr (T == Type::fp16) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(result) : "f"(second), "f"(first));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(result) : "f"(second), "f"(first));
  }
  return result;
}

KACHEL_DEVICE float widen_fp16(u32 code) {
  float result = 0;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(static_cast<u16>(code)));
  return result;
}

// ---- Special functions, to within a few units in the last place

KACHEL_DEVICE float exp2(float value) {
  float result = 0;
  asm("ex2.approx.f32 %0, %1;" : "=f"(result) : "f"(value));
  return result;
}

/// This is exp2 in one instruction instead of four. A result below 2^-126 becomes zero.
KACHEL_DEVICE float exp2_flushed(float value) {
  float result = 0;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(value));
  return result;
}

/// Returns the greater, with +0 above -0, or NaN if either is NaN.
KACHEL_DEVICE float max_or_nan(float a, float b) {
  float result = 0;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

/// This is max_or_nan on both halves of a word.
template <Type T>
KACHEL_DEVICE u32 max_or_nan_pairs(u32 a, u32 b) {
  u32 result = 0;
  if constexpr (T == Type::fp16) {
    asm("max.NaN.f16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
  } else {
    asm("max.NaN.bf16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
  }
  return result;
}

KACHEL_DEVICE float reciprocal(float value) {
  float result = 0;
  asm("rcp.approx.f32 %0, %1;" : "=f"(result) : "f"(value));
  return result;
}

/// Near 1 the error is absolute, at about 2^-22.
KACHEL_DEVICE float log2(float value) {
  float result = 0;
  asm("lg2.approx.f32 %0, %1;" : "=f"(result) : "f"(value));
  return result;
}

/// As with fmaxf, a NaN gives way to the other value.
KACHEL_DEVICE float maximum(float a, float b) {
  float result = 0;
  asm("max.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

KACHEL_DEVICE float multiply_add(float a, float b, float c) {
  float result = 0;
  asm("fma.rn.f32 %0, %1, %2, %3;" : "=f"(result) : "f"(a), "f"(b), "f"(c));
  return result;
}

KACHEL_DEVICE float magnitude(float value) {
  float result = 0;
  asm("abs.f32 %0, %1;" : "=f"(result) : "f"(value));
  return result;
}

KACHEL_DEVICE float round_down(float value) {
  float result = 0;
  asm("cvt.rmi.f32.f32 %0, %1;" : "=f"(result) : "f"(value));
  return result;
}

KACHEL_DEVICE float root(float value) {
  float result = 0;
  asm("sqrt.rn.f32 %0, %1;" : "=f"(result) : "f"(value));
  return result;
}

KACHEL_DEVICE float reciprocal_root(float value) {
  float result = 0;
  asm("rsqrt.approx.f32 %0, %1;" : "=f"(result) : "f"(value));
  return result;
}

// ---- Tensor cores

#define KACHEL_MMA(shape, types, sum)                   \
  asm("mma.sync.aligned." shape ".row.col." types       \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, " \
      "{%0, %1, %2, %3};"                               \
      : sum(c[0]), sum(c[1]), sum(c[2]), sum(c[3])      \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

/// Issues an mma.sync of 16 x 8 over 32 bytes of K: c[0..3] += a[0..3] x b[0..1]. T is fp16, bf16, int8 (whose sums are
/// the bits of an int32, and wrap) or fp32 (as tf32: the low 13 bits of each operand are ignored).
template <Type T, class Sum>
KACHEL_DEVICE void warp_mma(Sum* c, const u32* a, const u32* b) {
  if constexpr (T == Type::fp16) {
    KACHEL_MMA("m16n8k16", "f32.f16.f16.f32", "+f");
  } else if constexpr (T == Type::bf16) {
    KACHEL_MMA("m16n8k16", "f32.bf16.bf16.f32", "+f");
  } else if constexpr (T == Type::fp32) {
    KACHEL_MMA("m16n8k8", "f32.tf32.tf32.f32", "+f");
  } else {
    static_assert(T == Type::int8);
    KACHEL_MMA("m16n8k32", "s32.s8.s8.s32", "+r");
  }
}

#undef KACHEL_MMA

// CUDA 12.5 brought the promise that the indices ascend, without which later GPUs are slow.
#if defined(__CUDACC_VER_MAJOR__) && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1205
#define KACHEL_SPARSE_VARIANT "sp::ordered_metadata"
#else
#define KACHEL_SPARSE_VARIANT "sp"
#endif

#define KACHEL_SPARSE_MMA(types)                                                                               \
  asm("mma." KACHEL_SPARSE_VARIANT ".sync.aligned.m16n8k32.row.col." types                                     \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9, %10, %11}, {%0, %1, %2, %3}, %12, %13;"                   \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                                         \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "r"(b[2]), "r"(b[3]), "r"(metadata), \
        "n"(Selector))

/// Issues an mma.sp of 16 x 8 x 32 in fp16 or bf16. a[0..3] has the two kept values of every four along K, laid out as
/// warp_mma's A, and b[0..3] is two of warp_mma's B. A nibble of `metadata` has the places of the two among their four,
/// the lesser in its low bits. Lane 4 g + 2 Selector + h gives the four nibbles from k = 16 h: of row g in the low half
/// of the word, and of row g + 8 in the high half. The other lanes' metadata is ignored.
template <Type T, int Selector>
KACHEL_DEVICE void warp_sparse_mma(float* c, const u32* a, const u32* b, u32 metadata) {
  static_assert(is_half(T) && (Selector == 0 || Selector == 1), "mma.sp takes fp16 or bf16, and a selector of 0 or 1");
  if constexpr (T == Type::fp16) {
    KACHEL_SPARSE_MMA("f32.f16.f16.f32");
  } else {
    KACHEL_SPARSE_MMA("f32.bf16.bf16.f32");
  }
}

#undef KACHEL_SPARSE_MMA
#undef KACHEL_SPARSE_VARIANT

KACHEL_ONLY_AMD(KACHEL_MISSING)

}  // namespace kachel::detail::arch
