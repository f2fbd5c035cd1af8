// The instructions of arch/sm90.hpp and arch/wgmma.hpp.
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

// An mbarrier's state is kept aside. Its place in shared memory holds this, so that a store over it shows.
constexpr u64 kMbarrierTag = 0xfff6'ffd2'ffe1'fff9ULL;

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

bool is_same_form(const WgmmaForm& one, const WgmmaForm& other) {
  return one.n == other.n && one.a == other.a && one.b == other.b && one.a_mn_major == other.a_mn_major &&
         one.b_mn_major == other.b_mn_major && one.sparse == other.sparse && one.selector == other.selector;
}

bool is_same_instruction(const WarpgroupMma& one, const WarpgroupMma& other) {
  return is_same_form(one.form, other.form) && one.a == other.a && one.b == other.b && one.add == other.add &&
         (one.a_registers == nullptr) == (other.a_registers == nullptr);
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

// ---- mbarriers

void Cluster::barrier_init(SharedAddress barrier, int arrivals) {
  enter("barrier_init");
  require_sm90("barrier_init");
  Block& block = own_block();
  std::memcpy(block.shared.at(barrier.value, 8, 8, "barrier_init"), &kMbarrierTag, sizeof kMbarrierTag);
  if (const auto old = block.mbarriers.find(barrier.value); old != block.mbarriers.end() && old->second.is_awaited()) {
    fail("barrier_init while a thread waits at {}", old->second.describe());
  }
  block.mbarriers.insert_or_assign(barrier.value, Mbarrier(barrier.value, arrivals, own_thread()));
  if (checker_) checker_->shared.access(own_thread(), {block.rank, barrier.value, 8}, {.writes = true});
}

/// `load` is the TMA load that uses the mbarrier, if the thread itself does not.
Mbarrier& Cluster::mbarrier_at(Block& block, u32 address, std::string_view instruction, Ticket load) {
  const u8* place = block.shared.at(address, 8, 8, instruction);
  const auto found = block.mbarriers.find(address);
  if (found == block.mbarriers.end()) {
    fail("{} uses an mbarrier at shared address {:#x} before its barrier_init", instruction, address);
  }
  if (std::memcmp(place, &kMbarrierTag, sizeof kMbarrierTag) != 0) {
    fail("{} uses an mbarrier at shared address {:#x} that has been overwritten", instruction, address);
  }
  if (checker_) {
    const Reach unless_fenced = load == kNoTicket ? Reach::visible : Reach::fenced;
    checker_->shared.use_atomically(own_thread(), {block.rank, address, 8},
                                    found->second.is_init_fenced() ? Reach::ended : unless_fenced, load);
  }
  return found->second;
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

void Cluster::barrier_arrive_and_expect(SharedAddress barrier, int bytes) {
  enter("barrier_arrive_and_expect");
  require_sm90("barrier_arrive_and_expect");
  Mbarrier& mbarrier = mbarrier_at(own_block(), barrier.value, "barrier_arrive_and_expect");
  mbarrier.expect_bytes(bytes);
  if (checker_) checker_->order.arrive(own_thread(), mbarrier.signal());
  mbarrier.arrive();
}

void Cluster::arrive_after_async_loads(SharedAddress barrier) {
  enter("arrive_after_async_loads");
  require_sm90("arrive_after_async_loads");
  const CopyArrival arrival{&own_thread(), own_state().copies.added(),
                            &mbarrier_at(own_block(), barrier.value, "arrive_after_async_loads"),
                            checker_ ? checker_->order.close_copies(own_thread()) : Stamp{}};
  if (late_) {
    own_block().copy_arrivals.push_back(arrival);
  } else {
    make_arrival(arrival);
  }
}

void Cluster::make_arrival(const CopyArrival& arrival) {
  ThreadState& state = thread_states_[arrival.thread->id];
  while (late_ && state.landed_copies < arrival.copies) land(state.copies[state.landed_copies++]);
  if (checker_) Order::publish(arrival.stamp, arrival.barrier->signal());
  arrival.barrier->arrive();
}

/// Makes the arrivals at one mbarrier at which a thread waits, until its phase ends. Returns false if there are none.
bool Cluster::make_awaited_arrivals(Block& block) {
  std::vector<CopyArrival>& arrivals = block.copy_arrivals;
  const auto first = std::ranges::find_if(arrivals, &Mbarrier::is_awaited, &CopyArrival::barrier);
  if (first == arrivals.end()) return false;
  const Mbarrier* barrier = first->barrier;
  for (CopyArrival& arrival : arrivals) {
    if (arrival.barrier != barrier || !barrier->is_awaited()) continue;
    make_arrival(arrival);
    arrival.barrier = nullptr;
  }
  std::erase_if(arrivals, [](const CopyArrival& arrival) { return arrival.barrier == nullptr; });
  return true;
}

void Cluster::barrier_wait(SharedAddress barrier, int parity) {
  enter("barrier_wait");
  require_sm90("barrier_wait");
  if (parity != 0 && parity != 1) fail("barrier_wait for parity {}, which must be 0 or 1", parity);
  Mbarrier& mbarrier = mbarrier_at(own_block(), barrier.value, "barrier_wait");
  // A loop, since on the GPU too a waiter misses a phase if the next one ends before it looks.
  while (!mbarrier.has_passed(parity)) {
    mbarrier.add_waiter(scheduler_.current());
    scheduler_.sleep(scheduler_.current().bit, {Wait::Kind::mbarrier, "barrier_wait", barrier.value});
  }
  if (checker_) checker_->order.pass(own_thread(), mbarrier.signal());
}

// ---- TMA

void Cluster::load_box(SharedAddress to, const TensorMap& map, BoxOrigin origin, SharedAddress barrier) {
  enter("load_box");
  require_sm90("load_box");
  const Box box(map, origin, global_, reading("load_box"));
  count_box(box);
  start_box_load(own_block(), box, to, barrier, "load_box");
}

void Cluster::multicast_box(SharedAddress to, const TensorMap& map, BoxOrigin origin, SharedAddress barrier,
                            u32 ranks) {
  enter("multicast_box");
  require_sm90("multicast_box");
  const Box box(map, origin, global_, reading("multicast_box"));
  count_box(box);
  for (u32 rest = ranks; rest != 0; rest &= rest - 1) {
    Block& block = live_block(static_cast<std::size_t>(std::countr_zero(rest)), to.value, "multicast_box");
    start_box_load(block, box, to, barrier, "multicast_box");
  }
}

void Cluster::start_box_load(Block& block, const Box& box, SharedAddress to, SharedAddress barrier,
                             std::string_view instruction) {
  const Ticket ticket = start_operation();
  const BoxCopy load{box,
                     to,
                     box.place(block.shared, to, instruction),
                     &mbarrier_at(block, barrier.value, instruction, ticket),
                     ticket,
                     own_thread().site};
  if (checker_) {
    checker_->shared.access(own_thread(), {block.rank, to.value, box.bytes()},
                            {.writes = true, .ticket = load.ticket, .other_proxy = true});
    check_box_load(box, ticket);
  }
  if (late_) {
    // Otherwise a late load would hide that a late wgmma or store still needs the old contents.
    std::memset(load.tile, kPoison, box.bytes());
    block.box_loads.push_back(load);
  } else {
    finish_box_load(load);
  }
}

void Cluster::finish_box_load(const BoxCopy& load) {
  load.box.load(load.tile);
  if (checker_) checker_->order.finish(load.ticket, load.barrier->signal());
  load.barrier->deliver_bytes(static_cast<int>(load.box.bytes()));
}

void Cluster::store_box(const TensorMap& map, BoxOrigin origin, SharedAddress from) {
  enter("store_box");
  require_sm90("store_box");
  const Box box(map, origin, global_, writing("store_box"));
  u8* tile = box.place(own_block().shared, from, "store_box");
  const BoxCopy store{box, from, tile, nullptr, start_operation(), own_thread().site};
  count_box(box);
  if (checker_) {
    checker_->shared.access(own_thread(), {own_warp().rank, from.value, box.bytes()},
                            {.ticket = store.ticket, .other_proxy = true});
    store_and_check(store);
  } else if (!late_) {
    box.store(tile);
  }
  own_state().box_stores.add(store);
}

void Cluster::commit_box_stores() {
  enter("commit_box_stores");
  require_sm90("commit_box_stores");
  own_state().box_stores.commit();
}

void Cluster::wait_box_stores(int in_flight) {
  enter("wait_box_stores");
  require_sm90("wait_box_stores");
  GroupQueue<BoxCopy>& stores = own_state().box_stores;
  if (late_ && stores.has_due(in_flight)) scheduler_.let_others_run(scheduler_.current().bit);
  stores.finish_due(in_flight, [this](const BoxCopy& store) {
    if (checker_) {
      checker_->order.finish(store.ticket, own_thread());
    } else if (late_) {
      store.box.store(store.tile);
    }
  });
}

// ---- wgmma

void Cluster::warpgroup_fence() {
  enter("warpgroup_fence");
  meet_in_warpgroup("warpgroup_fence");
}

void Cluster::warpgroup_mma(const WarpgroupMma& operands) {
  enter("warpgroup_mma");
  WarpgroupMma own = operands;
  if (!meet_in_warpgroup("warpgroup_mma", &own)) return;
  RunningWgmma wgmma{gather_wgmma(), start_operation()};
  check_operands(wgmma.slice, own_block().shared);
  if (checker_) check_wgmma(wgmma);
  if (!late_) multiply(wgmma.slice, own_block().shared);
  if (late_ || checker_) wgmmas_[own_warp().id].add(wgmma);
}

/// From here on, the slice works on sums that the checker keeps aside.
void Cluster::check_wgmma(RunningWgmma& wgmma) {
  WgmmaSlice& slice = wgmma.slice;
  list_chunks(slice, chunks_);
  checker_->shared.read_pieces(own_thread(), chunks_, {.ticket = wgmma.ticket, .other_proxy = true});
  const PerLane<WarpgroupMma*> lanes = operands_of_lanes<WarpgroupMma>();
  const auto sums = static_cast<std::size_t>(slice.form.n / 2);
  for (std::size_t lane = 0; lane < kWarpLanes; ++lane) {
    const std::span<const u32> a(lanes[lane]->a_registers, lanes[lane]->a_is_variable ? 4 : 0);
    slice.c[lane] = checker_->registers.start(own_warp().lanes[lane], slice.c[lane], sums, slice.add, a);
  }
}

void Cluster::finish_wgmma(const RunningWgmma& wgmma) {
  if (late_) multiply(wgmma.slice, own_block().shared);
  if (!checker_) return;
  for (const Thread& lane : own_warp().lanes) checker_->registers.finish_oldest(lane);
  checker_->order.finish(wgmma.ticket, own_thread());
  checker_->order.meet(own_warp());  // every lane has waited
}

WgmmaSlice Cluster::gather_wgmma() const {
  const PerLane<WarpgroupMma*> lanes = operands_of_lanes<WarpgroupMma>();
  const WarpgroupMma& first = *lanes[0];
  WgmmaSlice slice{.form = first.form,
                   .first_row = static_cast<u32>(16 * (own_warp().index % kWarpgroupWarps)),
                   .add = first.add,
                   .a_in_registers = first.a_registers != nullptr,
                   .a = first.a,
                   .b = first.b};
  for (std::size_t lane = 0; lane < kWarpLanes; ++lane) {
    if (!is_same_instruction(first, *lanes[lane])) {
      fail("lanes 0 and {} give warpgroup_mma different descriptors, shapes or flags", lane);
    }
    slice.c[lane] = lanes[lane]->c;
    slice.metadata[lane] = lanes[lane]->metadata;
    if (slice.a_in_registers) std::copy_n(lanes[lane]->a_registers, 4, slice.a_registers[lane].begin());
  }
  return slice;
}

void Cluster::warpgroup_commit() {
  enter("warpgroup_commit");
  if (meet_in_warpgroup("warpgroup_commit")) wgmmas_[own_warp().id].commit();
}

void Cluster::warpgroup_wait(int in_flight) {
  enter("warpgroup_wait");
  if (!meet_in_warpgroup("warpgroup_wait")) return;
  GroupQueue<RunningWgmma>& queue = wgmmas_[own_warp().id];
  if (!queue.has_due(in_flight)) return;
  if (late_)
    scheduler_.let_others_run(own_warp().alive);  // a producer that was let in too soon now spoils the operands
  queue.finish_due(in_flight, [this](const RunningWgmma& wgmma) { finish_wgmma(wgmma); });
}

}  // namespace kachel::detail::sim
