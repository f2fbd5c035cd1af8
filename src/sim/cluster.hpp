// The machine that a kernel sees: the blocks of one cluster, with their memories, barriers and
// unfinished operations. cluster.cpp runs it, and the cluster_*.cpp have the instructions.
// If there is a checker, each instruction also tells it what it touches and what it orders.
#pragma once

#include <array>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "kachel/sim/machine.hpp"
#include "sim/box.hpp"
#include "sim/check/checker.hpp"
#include "sim/check/rounds.hpp"
#include "sim/group_queue.hpp"
#include "sim/mbarrier.hpp"
#include "sim/memory.hpp"
#include "sim/register_pool.hpp"
#include "sim/scheduler.hpp"
#include "sim/simulator.hpp"
#include "sim/tensor_core.hpp"

namespace kachel::detail::sim {

class Cluster final : public Machine, private Program {
 public:
  Cluster(Entry entry, const Launch& launch, Arch arch, Completion completion, const CheckOptions& options);

  /// Runs the cluster that starts with this block. After a fault, the object is of no further use.
  void run(std::int64_t first_block);

  /// Adds what has been counted, if the options asked for that. Also after a fault.
  void add_counts_to(Tally& tally);

  void set_launch_bounds(int threads, int blocks_per_sm) override;
  void use_running_sum(const void* sum) override;
  void lend_operand(const void* tile) override;
  void overwrite_operand(const void* tile) override;

  int thread_index() override;
  int block_index() override;
  int block_count() override;
  SharedAddress shared_memory() override;
  void fail_expectation(const char* text) override;
  void sync_threads(int id, int threads, bool waits) override;
  void sync_shared(int id, int threads) override;
  void sync_warp() override;
  u32 shuffle(u32 value, int source) override;
  u32 ballot(bool vote) override;
  void load_global(u32* words, const char* address, int bytes, bool valid) override;
  void store_global(char* address, const u32* words, int bytes, bool valid) override;
  u32 load_stale(const char* address) override;
  void atomic_min(u64* address, u64 value) override;
  void load_shared(u32* words, SharedAddress address, int bytes) override;
  void store_shared(SharedAddress address, const u32* words, int bytes) override;
  void load_matrices(u32* words, SharedAddress row, bool transpose) override;
  void copy_async(SharedAddress to, const char* from, int bytes, bool valid) override;
  void commit_copies() override;
  void wait_copies(int in_flight) override;
  u32 fma_pairs(Type type, u32 a, u32 b, u32 c) override;
  u32 round_to_pair(Type type, float first, float second) override;
  float widen_fp16(u32 code) override;
  float exp2(float value) override;
  float log2(float value) override;
  float reciprocal_root(float value) override;
  void warp_mma(Type type, void* c, const u32* a, const u32* b) override;
  void warp_sparse_mma(Type type, int selector, float* c, const u32* a, const u32* b, u32 metadata) override;

  void hint(Hint hint) override;
  void prefetch(const char* first, int bytes) override;
  void wait_for_previous_kernel() override;
  bool elect_lane() override;
  void set_register_count(int registers, bool grows) override;
  void store_matrices(SharedAddress row, const u32* words, bool transpose) override;
  u32 round_to_fp8_pair(Type type, float first, float second) override;
  u32 widen_fp8_pair(u32 codes) override;
  void cluster_arrive(bool relaxed) override;
  void cluster_wait() override;
  ClusterAddress in_block(SharedAddress address, int rank) override;
  void load_remote(u32* words, ClusterAddress address, int bytes) override;
  void barrier_init(SharedAddress barrier, int arrivals) override;
  void barrier_arrive(ClusterAddress barrier) override;
  void barrier_arrive_and_expect(SharedAddress barrier, int bytes) override;
  void arrive_after_async_loads(SharedAddress barrier) override;
  void barrier_wait(SharedAddress barrier, int parity) override;
  void load_box(SharedAddress to, const TensorMap& map, BoxOrigin origin, SharedAddress barrier) override;
  void multicast_box(SharedAddress to, const TensorMap& map, BoxOrigin origin, SharedAddress barrier,
                     u32 ranks) override;
  void store_box(const TensorMap& map, BoxOrigin origin, SharedAddress from) override;
  void commit_box_stores() override;
  void wait_box_stores(int in_flight) override;
  void warpgroup_fence() override;
  void warpgroup_mma(const WarpgroupMma& operands) override;
  void warpgroup_commit() override;
  void warpgroup_wait(int in_flight) override;

