// All that a kernel compiled for the host needs from the simulator. It is an abstract class, so that the kernel links
// against nothing and has little to compile.
#pragma once

#include "kachel/core/hardware.hpp"
#include "kachel/core/im2col.hpp"
#include "kachel/core/number.hpp"

namespace kachel::detail::sim {

/// Hopper instructions that change no value in a machine that runs one thread of one kernel at a time.
enum class Hint : u8 { let_next_kernel_start, fence_barrier_init, fence_async_proxy, prefetch_map };

/// What the checker puts in the place of a sum that wgmma is computing. It is a signalling NaN, which all arithmetic
/// changes. Its upper half is NaN in fp16 and bf16 too, and no conversion makes it.
inline constexpr u32 kRunningSum = 0x7f95a3c7;

/// Where a TMA box starts, in elements.
struct BoxOrigin {
  int rank = 0;
  int at[kMaxMapRank] = {};
  bool is_im2col = false;
  int offsets[kMaxImageDims] = {};
};

template <int Rank>
BoxOrigin box_origin(const int (&corner)[Rank]) {
  static_assert(Rank <= kMaxMapRank, "a tensor map has up to 5 dimensions");
  BoxOrigin origin{.rank = Rank};
  for (int i = 0; i < Rank; ++i) origin.at[i] = corner[i];
  return origin;
}

template <int Dims>
BoxOrigin box_origin(const PixelCorner<Dims>& corner) {
  BoxOrigin origin = box_origin(corner.at);
  origin.is_im2col = true;
  for (int i = 0; i < Dims; ++i) origin.offsets[i] = corner.offsets[i];
  return origin;
}

/// One lane's operands of a wgmma.
struct WarpgroupMma {
  WgmmaForm form;
  void* c = nullptr;                 ///< floats, or for int8 words
  const u32* a_registers = nullptr;  ///< null if A is in shared memory
  u64 a = 0;
  u64 b = 0;
  bool add = false;
  u32 metadata = 0;
  bool a_is_variable = false;  ///< the registers are the kernel's own, and not a copy that may end before the wait
};

/// Each function acts for the GPU thread that calls it, and is described under the same name in arch/. One that finds
/// a fault throws through the kernel's frames, which therefore need the unwind tables that compilers make by default.
class Machine {
 public:
  Machine() = default;
  Machine(const Machine&) = delete;
  Machine(Machine&&) = delete;
  Machine& operator=(const Machine&) = delete;
  Machine& operator=(Machine&&) = delete;
  virtual ~Machine() = default;

  /// The kernel's kThreads and kBlocksPerSm, from which its threads' registers follow.
  virtual void set_launch_bounds(int threads, int blocks_per_sm) = 0;

  // ---- What a tile tells the checker: see words.hpp

  virtual void use_running_sum(const void* sum) = 0;
  virtual void lend_operand(const void* tile) = 0;
  virtual void overwrite_operand(const void* tile) = 0;

  // ---- sm80

  virtual int thread_index() = 0;
  virtual int block_index() = 0;
  virtual int block_count() = 0;
  virtual SharedAddress shared_memory() = 0;
  virtual void fail_expectation(const char* text) = 0;

  virtual void sync_threads(int id, int threads, bool waits) = 0;
  virtual void sync_shared(int id, int threads) = 0;
  virtual void sync_warp() = 0;
  virtual u32 shuffle(u32 value, int source) = 0;
  virtual u32 ballot(bool vote) = 0;

  virtual void load_global(u32* words, const char* address, int bytes, bool valid) = 0;
  virtual void store_global(char* address, const u32* words, int bytes, bool valid) = 0;
  virtual u32 load_stale(const char* address) = 0;
  virtual void atomic_min(u64* address, u64 value) = 0;
  virtual void load_shared(u32* words, SharedAddress address, int bytes) = 0;
  virtual void store_shared(SharedAddress address, const u32* words, int bytes) = 0;
  virtual void load_matrices(u32* words, SharedAddress row, bool transpose) = 0;

