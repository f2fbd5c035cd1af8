// Hopper adds these instructions, and those of arch/wgmma.hpp. sim/sm90.hpp models them.
#pragma once

#include "kachel/arch/sm80.hpp"
#include "kachel/core/im2col.hpp"

namespace kachel::detail::arch {

// ---- Programmatic dependent launch. Both functions do nothing in an ordinary launch.

/// Lets the next kernel of the stream start, once every block has called this or ended.
KACHEL_DEVICE void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;"); }

/// Returns when the kernels before this one have ended and their writes can be seen.
KACHEL_DEVICE void wait_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// ---- Warps and warpgroups

/// Returns true in one lane. The whole warp must call it.
KACHEL_DEVICE bool elect_lane() {
  u32 elected = 0;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p;}" : "=r"(elected));
  return elected != 0;
}

template <int Registers>
KACHEL_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}

template <int Registers>
KACHEL_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

/// stmatrix is the reverse of load_matrices.
template <bool Transpose>
KACHEL_DEVICE void store_matrices(SharedAddress row, const Packet<16>& packet) {
  const u32* w = packet.words;
  if constexpr (Transpose) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row.value), "r"(w[0]),
                 "r"(w[1]), "r"(w[2]), "r"(w[3]));
  } else {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row.value), "r"(w[0]),
                 "r"(w[1]), "r"(w[2]), "r"(w[3]));
  }
}

// ---- Pairs of fp8 or bf8, in the low 16 bits of a word with the first lowest. Narrowing rounds to nearest even,
// stops at the largest finite value, also for an infinity, and gives 0x7f for NaN.

template <Type T>
KACHEL_DEVICE u32 narrow_fp16_pair(u32 pair) {
  static_assert(is_fp8(T), "narrow_fp16_pair gives fp8 or bf8");
  u16 result = 0;
  if constexpr (T == Type::fp8) {
    asm("cvt.rn.satfinite.e4m3x2.f16x2 %0, %1;" : "=h"(result) : "r"(pair));
  } else {
    asm("cvt.rn.satfinite.e5m2x2.f16x2 %0, %1;" : "=h"(result) : "r"(pair));
  }
  return result;
}

template <Type T>
KACHEL_DEVICE u32 round_to_fp8_pair(float first, float second) {
  static_assert(is_fp8(T), "round_to_fp8_pair gives fp8 or bf8");
  u16 result = 0;
  if constexpr (T == Type::fp8) {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(result) : "f"(second), "f"(first));
  } else {
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(result) : "f"(second), "f"(first));
  }
  return result;
}

/// Returns two fp8 (e4m3) as a pair of fp16, exactly. The upper half of `codes` is ignored.
KACHEL_DEVICE u32 widen_fp8_pair(u32 codes) {
  u32 result = 0;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(result) : "h"(static_cast<u16>(codes)));
  return result;
}

// ---- Clusters. Block b of the grid has rank b % (cluster size).

/// These are the two halves of a barrier over all threads of the cluster that have not ended. It orders their accesses
/// to shared memory. Where the toolkit can say just that, it spares the arrival a wait for all writes to global memory.
KACHEL_DEVICE void cluster_arrive() {
#if defined(__CUDACC_VER_MAJOR__) && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
  asm volatile("fence.release.sync_restrict::shared::cta.cluster; barrier.cluster.arrive.relaxed;" ::: "memory");
#else
  asm volatile("barrier.cluster.arrive;" ::: "memory");
#endif
}

KACHEL_DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

/// Arrives without waiting for this thread's earlier writes to be seen.
KACHEL_DEVICE void cluster_arrive_relaxed() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }

/// Returns the same place in the shared memory of the block with this rank.
KACHEL_DEVICE ClusterAddress in_block(SharedAddress address, int rank) {
  u32 result = 0;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(result) : "r"(address.value), "r"(rank));
  return {result};
}

template <int Bytes>
KACHEL_DEVICE Packet<Bytes> load(ClusterAddress address) {
  Packet<Bytes> packet{};
  u32* w = packet.words;
  if constexpr (Bytes == 16) {
    asm volatile("ld.shared::cluster.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                 : "r"(address.value));
  } else if constexpr (Bytes == 8) {
    asm volatile("ld.shared::cluster.v2.b32 {%0, %1}, [%2];" : "=r"(w[0]), "=r"(w[1]) : "r"(address.value));
  } else {
    asm volatile("ld.shared::cluster.u%2 %0, [%1];" : "=r"(w[0]) : "r"(address.value), "n"(8 * Bytes));
  }
  return packet;
}

// ---- mbarriers: 8 bytes of shared memory. A phase ends when all arrivals and all expected bytes are in.

KACHEL_DEVICE void barrier_init(SharedAddress barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier.value), "r"(arrivals) : "memory");
}