  void load_buffer(u32* words, BufferAddress address, int bytes, bool valid) override;
  void store_buffer(BufferAddress address, const u32* words, int bytes, bool valid) override;
  void load_to_shared(SharedAddress to, BufferAddress from, int bytes, bool valid) override;
  void wait_loads(int in_flight) override;
  void load_shared_transposed(u32* words, SharedAddress address, int bits) override;
  void load_global_transposed(u32* words, const char* address, int bits, bool valid) override;
  void wave_mma(const WaveMmaForm& form, void* c, const void* a, const void* b, u32 places) override;

 private:
  struct AsyncCopy {
    u8* to = nullptr;
    const char* from = nullptr;  ///< null for zeros
    std::size_t bytes = 0;
    Ticket ticket = kNoTicket;
  };

  struct BoxCopy {
    Box box;
    SharedAddress address;
    u8* tile = nullptr;
    Mbarrier* barrier = nullptr;  ///< of a load
    Ticket ticket = kNoTicket;
    Site site = 0;
  };

  /// An arrival that is made once the thread's first `copies` cp.async have landed.
  struct CopyArrival {
    const Thread* thread = nullptr;
    std::size_t copies = 0;
    Mbarrier* barrier = nullptr;
    Stamp stamp;
  };

  struct RunningWgmma {
    WgmmaSlice slice;
    Ticket ticket = kNoTicket;
  };

  struct ThreadState {
    GroupQueue<AsyncCopy> copies;
    std::size_t landed_copies = 0;
    GroupQueue<BoxCopy> box_stores;
    std::optional<std::int64_t> cluster_arrival;  ///< the phase in which it arrived, until it has waited
    bool early = false;                           ///< the previous kernel may still be running
    const void* top_frame = nullptr;              ///< of the function that called the kernel
  };

  struct BlockBarrier {
    int threads = 0;
    int arrived = 0;  ///< threads
    std::vector<Warp*> waiting;
    Signal signal;
    Rounds rounds;
  };

  /// What setmaxnreg has done in a block.
  struct RegisterSplit {
    RegisterPool pool;
    std::vector<Warp*> waiting = {};
    std::array<Rounds, 8> rounds = {};  ///< of each warpgroup
  };

  struct Block {
    Block(std::size_t own_rank, int shared_bytes) : rank(own_rank), shared(shared_bytes) {}

    std::size_t rank;
    SharedMemory shared;
    int live_threads = 0;
    std::array<BlockBarrier, 16> barriers;
    std::optional<RegisterSplit> registers;
    std::map<u32, Mbarrier> mbarriers;
    std::vector<BoxCopy> box_loads;          ///< into this block, oldest first
    std::vector<CopyArrival> copy_arrivals;  ///< oldest first
  };

  struct ClusterBarrier {
    std::int64_t phase = 0;
    std::size_t live_threads = 0;
    std::size_t missing = 0;
    std::vector<Thread*> waiters;
    Signal signal;
  };

  void run_thread() override;
  bool finish_awaited_operation() override;
  std::string describe_wait(const Thread& thread) const override;
  std::string describe_site(const Thread& thread) const override;
  void end_thread();

  /// Notes where the kernel is. Call it first, in the very function that the kernel called.
  void enter(std::string_view instruction, const void* frame = __builtin_frame_address(0)) {
    if (checker_) own_thread().site = checker_->sites.find(instruction, frame, own_state().top_frame);
  }

  Thread& own_thread() const { return scheduler_.current(); }
  Warp& own_warp() const { return *scheduler_.current().warp; }
  ThreadState& own_state() { return thread_states_[scheduler_.current().id]; }
  Block& own_block() { return blocks_[own_warp().rank]; }
  GlobalAccess reading(std::string_view instruction) { return {instruction, false, own_state().early}; }
  GlobalAccess writing(std::string_view instruction) { return {instruction, true, own_state().early}; }

  // These three are inline, since the CPU mispredicts each return that follows a switch of fibers.
  bool meet_warp(std::string_view instruction, void* operands = nullptr) {
    if (!scheduler_.meet_warp(instruction, operands)) return false;
    if (checker_) checker_->meet(own_warp());
    return true;
  }