  virtual void copy_async(SharedAddress to, const char* from, int bytes, bool valid) = 0;
  virtual void commit_copies() = 0;
  virtual void wait_copies(int in_flight) = 0;

  // These lie in the library so that they are fast however little the kernel is optimised.
  virtual u32 fma_pairs(Type type, u32 a, u32 b, u32 c) = 0;
  virtual u32 round_to_pair(Type type, float first, float second) = 0;
  virtual float widen_fp16(u32 code) = 0;
  virtual float exp2(float value) = 0;
  virtual float log2(float value) = 0;
  virtual float reciprocal_root(float value) = 0;
  virtual void warp_mma(Type type, void* c, const u32* a, const u32* b) = 0;
  virtual void warp_sparse_mma(Type type, int selector, float* c, const u32* a, const u32* b, u32 metadata) = 0;

  // ---- sm90

  virtual void hint(Hint hint) = 0;
  virtual void prefetch(const char* first, int bytes) = 0;
  virtual void wait_for_previous_kernel() = 0;
  virtual bool elect_lane() = 0;
  virtual void set_register_count(int registers, bool grows) = 0;
  virtual void store_matrices(SharedAddress row, const u32* words, bool transpose) = 0;
  virtual u32 round_to_fp8_pair(Type type, float first, float second) = 0;
  virtual u32 widen_fp8_pair(u32 codes) = 0;

  virtual void cluster_arrive(bool relaxed) = 0;
  virtual void cluster_wait() = 0;
  virtual ClusterAddress in_block(SharedAddress address, int rank) = 0;
  virtual void load_remote(u32* words, ClusterAddress address, int bytes) = 0;

  virtual void barrier_init(SharedAddress barrier, int arrivals) = 0;
  virtual void barrier_arrive(ClusterAddress barrier) = 0;
  virtual void barrier_arrive_and_expect(SharedAddress barrier, int bytes) = 0;
  virtual void arrive_after_async_loads(SharedAddress barrier) = 0;
  virtual void barrier_wait(SharedAddress barrier, int parity) = 0;

  virtual void load_box(SharedAddress to, const TensorMap& map, BoxOrigin origin, SharedAddress barrier) = 0;
  virtual void multicast_box(SharedAddress to, const TensorMap& map, BoxOrigin origin, SharedAddress barrier,
                             u32 ranks) = 0;
  virtual void store_box(const TensorMap& map, BoxOrigin origin, SharedAddress from) = 0;
  virtual void commit_box_stores() = 0;
  virtual void wait_box_stores(int in_flight) = 0;

  virtual void warpgroup_fence() = 0;
  virtual void warpgroup_mma(const WarpgroupMma& operands) = 0;
  virtual void warpgroup_commit() = 0;
  virtual void warpgroup_wait(int in_flight) = 0;

  // ---- AMD

  virtual void load_buffer(u32* words, BufferAddress address, int bytes, bool valid) = 0;
  virtual void store_buffer(BufferAddress address, const u32* words, int bytes, bool valid) = 0;
  virtual void load_to_shared(SharedAddress to, BufferAddress from, int bytes, bool valid) = 0;
  virtual void wait_loads(int in_flight) = 0;
  virtual void load_shared_transposed(u32* words, SharedAddress address, int bits) = 0;
  virtual void load_global_transposed(u32* words, const char* address, int bits, bool valid) = 0;
  virtual void wave_mma(const WaveMmaForm& form, void* c, const void* a, const void* b, u32 places) = 0;
};

/// Set by the kernel's entry point. Hidden, so that each loaded kernel has its own.
// NOLINTNEXTLINE(cppcoreguidelines-avoid-non-const-global-variables)
__attribute__((visibility("hidden"))) inline thread_local Machine* current_machine = nullptr;

}  // namespace kachel::detail::sim