/// Goes between barrier_init and the block or cluster barrier after which others use the mbarriers.
KACHEL_DEVICE void fence_barrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

KACHEL_DEVICE void barrier_arrive(SharedAddress barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier.value) : "memory");
}

KACHEL_DEVICE void barrier_arrive(ClusterAddress barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier.value) : "memory");
}

KACHEL_DEVICE void barrier_arrive_and_expect(SharedAddress barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier.value), "r"(bytes) : "memory");
}

/// Makes one of the barrier's expected arrivals once all of this thread's earlier copy_async have landed, committed or
/// not. It publishes those copies and no ordinary store. A thread that has waited for the phase may load them at once,
/// and needs fence_async_proxy before wgmma or TMA reads them.
KACHEL_DEVICE void arrive_after_async_loads(SharedAddress barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier.value) : "memory");
}

/// Returns once the barrier's current phase has the other parity. So on a new barrier, parity 1 returns at once.
KACHEL_DEVICE void barrier_wait(SharedAddress barrier, int parity) {
  asm volatile("{.reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again;}" ::"r"(
                   barrier.value),
               "r"(parity)
               : "memory");
}

// ---- Prefetches

/// Prefetches into the L2. The address and the size are multiples of 16 bytes. ReadOnce is as for load.
template <bool ReadOnce>
KACHEL_DEVICE void prefetch_bytes(const char* first, int bytes) {
  if constexpr (ReadOnce) {
    asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(first), "r"(bytes),
                 "l"(evict_first()));
  } else {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(first), "r"(bytes));
  }
}

// ---- The copy engine (TMA). Coordinates count elements, and the fastest comes first. One thread issues a copy.

/// Goes between this thread's ordinary shared-memory stores and the barrier after which TMA or wgmma reads them.
KACHEL_DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

KACHEL_DEVICE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

// An instruction names the rank and lists as many coordinates. Its first operands are the map and five coordinates, of
// which the text uses only those that there are.
#define KACHEL_COORDINATE(i) "r"(corner[(i) < Rank ? (i) : 0])
#define KACHEL_BOX_OF_RANK(rank, coordinates, before, after, ...)                                        \
  if constexpr (Rank == (rank)) {                                                                        \
    asm volatile("cp.async.bulk.tensor." #rank "d." before "[%0, {" coordinates "}]" after ::"l"(&map),  \
                 KACHEL_COORDINATE(0), KACHEL_COORDINATE(1), KACHEL_COORDINATE(2), KACHEL_COORDINATE(3), \
                 KACHEL_COORDINATE(4), __VA_ARGS__                                                       \
                 : "memory");                                                                            \
  }
#define KACHEL_BOX(...)                                                      \
  static_assert(Rank <= kMaxMapRank, "a tensor map has up to 5 dimensions"); \
  KACHEL_BOX_OF_RANK(1, "%1", __VA_ARGS__)                                   \
  KACHEL_BOX_OF_RANK(2, "%1, %2", __VA_ARGS__)                               \
  KACHEL_BOX_OF_RANK(3, "%1, %2, %3", __VA_ARGS__)                           \
  KACHEL_BOX_OF_RANK(4, "%1, %2, %3, %4", __VA_ARGS__)                       \
  KACHEL_BOX_OF_RANK(5, "%1, %2, %3, %4, %5", __VA_ARGS__)

/// Copies a box, with zeros where it leaves the array, and counts all of the box's bytes at the barrier.
template <int Rank>
KACHEL_DEVICE void load_box(SharedAddress to, const TensorMap& map, const int (&corner)[Rank], SharedAddress barrier) {
  KACHEL_BOX("shared::cluster.global.mbarrier::complete_tx::bytes [%6], ", ", [%7];", "r"(to.value), "r"(barrier.value))
}

/// This is load_box for data that will not be needed again.
template <int Rank>
KACHEL_DEVICE void load_box_once(SharedAddress to, const TensorMap& map, const int (&corner)[Rank],
                                 SharedAddress barrier) {
  KACHEL_BOX("shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%6], ", ", [%7], %8;", "r"(to.value),
             "r"(barrier.value), "l"(evict_first()))
}