  bool meet_whole_warp(std::string_view instruction, void* operands = nullptr) {
    if (!meet_warp(instruction, operands)) return false;
    require_all_lanes(instruction);
    return true;
  }

  bool meet_in_warpgroup(std::string_view instruction, void* operands = nullptr) {
    require_sm90(instruction);
    if (!meet_whole_warp(instruction, operands)) return false;
    require_warpgroup(instruction);
    return true;
  }

  /// For the leader of a whole warp.
  template <class Operands>
  PerLane<Operands*> operands_of_lanes() const {
    PerLane<Operands*> operands{};
    for (std::size_t lane = 0; lane < kWarpLanes; ++lane) {
      operands[lane] = static_cast<Operands*>(own_warp().lanes[lane].operands);
    }
    return operands;
  }

  /// The same for a warp of any width.
  template <class Operands>
  std::vector<Operands*> operands_of_wave() const {
    std::vector<Operands*> operands;
    operands.reserve(own_warp().lanes.size());
    for (const Thread& lane : own_warp().lanes) operands.push_back(static_cast<Operands*>(lane.operands));
    return operands;
  }

  // These do nothing without a checker.
  Ticket start_operation() { return checker_ ? checker_->order.start() : kNoTicket; }
  void check_shared(const SharedBytes& bytes, const Use& use);
  void check_global(const void* address, u32 bytes, const Use& use);
  void check_box_load(const Box& box, Ticket ticket);
  void store_and_check(const BoxCopy& store);
  [[noreturn]] void report_overtaking(const Rounds::Arrival& earlier, const std::string& what);
  void check_register_round(Rounds& rounds);
  void count(Space space, std::uintptr_t address, u32 bytes, bool writes = false);
  void check_values(std::span<const u32> words);
  void check_pair(std::string_view instruction, float first, float second,
                  const void* frame = __builtin_frame_address(0));
  void check_matrix_rows(const PerLane<MatrixRow*>& lanes, bool writes);
  void count_box(const Box& box);

  void meet_at_block_barrier(std::string_view instruction, int id, int threads, bool waits, Reach reach);
  void arrive_at_block_barrier(int id, int threads, bool waits, Reach reach);
  void count_cluster_arrival();
  void require(bool has_it, std::string_view instruction) const;
  void require_sm90(std::string_view instruction) const;
  void require_all_lanes(std::string_view instruction) const;
  void require_warpgroup(std::string_view instruction) const;
  char* buffer_byte(BufferAddress address, int bytes, bool valid) const;
  void read_global(void* to, const char* address, int bytes, bool valid, std::string_view instruction);
  void write_global(char* address, const u32* words, int bytes, bool valid);
  void start_copy(SharedAddress to, const char* from, int bytes, bool valid, std::string_view instruction);
  void finish_copies(int in_flight);
  Block& live_block(std::size_t rank, u32 address, std::string_view instruction);
  Block& block_at(ClusterAddress address, std::string_view instruction);
  Mbarrier& mbarrier_at(Block& block, u32 address, std::string_view instruction, Ticket load = kNoTicket);
  void start_box_load(Block& block, const Box& box, SharedAddress to, SharedAddress barrier,
                      std::string_view instruction);
  static bool has_landed(const AsyncCopy& copy);
  static void land(const AsyncCopy& copy);
  void make_arrival(const CopyArrival& arrival);
  bool make_awaited_arrivals(Block& block);
  void finish_box_load(const BoxCopy& load);
  void check_wgmma(RunningWgmma& wgmma);
  void finish_wgmma(const RunningWgmma& wgmma);
  WgmmaSlice gather_wgmma() const;

  Entry entry_;
  Launch launch_;
  Arch arch_;
  bool late_;
  int bound_threads_ = 0;
  int bound_blocks_per_sm_ = 0;
  GlobalMemory global_;
  Scheduler scheduler_;
  std::vector<Block> blocks_;
  std::vector<ThreadState> thread_states_;
  std::vector<GroupQueue<RunningWgmma>> wgmmas_;  ///< of each warp
  ClusterBarrier cluster_barrier_;
  std::unique_ptr<Checker> checker_;
  std::vector<u32> chunks_;  ///< that a wgmma reads; a member, so that it keeps its memory
};

}  // namespace kachel::detail::sim
