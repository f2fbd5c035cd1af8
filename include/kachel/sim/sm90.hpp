// The functions of arch/sm90.hpp and arch/wgmma.hpp, which describe them, for a kernel that is compiled for the
// simulator.
#pragma once

#include "kachel/sim/sm80.hpp"

namespace kachel::detail::arch {

// ---- Overlapped launch

inline void let_next_kernel_start() { sim::current_machine->hint(sim::Hint::let_next_kernel_start); }
inline void wait_for_previous_kernel() { sim::current_machine->wait_for_previous_kernel(); }

// ---- Warps and warpgroups

inline bool elect_lane() { return sim::current_machine->elect_lane(); }

namespace helper {

template <int Registers>
void set_register_count(bool grows) {
  static_assert(Registers >= 24 && Registers <= 256 && Registers % 8 == 0,
                "setmaxnreg takes a multiple of 8 from 24 to 256");
  sim::current_machine->set_register_count(Registers, grows);
}

}  // namespace helper

template <int Registers>
void shrink_registers() {
  helper::set_register_count<Registers>(false);
}

template <int Registers>
void grow_registers() {
  helper::set_register_count<Registers>(true);
}

template <bool Transpose>
void store_matrices(SharedAddress row, const Packet<16>& packet) {
  sim::current_machine->store_matrices(row, packet.words, Transpose);
}

// ---- Pairs of fp8 or bf8

template <Type T>
u32 round_to_fp8_pair(float first, float second) {
  static_assert(is_fp8(T), "a pair can be narrowed to fp8 or bf8");
  return sim::current_machine->round_to_fp8_pair(T, first, second);
}

template <Type T>
u32 narrow_fp16_pair(u32 pair) {
  return round_to_fp8_pair<T>(widen_fp16(pair), widen_fp16(pair >> 16));
}

inline u32 widen_fp8_pair(u32 codes) { return sim::current_machine->widen_fp8_pair(codes); }

// ---- Clusters

inline void cluster_arrive() { sim::current_machine->cluster_arrive(false); }
inline void cluster_wait() { sim::current_machine->cluster_wait(); }
inline void cluster_arrive_relaxed() { sim::current_machine->cluster_arrive(true); }
inline ClusterAddress in_block(SharedAddress address, int rank) {
  return sim::current_machine->in_block(address, rank);
}

template <int Bytes>
Packet<Bytes> load(ClusterAddress address) {
  Packet<Bytes> packet{};
  sim::current_machine->load_remote(packet.words, address, Bytes);
  return packet;
}

// ---- mbarriers

inline void barrier_init(SharedAddress barrier, int arrivals) { sim::current_machine->barrier_init(barrier, arrivals); }
inline void fence_barrier_init() { sim::current_machine->hint(sim::Hint::fence_barrier_init); }
inline void barrier_arrive(ClusterAddress barrier) { sim::current_machine->barrier_arrive(barrier); }

// As on the GPU, a shared address is also the cluster address of the same byte.
inline void barrier_arrive(SharedAddress barrier) { barrier_arrive(ClusterAddress{barrier.value}); }

inline void barrier_arrive_and_expect(SharedAddress barrier, int bytes) {
  sim::current_machine->barrier_arrive_and_expect(barrier, bytes);
}

inline void arrive_after_async_loads(SharedAddress barrier) { sim::current_machine->arrive_after_async_loads(barrier); }

inline void barrier_wait(SharedAddress barrier, int parity) { sim::current_machine->barrier_wait(barrier, parity); }

// ---- Prefetches

template <bool ReadOnce>
void prefetch_bytes(const char* first, int bytes) {
  sim::current_machine->prefetch(first, bytes);
}

// ---- TMA

inline void fence_async_proxy() { sim::current_machine->hint(sim::Hint::fence_async_proxy); }
inline void prefetch_map(const TensorMap& /*map*/) { sim::current_machine->hint(sim::Hint::prefetch_map); }

template <int Rank>
void load_box(SharedAddress to, const TensorMap& map, const int (&corner)[Rank], SharedAddress barrier) {
  sim::current_machine->load_box(to, map, sim::box_origin(corner), barrier);
}

template <int Rank>
void load_box_once(SharedAddress to, const TensorMap& map, const int (&corner)[Rank], SharedAddress barrier) {
  load_box(to, map, corner, barrier);
}

template <int Rank>
void multicast_box(SharedAddress to, const TensorMap& map, const int (&corner)[Rank], SharedAddress barrier,
                   u32 ranks) {
  sim::current_machine->multicast_box(to, map, sim::box_origin(corner), barrier, ranks);
}

template <int Dims>
void load_box(SharedAddress to, const TensorMap& map, const PixelCorner<Dims>& corner, SharedAddress barrier) {
  sim::current_machine->load_box(to, map, sim::box_origin(corner), barrier);
}

template <int Dims>
void multicast_box(SharedAddress to, const TensorMap& map, const PixelCorner<Dims>& corner, SharedAddress barrier,
                   u32 ranks) {
  sim::current_machine->multicast_box(to, map, sim::box_origin(corner), barrier, ranks);
}

template <int Rank>
void store_box(const TensorMap& map, const int (&corner)[Rank], SharedAddress from) {
  sim::current_machine->store_box(map, sim::box_origin(corner), from);
}

inline void commit_box_stores() { sim::current_machine->commit_box_stores(); }

template <int InFlight>
void wait_box_stores() {
  static_assert(InFlight >= 0, "a wait cannot leave a negative number of groups in flight");
  sim::current_machine->wait_box_stores(InFlight);
}

// ---- wgmma

inline void warpgroup_fence() { sim::current_machine->warpgroup_fence(); }
inline void warpgroup_commit() { sim::current_machine->warpgroup_commit(); }

template <int InFlight>
void warpgroup_wait() {
  static_assert(InFlight >= 0, "a wait cannot leave a negative number of groups in flight");
  sim::current_machine->warpgroup_wait(InFlight);
}

inline void pin(float& /*value*/) {}
inline void pin(u32& /*value*/) {}

namespace helper {

constexpr bool are_wgmma_types(Type a, Type b) {
  return is_fp8(a) ? is_fp8(b) : a == b && (is_half(a) || a == Type::fp32 || a == Type::int8);
}

template <WgmmaForm F>
void set_a(sim::WarpgroupMma& operands, const u32* registers) {
  static_assert(is_half(F.a) || (bits_of(F.a) == 8 && !F.sparse), "wgmma takes this A only from shared memory");
  static_assert(!F.a_mn_major, "only an A in shared memory can be MN-major");
  operands.a_registers = registers;
}

template <WgmmaForm F>
void set_a(sim::WarpgroupMma& operands, u32* registers) {
  set_a<F>(operands, static_cast<const u32*>(registers));
  operands.a_is_variable = true;
}

/// The machine only copies the bits of tf32.
template <WgmmaForm F>
void set_a(sim::WarpgroupMma& operands, const float* registers) {
  static_assert(F.a == Type::fp32, "only an A of tf32 is given as floats");
  operands.a_registers = reinterpret_cast<const u32*>(registers);
}

template <WgmmaForm F>
void set_a(sim::WarpgroupMma& operands, u64 descriptor) {
  static_assert(!F.sparse || is_fp8(F.a), "a sparse A in shared memory must be fp8 or bf8");
  operands.a = descriptor;
}

}  // namespace helper

template <WgmmaForm F, class Sum, class A>
void warpgroup_mma(Sum* c, A a, u64 b, bool add, u32 metadata = 0) {
  static_assert(is_wgmma_width(F.n), "arch/wgmma.hpp has no instruction of this width");
  static_assert(helper::are_wgmma_types(F.a, F.b), "wgmma does not multiply these types");
  static_assert((is_half(F.a) && !F.sparse) || !(F.a_mn_major || F.b_mn_major),
                "only dense fp16 and bf16 can be MN-major");
  static_assert(F.selector == 0 || (F.selector == 1 && F.sparse && is_half(F.a)),
                "the selector is 0, or for sparse fp16 and bf16 also 1");
  static_assert(helper::is_sum_for(F.a, static_cast<Sum*>(nullptr)), "the sums are u32 for int8, and otherwise floats");
  sim::WarpgroupMma operands{.form = F, .c = c, .b = b, .add = add, .metadata = metadata};
  helper::set_a<F>(operands, a);
  sim::current_machine->warpgroup_mma(operands);
}

}  // namespace kachel::detail::arch
