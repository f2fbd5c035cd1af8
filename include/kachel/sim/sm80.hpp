// The functions of arch/sm80.hpp, which describes them, for a kernel that is compiled for the simulator.
#pragma once

#include "kachel/sim/machine.hpp"

namespace kachel::detail::arch {

// ---- Where this thread is

inline int thread_index() { return sim::current_machine->thread_index(); }
inline int block_index() { return sim::current_machine->block_index(); }
inline int block_count() { return sim::current_machine->block_count(); }
inline SharedAddress shared_memory() { return sim::current_machine->shared_memory(); }

inline void expect(bool condition, const char* otherwise) {
  if (!condition) sim::current_machine->fail_expectation(otherwise);
}

// ---- Between threads

inline void sync_threads(int id, int threads) { sim::current_machine->sync_threads(id, threads, true); }
inline void sync_shared(int id, int threads) { sim::current_machine->sync_shared(id, threads); }
inline void pass_threads(int id, int threads) { sim::current_machine->sync_threads(id, threads, false); }
inline int opaque(int value) { return value; }
inline char* opaque(char* value) { return value; }

inline void sync_warp() { sim::current_machine->sync_warp(); }
inline u32 shuffle(u32 value, int source) { return sim::current_machine->shuffle(value, source); }
inline u32 broadcast(u32 value, int source) { return shuffle(value, source); }
inline u32 shuffle_xor(u32 value, int distance) { return shuffle(value, thread_index() ^ distance); }
inline u32 shuffle_in_quad(u32 value, int source) { return shuffle(value, (thread_index() & ~3) + source); }
inline u32 ballot(bool vote) { return sim::current_machine->ballot(vote); }

inline u32 largest_in_warp(u32 value) {
  for (int distance = 1; distance < 32; distance *= 2) value = greater(value, shuffle_xor(value, distance));
  return value;
}

// ---- Global memory

template <int Bytes, bool ReadOnce = false>
Packet<Bytes> load(const char* address, bool valid) {
  Packet<Bytes> packet{};
  sim::current_machine->load_global(packet.words, address, Bytes, valid);
  return packet;
}

template <int Bytes>
void store(char* address, const Packet<Bytes>& packet, bool valid) {
  sim::current_machine->store_global(address, packet.words, Bytes, valid);
}

inline u32 load_stale(const char* address) { return sim::current_machine->load_stale(address); }
inline void atomic_min(u64* address, u64 value) { sim::current_machine->atomic_min(address, value); }

// ---- Shared memory

template <int Bytes>
Packet<Bytes> load(SharedAddress address) {
  Packet<Bytes> packet{};
  sim::current_machine->load_shared(packet.words, address, Bytes);
  return packet;
}

template <int Bytes>
void store(SharedAddress address, const Packet<Bytes>& packet) {
  sim::current_machine->store_shared(address, packet.words, Bytes);
}

template <bool Transpose>
Packet<16> load_matrices(SharedAddress row) {
  Packet<16> packet{};
  sim::current_machine->load_matrices(packet.words, row, Transpose);
  return packet;
}

// ---- cp.async

template <int Bytes>
void copy_async(SharedAddress to, const char* from, bool valid) {
  static_assert(Bytes == 4 || Bytes == 8 || Bytes == 16, "cp.async moves 4, 8 or 16 bytes");
  sim::current_machine->copy_async(to, from, Bytes, valid);
}

inline void commit_copies() { sim::current_machine->commit_copies(); }

template <int InFlight>
void wait_copies() {
  static_assert(InFlight >= 0, "a wait cannot leave a negative number of groups in flight");
  sim::current_machine->wait_copies(InFlight);
}

// ---- Arithmetic

inline u32 mask_and_set(u32 value, u32 mask, u32 bits) { return (value & mask) | bits; }

inline u32 pick_bytes(u32 low, u32 high, u32 selector) {
  const u64 bytes = static_cast<u64>(high) << 32 | low;
  const auto pick = [bytes](u32 nibble) {
    const u32 byte = static_cast<u32>(bytes >> (8 * (nibble & 7))) & 0xffU;
    // prmt takes a nibble's top bit as an order to spread the byte's sign.
    return (nibble & 8) == 0 ? byte : (byte >> 7) * 0xffU;
  };
  return pick(selector) | pick(selector >> 4) << 8 | pick(selector >> 8) << 16 | pick(selector >> 12) << 24;
}

inline u32 byte_distances(u32 a, u32 b) {
  u32 result = 0;
  for (int shift = 0; shift < 32; shift += 8) {
    const u32 first = a >> shift & 0xffU;
    const u32 second = b >> shift & 0xffU;
    result |= (greater(first, second) - lesser(first, second)) << shift;
  }
  return result;
}

inline u32 double_half(u32 word, bool high) { return pick_bytes(word, 0, high ? 0x3232 : 0x1010); }

template <Type T>
u32 fma_pairs(u32 a, u32 b, u32 c) {
  return sim::current_machine->fma_pairs(T, a, b, c);
}

template <Type T>
u32 round_to_pair(float first, float second) {
  return sim::current_machine->round_to_pair(T, first, second);
}

inline float widen_fp16(u32 code) { return sim::current_machine->widen_fp16(code); }

// ---- Special functions

inline float exp2(float value) { return sim::current_machine->exp2(value); }
inline float exp2_flushed(float value) { return value < -126 ? 0 : exp2(value); }

inline float max_or_nan(float a, float b) {
  if (a == b) return bit_cast<float>(bit_cast<u32>(a) & bit_cast<u32>(b));
  return a < b ? b : b < a ? a : bit_cast<float>(0x7fffffffU);
}

template <Type T>
u32 max_or_nan_pairs(u32 a, u32 b) {
  const auto widened = [](u32 code) { return T == Type::fp16 ? widen_fp16(code) : bit_cast<float>(code << 16); };
  return round_to_pair<T>(max_or_nan(widened(a & 0xffffU), widened(b & 0xffffU)),
                          max_or_nan(widened(a >> 16), widened(b >> 16)));
}

inline float reciprocal(float value) { return 1 / value; }
inline float log2(float value) { return sim::current_machine->log2(value); }
inline float maximum(float a, float b) { return __builtin_fmaxf(a, b); }
inline float multiply_add(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline float magnitude(float value) { return __builtin_fabsf(value); }
inline float round_down(float value) { return __builtin_floorf(value); }
inline float root(float value) { return __builtin_sqrtf(value); }
inline float reciprocal_root(float value) { return sim::current_machine->reciprocal_root(value); }

// ---- Tensor cores

namespace helper {

constexpr bool is_sum_for(Type type, const float* /*sums*/) { return type != Type::int8; }
constexpr bool is_sum_for(Type type, const u32* /*sums*/) { return type == Type::int8; }

}  // namespace helper

template <Type T, class Sum>
void warp_mma(Sum* c, const u32* a, const u32* b) {
  static_assert(is_half(T) || T == Type::fp32 || T == Type::int8, "arch/sm80.hpp has no mma.sync of this type");
  static_assert(helper::is_sum_for(T, static_cast<Sum*>(nullptr)), "the sums are u32 for int8, and otherwise floats");
  sim::current_machine->warp_mma(T, c, a, b);
}

template <Type T, int Selector>
void warp_sparse_mma(float* c, const u32* a, const u32* b, u32 metadata) {
  static_assert(is_half(T) && (Selector == 0 || Selector == 1), "mma.sp takes fp16 or bf16, and a selector of 0 or 1");
  sim::current_machine->warp_sparse_mma(T, Selector, c, a, b, metadata);
}

}  // namespace kachel::detail::arch