/// This is load_box into each block whose rank's bit is set, at the same address and barrier in each.
template <int Rank>
KACHEL_DEVICE void multicast_box(SharedAddress to, const TensorMap& map, const int (&corner)[Rank],
                                 SharedAddress barrier, u32 ranks) {
  KACHEL_BOX("shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%6], ", ", [%7], %8;",
             "r"(to.value), "r"(barrier.value), "h"(static_cast<u16>(ranks)))
}

/// Writes as much of a box as lies inside the array, with each row's end rounded up to 16 bytes.
template <int Rank>
KACHEL_DEVICE void store_box(const TensorMap& map, const int (&corner)[Rank], SharedAddress from){
    KACHEL_BOX("global.shared::cta.bulk_group ", ", [%6];", "r"(from.value))}
#undef KACHEL_BOX
#undef KACHEL_BOX_OF_RANK
#undef KACHEL_COORDINATE

// In im2col mode three offsets follow those operands, and then the destination and the barrier.
#define KACHEL_COORDINATE(i) "r"(corner.at[(i) < Dims + 2 ? (i) : 0])
#define KACHEL_OFFSET(i) "h"(corner.offsets[(i) < Dims ? (i) : 0])
#define KACHEL_PIXELS_OF_RANK(rank, coordinates, shifts, qualifier, after, mask)                                      \
  if constexpr (Dims + 2 == (rank)) {                                                                                 \
    asm volatile(                                                                                                     \
        "cp.async.bulk.tensor." #rank "d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes" qualifier        \
        " [%9], [%0, {" coordinates "}], [%10], {" shifts "}" after ::"l"(&map),                                      \
        KACHEL_COORDINATE(0), KACHEL_COORDINATE(1), KACHEL_COORDINATE(2), KACHEL_COORDINATE(3), KACHEL_COORDINATE(4), \
        KACHEL_OFFSET(0), KACHEL_OFFSET(1), KACHEL_OFFSET(2), "r"(to.value), "r"(barrier.value), "h"(mask)            \
        : "memory");                                                                                                  \
  }
#define KACHEL_PIXELS(...)                                          \
  KACHEL_PIXELS_OF_RANK(3, "%1, %2, %3", "%6", __VA_ARGS__)         \
  KACHEL_PIXELS_OF_RANK(4, "%1, %2, %3, %4", "%6, %7", __VA_ARGS__) \
  KACHEL_PIXELS_OF_RANK(5, "%1, %2, %3, %4, %5", "%6, %7, %8", __VA_ARGS__)

/// These two take a map in im2col mode, whose box has a row for each of some windows in turn.
template <int Dims>
KACHEL_DEVICE
    void load_box(SharedAddress to, const TensorMap& map, const PixelCorner<Dims>& corner, SharedAddress barrier) {
  KACHEL_PIXELS("", ";", u16{0})
}

template <int Dims>
KACHEL_DEVICE void multicast_box(SharedAddress to, const TensorMap& map, const PixelCorner<Dims>& corner,
                                 SharedAddress barrier,
                                 u32 ranks){KACHEL_PIXELS(".multicast::cluster", ", %11;", static_cast<u16>(ranks))}
#undef KACHEL_PIXELS
#undef KACHEL_PIXELS_OF_RANK
#undef KACHEL_OFFSET
#undef KACHEL_COORDINATE

KACHEL_DEVICE void commit_box_stores() {
  asm volatile("cp.async.bulk.commit_group;");
}

/// Waits until all but this thread's newest InFlight groups of stores have read their shared memory.
template <int InFlight>
KACHEL_DEVICE void wait_box_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(InFlight) : "memory");
}

// ---- Around wgmma

/// Goes between writes to registers and the wgmma that reads them.
KACHEL_DEVICE void warpgroup_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

KACHEL_DEVICE void warpgroup_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int InFlight>
KACHEL_DEVICE void warpgroup_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(InFlight) : "memory");
}

/// Keeps the compiler from moving a register's reads and writes across the functions above. It emits no instruction.
KACHEL_DEVICE void pin(float& value) { asm volatile("" : "+f"(value)); }
KACHEL_DEVICE void pin(u32& value) { asm volatile("" : "+r"(value)); }

}  // namespace kachel::detail::arch
