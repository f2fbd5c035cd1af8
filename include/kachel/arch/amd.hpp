// AMD's GPUs have these instructions in common, with one thin function each. Those that arch/sm80.hpp has too are
// described there. sim/amd.hpp models the others.
#pragma once

#include "kachel/arch/missing.hpp"
#include "kachel/core/hardware.hpp"

namespace kachel::detail::arch {
namespace helper {

template <class T, int Count>
using Vector = T __attribute__((ext_vector_type(Count)));

/// The compiler's loads and stores take this type for Bytes bytes.
template <int Bytes>
using Unit = Conditional<Bytes == 1, u8,
                         Conditional<Bytes == 2, u16, Conditional<Bytes == 4, u32, Vector<u32, (Bytes + 3) / 4>>>>;

// NOLINTBEGIN(performance-no-int-to-ptr): only a number can be cast into an address space
template <class T>
KACHEL_DEVICE auto* pointer_to(const void* global) {
  return (__attribute__((address_space(1))) T*)reinterpret_cast<u64>(global);
}

template <class T>
KACHEL_DEVICE auto* pointer_to(SharedAddress address) {
  return (__attribute__((address_space(3))) T*)static_cast<u64>(address.value);
}
// NOLINTEND(performance-no-int-to-ptr)

template <class T>
KACHEL_DEVICE Packet<sizeof(T)> as_packet(T value) {
  if constexpr (sizeof(T) <= 4) {
    return {{value}};
  } else {
    return bit_cast<Packet<sizeof(T)>>(value);
  }
}

template <int Bytes>
KACHEL_DEVICE Unit<Bytes> as_unit(const Packet<Bytes>& packet) {
  if constexpr (Bytes <= 4) {
    return static_cast<Unit<Bytes>>(packet.words[0]);
  } else {
    return bit_cast<Unit<Bytes>>(packet);
  }
}

/// Returns registers as the vector that a matrix instruction's builtin takes.
template <class T, class Word>
KACHEL_DEVICE T gathered(const Word* words) {
  T value;
  __builtin_memcpy(&value, words, sizeof value);
  return value;
}

/// This last word of a buffer descriptor means raw 32-bit data, whose bounds are checked by the offset alone.
#if defined(__GFX12__)
inline constexpr u32 kBufferFlags = 0x31004000;
#else
inline constexpr u32 kBufferFlags = 0x00020000;
#endif

KACHEL_DEVICE auto descriptor(BufferAddress address) {
  return __builtin_amdgcn_make_buffer_rsrc(address.start, 0, BufferAddress::kReach, kBufferFlags);
}

/// Beyond the bounds, the hardware reads zeros and drops writes.
KACHEL_DEVICE u32 checked_offset(BufferAddress address, bool valid) {
  return valid ? address.offset : BufferAddress::kReach;
}

}  // namespace helper

// ---- Where this thread is

KACHEL_DEVICE int thread_index() { return static_cast<int>(__builtin_amdgcn_workitem_id_x()); }
KACHEL_DEVICE int block_index() { return static_cast<int>(__builtin_amdgcn_workgroup_id_x()); }
KACHEL_DEVICE int block_count() {
  return static_cast<int>(__builtin_amdgcn_grid_size_x() / __builtin_amdgcn_workgroup_size_x());
}

KACHEL_DEVICE SharedAddress shared_memory() {
  extern __attribute__((shared, aligned(1024))) char kachel_shared_memory[];
  return {static_cast<u32>(reinterpret_cast<u64>((__attribute__((address_space(3))) char*)kachel_shared_memory))};
}

KACHEL_DEVICE int opaque(int value) {
  asm("" : "+v"(value));
  return value;
}

KACHEL_DEVICE u16 opaque(u16 value) {
  asm("" : "+v"(value));
  return value;
}

KACHEL_DEVICE char* opaque(char* value) { return value; }

// ---- Between threads

/// A block has one barrier, for all its waves.
KACHEL_DEVICE void sync_threads(int /*id*/, int /*threads*/) {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

/// It orders shared memory only, so that loads stay in flight across it.
KACHEL_DEVICE void sync_shared(int /*id*/, int /*threads*/) {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup", "local");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup", "local");
}

KACHEL_DEVICE void sync_warp() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

KACHEL_DEVICE u32 shuffle(u32 value, int source) { return __builtin_amdgcn_ds_bpermute(4 * source, value); }

KACHEL_DEVICE u32 shuffle_xor(u32 value, int distance) { return shuffle(value, thread_index() ^ distance); }

KACHEL_DEVICE u32 shuffle_in_quad(u32 value, int source) { return shuffle(value, (thread_index() & ~3) + source); }

/// This is shuffle for a source that is the same in all lanes. The result is in a scalar register.
KACHEL_DEVICE u32 broadcast(u32 value, int source) { return __builtin_amdgcn_readlane(value, source); }

// ---- Global memory

template <int Bytes, bool ReadOnce = false>
KACHEL_DEVICE Packet<Bytes> load(const char* address, bool valid) {
  return valid ? helper::as_packet(*helper::pointer_to<helper::Unit<Bytes>>(address)) : Packet<Bytes>{};
}

template <int Bytes>
KACHEL_DEVICE void store(char* address, const Packet<Bytes>& packet, bool valid) {
  if (valid) *helper::pointer_to<helper::Unit<Bytes>>(address) = helper::as_unit(packet);
}

/// It is one instruction whether or not any lane is valid, so that wait_loads can count it.
template <int Bytes, bool ReadOnce = false>
KACHEL_DEVICE Packet<Bytes> load(BufferAddress address, bool valid) {
  const auto buffer = helper::descriptor(address);
  const u32 offset = helper::checked_offset(address, valid);
  if constexpr (Bytes == 16) return helper::as_packet(__builtin_amdgcn_raw_buffer_load_b128(buffer, offset, 0, 0));
  if constexpr (Bytes == 8) return helper::as_packet(__builtin_amdgcn_raw_buffer_load_b64(buffer, offset, 0, 0));
  if constexpr (Bytes == 4) return helper::as_packet(__builtin_amdgcn_raw_buffer_load_b32(buffer, offset, 0, 0));
  if constexpr (Bytes == 2) return helper::as_packet(__builtin_amdgcn_raw_buffer_load_b16(buffer, offset, 0, 0));
  if constexpr (Bytes == 1) return helper::as_packet(__builtin_amdgcn_raw_buffer_load_b8(buffer, offset, 0, 0));
}

template <int Bytes>
KACHEL_DEVICE void store(BufferAddress address, const Packet<Bytes>& packet, bool valid) {
  const auto buffer = helper::descriptor(address);
  const u32 offset = helper::checked_offset(address, valid);
  const auto value = helper::as_unit(packet);
  if constexpr (Bytes == 16) __builtin_amdgcn_raw_buffer_store_b128(value, buffer, offset, 0, 0);
  if constexpr (Bytes == 8) __builtin_amdgcn_raw_buffer_store_b64(value, buffer, offset, 0, 0);
  if constexpr (Bytes == 4) __builtin_amdgcn_raw_buffer_store_b32(value, buffer, offset, 0, 0);
  if constexpr (Bytes == 2) __builtin_amdgcn_raw_buffer_store_b16(value, buffer, offset, 0, 0);
  if constexpr (Bytes == 1) __builtin_amdgcn_raw_buffer_store_b8(value, buffer, offset, 0, 0);
}

KACHEL_DEVICE u32 load_stale(const char* address) { return load<4>(address, true).words[0]; }

KACHEL_DEVICE void atomic_min(u64* address, u64 value) {
  __hip_atomic_fetch_min(address, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}

// ---- Shared memory (LDS)

template <int Bytes>
KACHEL_DEVICE Packet<Bytes> load(SharedAddress address) {
  return helper::as_packet(*helper::pointer_to<helper::Unit<Bytes>>(address));
}

template <int Bytes>
KACHEL_DEVICE void store(SharedAddress address, const Packet<Bytes>& packet) {
  *helper::pointer_to<helper::Unit<Bytes>>(address) = helper::as_unit(packet);
}

// ---- Arithmetic on pairs

KACHEL_DEVICE u32 mask_and_set(u32 value, u32 mask, u32 bits) { return (value & mask) | bits; }

/// With a constant selector that spreads no sign, it is one v_perm_b32.
KACHEL_DEVICE u32 pick_bytes(u32 low, u32 high, u32 selector) {
  const u32 nibbles =
      (selector & 0xfU) | (selector & 0xf0U) << 4 | (selector & 0xf00U) << 8 | (selector & 0xf000U) << 12;
  const u32 bytes = __builtin_amdgcn_perm(high, low, nibbles & 0x07070707U);
  const u32 spread = (nibbles >> 3) & 0x01010101U;
  return (bytes & ~(spread * 0xffU)) | ((bytes >> 7) & spread) * 0xffU;
}

KACHEL_DEVICE u32 double_half(u32 word, bool high) { return pick_bytes(word, 0, high ? 0x3232 : 0x1010); }

template <Type T>
KACHEL_DEVICE u32 round_to_pair(float first, float second) {
  using Half = Conditional<T == Type::fp16, _Float16, __bf16>;
  return bit_cast<u32>(helper::Vector<Half, 2>{static_cast<Half>(first), static_cast<Half>(second)});
}

/// bf16 goes through fp32, so a result of more than 24 significant bits is rounded twice.
template <Type T>
KACHEL_DEVICE u32 fma_pairs(u32 a, u32 b, u32 c) {
  if constexpr (T == Type::fp16) {
    using Pair = helper::Vector<_Float16, 2>;
    return bit_cast<u32>(__builtin_elementwise_fma(bit_cast<Pair>(a), bit_cast<Pair>(b), bit_cast<Pair>(c)));
  } else {
    const auto low = [](u32 pair) KACHEL_INLINE_LAMBDA { return bit_cast<float>(pair << 16); };
    const auto high = [](u32 pair) KACHEL_INLINE_LAMBDA { return bit_cast<float>(pair & 0xffff0000U); };
    return round_to_pair<T>(__builtin_fmaf(low(a), low(b), low(c)), __builtin_fmaf(high(a), high(b), high(c)));
  }
}

KACHEL_DEVICE float widen_fp16(u32 code) { return bit_cast<_Float16>(static_cast<u16>(code)); }

// ---- Special functions. None of these needs a maths library.

KACHEL_DEVICE float exp2(float value) { return __builtin_exp2f(value); }
KACHEL_DEVICE float exp2_flushed(float value) { return __builtin_amdgcn_exp2f(value); }

KACHEL_DEVICE float max_or_nan(float a, float b) {
  return __builtin_isunordered(a, b) ? __builtin_nanf("") : __builtin_fmaxf(a, b);
}

KACHEL_DEVICE float reciprocal(float value) { return 1 / value; }
KACHEL_DEVICE float log2(float value) { return __builtin_log2f(value); }
KACHEL_DEVICE float maximum(float a, float b) { return __builtin_fmaxf(a, b); }
KACHEL_DEVICE float multiply_add(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
KACHEL_DEVICE float magnitude(float value) { return __builtin_fabsf(value); }
KACHEL_DEVICE float round_down(float value) { return __builtin_floorf(value); }
KACHEL_DEVICE float root(float value) { return __builtin_sqrtf(value); }
KACHEL_DEVICE float reciprocal_root(float value) { return 1 / __builtin_sqrtf(value); }

// ---- Hints to the compiler's and the hardware's schedulers. They change no result.

/// No instruction moves across it.
KACHEL_DEVICE void schedule_fence() { __builtin_amdgcn_sched_barrier(0); }

/// The value is worked out before this point, and not only where it is next needed.
template <class Word>
KACHEL_DEVICE void pin(Word& value) {
  asm volatile("" : "+v"(value));
}

/// Asks for Count instructions of a kind next. Calls that follow each other make a pattern.
template <Issue Kind, int Count>
KACHEL_DEVICE void schedule_next() {
  constexpr int kMask = Kind == Issue::product ? 0x8 : Kind == Issue::global_load ? 0x20 : 0x100;
  __builtin_amdgcn_sched_group_barrier(kMask, Count, 0);
}

KACHEL_ONLY_NVIDIA(KACHEL_MISSING)

}  // namespace kachel::detail::arch
