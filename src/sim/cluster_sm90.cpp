// The instructions of arch/sm90.hpp for warps, warpgroups and clusters. mbarriers and TMA have files of their own.
#include <algorithm>
#include <cstring>

#include "sim/arithmetic.hpp"
#include "sim/cluster.hpp"
#include "sim/fault.hpp"

namespace kachel::detail::sim {
namespace {

// A cluster address has the shared address in its low bits. Above them is 0 for the thread's own block, or rank + 1.
constexpr int kRankShift = 24;
constexpr u32 kSharedAddressMask = (1U << kRankShift) - 1;
constexpr u32 kLargestRank = 254;

constexpr const char* kNoBarrierBetween = "follows another change of the warpgroup's registers with no barrier between";

std::string_view name_of(Hint hint) {
  switch (hint) {
    case Hint::let_next_kernel_start: return "let_next_kernel_start";
    case Hint::fence_barrier_init: return "fence_barrier_init";
    case Hint::fence_async_proxy: return "fence_async_proxy";
    case Hint::prefetch_map: break;
  }
  return "prefetch_map";
}

}  // namespace

void Cluster::require_sm90(std::string_view instruction) const {
  if (arch_ != Arch::sm90) fail("{} is an sm90 instruction, but the target is {}", instruction, traits_of(arch_).name);
}

void Cluster::hint(Hint hint) {
  enter(name_of(hint));
  require_sm90(name_of(hint));
  if (!checker_) return;
  if (hint == Hint::fence_async_proxy) checker_->order.fence_proxy(own_thread());
  if (hint != Hint::fence_barrier_init) return;
  for (auto& [address, mbarrier] : own_block().mbarriers) mbarrier.fence_init(own_thread());
}

void Cluster::prefetch(const char* first, int bytes) {
  enter("prefetch");
  require_sm90("prefetch");
  if (bytes <= 0 || bytes % 16 != 0) fail("prefetch is for {} bytes, but needs a multiple of 16", bytes);
  global_.check(first, bytes, 16, {"prefetch"});  // never too early, as the L2 sees the previous kernel's writes
}

void Cluster::wait_for_previous_kernel() {
  enter("wait_for_previous_kernel");
  require_sm90("wait_for_previous_kernel");
  own_state().early = false;
}

// ---- Warps and warpgroups

void Cluster::require_warpgroup(std::string_view instruction) const {
  constexpr int kWarpgroupThreads = kWarpgroupWarps * kWarpLanes;
  if (own_thread().index / kWarpgroupThreads >= launch_.threads / kWarpgroupThreads) {
    fail("{} needs a whole warpgroup of {} threads, but the block has {}", instruction, kWarpgroupThreads,
         launch_.threads);
  }
}

bool Cluster::elect_lane() {
  enter("elect_lane");
  require_sm90("elect_lane");
  bool elected = false;
  if (meet_warp("elect_lane", &elected)) {
    const Warp& warp = own_warp();
    *static_cast<bool*>(warp.lanes[static_cast<std::size_t>(std::countr_zero(warp.alive))].operands) = true;
  }
  return elected;
}

void Cluster::set_register_count(int registers, bool grows) {
  const char* instruction = grows ? "grow_registers" : "shrink_registers";
  enter(instruction);
  if (!meet_in_warpgroup(instruction)) return;
  std::optional<RegisterSplit>& made = own_block().registers;
  if (!made) {
    made = {{ceil_div(launch_.threads, int{kWarpLanes}), registers_at_launch(bound_threads_, bound_blocks_per_sm_)}};
  }
  RegisterSplit& split = *made;
  Warp& warp = own_warp();
  if (checker_) check_register_round(split.rounds[warp.index / kWarpgroupWarps]);
  split.pool.ask(warp.index, {registers, grows});
  while (!split.pool.grant(warp.index)) {
    split.waiting.push_back(&warp);
    scheduler_.sleep(warp.alive, {Wait::Kind::registers, instruction});
  }
  for (Warp* other : split.waiting) Scheduler::wake(*other, other->alive);
  split.waiting.clear();
}

// The PTX manual asks for a barrier of the warpgroup between two setmaxnreg.
void Cluster::check_register_round(Rounds& rounds) {
  if (const Rounds::Arrival* own = rounds.arrival_of(own_warp())) report_overtaking(*own, kNoBarrierBetween);
  if (const Rounds::Arrival* earlier = rounds.arrive(own_thread(), checker_->order)) {
    report_overtaking(*earlier, kNoBarrierBetween);
  }
  if (rounds.arrivals() == kWarpgroupWarps) rounds.end_round();
}

void Cluster::store_matrices(SharedAddress row, const u32* words, bool transpose) {
  enter("store_matrices");
  require_sm90("store_matrices");
  MatrixRow operands{own_block().shared.at(row.value, 16, 16, "store_matrices"), row.value};
  std::memcpy(operands.words.data(), words, sizeof operands.words);
  check_values(operands.words);
  count(Space::shared, row.value, 16);
  if (!meet_whole_warp("store_matrices", &operands)) return;
  const PerLane<MatrixRow*> lanes = operands_of_lanes<MatrixRow>();
  for (MatrixRow* lane : lanes) std::memcpy(lane->old_row.data(), lane->row, lane->old_row.size());
  write_matrices(lanes, transpose);
  check_matrix_rows(lanes, true);
}

// ---- Pairs of fp8 or bf8

u32 Cluster::round_to_fp8_pair(Type type, float first, float second) {
  if (arch_ != Arch::sm90) enter("round_to_fp8_pair");
  require_sm90("round_to_fp8_pair or narrow_fp16_pair");
  check_pair("round_to_fp8_pair", first, second);
  return encode(type, second) << 8 | encode(type, first);
}

u32 Cluster::widen_fp8_pair(u32 codes) {
  if (arch_ != Arch::sm90) enter("widen_fp8_pair");
  require_sm90("widen_fp8_pair");
  const auto widened = [](u32 code) { return narrow(Type::fp16, decode(Type::fp8, code & 0xffU)); };
  return widened(codes >> 8) << 16 | widened(codes);
}

// ---- Clusters

void Cluster::cluster_arrive(bool relaxed) {
  enter("cluster_arrive");
  require_sm90("cluster_arrive");
  if (own_state().cluster_arrival) fail("a second cluster_arrive with no cluster_wait between the two");
  own_state().cluster_arrival = cluster_barrier_.phase;
  if (checker_) checker_->order.arrive(own_thread(), cluster_barrier_.signal, relaxed ? Reach::ended : Reach::fenced);
  count_cluster_arrival();
}

void Cluster::count_cluster_arrival() {
  if (--cluster_barrier_.missing != 0) return;
  ++cluster_barrier_.phase;
  cluster_barrier_.signal.end_phase();
  cluster_barrier_.missing = cluster_barrier_.live_threads;
  for (const Thread* thread : cluster_barrier_.waiters) Scheduler::wake(*thread->warp, thread->bit);
  cluster_barrier_.waiters.clear();
}

void Cluster::cluster_wait() {
  enter("cluster_wait");
  require_sm90("cluster_wait");
  ThreadState& state = own_state();
  if (!state.cluster_arrival) fail("cluster_wait with no cluster_arrive before it");
  if (state.cluster_arrival == cluster_barrier_.phase) {
    cluster_barrier_.waiters.push_back(&scheduler_.current());
    scheduler_.sleep(scheduler_.current().bit, {Wait::Kind::cluster_barrier, "cluster_wait"});
  } else {
    scheduler_.yield();  // as at sync_threads, the last to arrive must not be the first to leave
  }
  state.cluster_arrival.reset();
  if (checker_) checker_->order.pass(own_thread(), cluster_barrier_.signal);
}

// Only an access through the address is a fault, not working it out.
ClusterAddress Cluster::in_block(SharedAddress address, int rank) {
  enter("in_block");
  require_sm90("in_block");
  const u32 block = std::min(static_cast<u32>(rank), kLargestRank) + 1;
  return {block << kRankShift | (address.value & kSharedAddressMask)};
}

Cluster::Block& Cluster::live_block(std::size_t rank, u32 address, std::string_view instruction) {
  if (rank >= blocks_.size()) {
    fail("{} at shared address {:#x} of rank {}, which does not exist in a cluster of {}", instruction, address, rank,
         blocks_.size());
  }
  if (blocks_[rank].live_threads == 0) {
    fail("{} at shared address {:#x} of rank {}, whose block has ended", instruction, address, rank);
  }
  return blocks_[rank];
}

Cluster::Block& Cluster::block_at(ClusterAddress address, std::string_view instruction) {
  require_sm90(instruction);
  const u32 block = address.value >> kRankShift;
  return block == 0 ? own_block() : live_block(block - 1, address.value & kSharedAddressMask, instruction);
}

void Cluster::load_remote(u32* words, ClusterAddress address, int bytes) {
  enter("cluster load");
  const auto size = static_cast<u32>(bytes);
  Block& block = block_at(address, "cluster load");
  std::memcpy(words, block.shared.at(address.value & kSharedAddressMask, size, size, "cluster load"), size);
  check_shared({block.rank, address.value & kSharedAddressMask, size}, {});
}

void Cluster::barrier_arrive(ClusterAddress barrier) {
  enter("barrier_arrive");
  Block& block = block_at(barrier, "barrier_arrive");
  Mbarrier& mbarrier = mbarrier_at(block, barrier.value & kSharedAddressMask, "barrier_arrive");
  if (checker_) checker_->order.arrive(own_thread(), mbarrier.signal());
  Warp* woken = mbarrier.arrive();
  // A stage that is released before its last read must be refilled before that read, for the fault to show.
  if (woken != nullptr && !late_) scheduler_.yield(woken);
}

}  // namespace kachel::detail::sim
