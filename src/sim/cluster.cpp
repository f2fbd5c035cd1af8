// The life of a cluster and of its threads.
#include "sim/cluster.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

#include "sim/fault.hpp"

namespace kachel::detail::sim {
namespace {

MemoryGeometry geometry_of(Arch arch) {
  return {.read_banks = arch == Arch::gfx950 ? 64U : 32U,
          .sector_bytes = is_amd(arch) ? 64U : 32U,
          .pairs_wide_reads = is_gfx9(arch)};
}

}  // namespace

Cluster::Cluster(Entry entry, const Launch& launch, Arch arch, Completion completion, const CheckOptions& options)
    : entry_(entry),
      launch_(launch),
      arch_(arch),
      late_(completion == Completion::late),
      global_(launch.regions),
      scheduler_(*this, launch.cluster, launch.threads, traits_of(arch).lanes,
                 late_ ? Scheduler::Order::descending : Scheduler::Order::ascending),
      thread_states_(scheduler_.thread_count()),
      wgmmas_(scheduler_.warp_count()) {
  for (std::size_t rank = 0; rank < scheduler_.block_count(); ++rank) blocks_.emplace_back(rank, launch.shared_bytes);
  if (!options.checks) return;
  checker_ = std::make_unique<Checker>(scheduler_, options, geometry_of(arch),
                                       kSharedBase + static_cast<u32>(launch.shared_bytes));
}

void Cluster::run(std::int64_t first_block) {
  for (Block& block : blocks_) {
    block.shared.poison();
    block.live_threads = launch_.threads;
    block.barriers = {};
    block.registers.reset();
    block.mbarriers.clear();
    block.copy_arrivals.clear();
  }
  for (auto& queue : wgmmas_) queue.clear();
  cluster_barrier_.live_threads = scheduler_.thread_count();
  cluster_barrier_.missing = scheduler_.thread_count();
  cluster_barrier_.signal = {};
  if (checker_) checker_->start_cluster();
  scheduler_.run(first_block);
  if (checker_) checker_->end_cluster();
}

void Cluster::add_counts_to(Tally& tally) {
  if (checker_ && checker_->counter) checker_->counter->add_to(tally, checker_->sites);
}

void Cluster::set_launch_bounds(int threads, int blocks_per_sm) {
  bound_threads_ = threads;
  bound_blocks_per_sm_ = blocks_per_sm;
}

void Cluster::run_thread() {
  ThreadState& state = own_state();
  state.copies.clear();
  state.landed_copies = 0;
  state.cluster_arrival.reset();
  state.early = launch_.overlap && arch_ == Arch::sm90;
  state.top_frame = __builtin_frame_address(0);
  entry_(this, launch_.arguments);
  end_thread();
}

void Cluster::end_thread() {
  const ThreadState& state = own_state();
  // No other thread can wait for this one's stores, so the block is bound to end with them unfinished.
  if (!state.box_stores.empty()) {
    own_thread().site = state.box_stores.oldest().site;
    fail_as(Finding::Kind::unfinished, "ends without waiting for its store_box from shared address {:#x}",
            state.box_stores.oldest().address.value);
  }
  Block& block = own_block();
  if (--block.live_threads == 0 && !block.box_loads.empty()) {
    own_thread().site = block.box_loads.front().site;
    fail_as(Finding::Kind::unfinished, "the block ends with an unfinished TMA load to shared address {:#x}",
            block.box_loads.front().address.value);
  }
  if (block.live_threads == 0 && block.registers) {
    own_thread().site = 0;
    block.registers->pool.end_block();
  }
  if (checker_) {
    checker_->end_thread(own_thread());
    if (block.live_threads == 0) checker_->shared.end_block(block.rank);
    checker_->order.arrive(own_thread(), cluster_barrier_.signal, Reach::ended);
  }
  --cluster_barrier_.live_threads;
  if (state.cluster_arrival != cluster_barrier_.phase) count_cluster_arrival();
}

bool Cluster::finish_awaited_operation() {
  for (Block& block : blocks_) {
    if (make_awaited_arrivals(block)) return true;
    const auto load =
        std::ranges::find_if(block.box_loads, [](const BoxCopy& copy) { return copy.barrier->is_awaited(); });
    if (load == block.box_loads.end()) continue;
    finish_box_load(*load);
    block.box_loads.erase(load);
    return true;
  }
  return false;
}

std::string Cluster::describe_wait(const Thread& thread) const {
  const Block& block = blocks_[thread.warp->rank];
  const Wait& wait = thread.wait;
  switch (wait.kind) {
    case Wait::Kind::block_barrier: {
      const BlockBarrier& barrier = block.barriers[wait.barrier];
      return fmt::format("{} at barrier {}, which {} of {} threads have reached", wait.instruction, wait.barrier,
                         barrier.arrived, barrier.threads);
    }
    case Wait::Kind::cluster_barrier:
      return fmt::format("{} for {} threads that have not arrived", wait.instruction, cluster_barrier_.missing);
    case Wait::Kind::mbarrier:
      return fmt::format("{} at {}", wait.instruction, block.mbarriers.at(wait.barrier).describe());
    case Wait::Kind::registers: return block.registers ? block.registers->pool.describe(thread.warp->index) : "";
    case Wait::Kind::own_warp: break;
  }
  return fmt::format("{}, for the rest of the warp", wait.instruction);
}

std::string Cluster::describe_site(const Thread& thread) const {
  return checker_ && thread.site != 0 ? checker_->sites.describe(thread.site) : "";
}

void Cluster::require_all_lanes(std::string_view instruction) const {
  if (const int lanes = std::popcount(own_warp().alive); lanes != traits_of(arch_).lanes) {
    fail("{} needs all {} lanes of the warp, but only {} are running", instruction, traits_of(arch_).lanes, lanes);
  }
}

// ---- What several instructions tell the checker

void Cluster::check_shared(const SharedBytes& bytes, const Use& use) {
  if (!checker_) return;
  count(Space::shared, bytes.address, bytes.count, use.writes);
  checker_->shared.access(own_thread(), bytes, use);
}

void Cluster::check_global(const void* address, u32 bytes, const Use& use) {
  const auto number = std::bit_cast<std::uintptr_t>(address);
  if (checker_ && global_.may_change(number, bytes)) checker_->global.access(own_thread(), {number, bytes}, use);
}

void Cluster::check_box_load(const Box& box, Ticket ticket) {
  for (const Extent& row : box.global_extents()) {
    check_global(std::bit_cast<const void*>(row.address), row.bytes, {.ticket = ticket, .other_proxy = true});
  }
}

// Boxes may overlap where they hold the same values. Only the store itself can tell, so it is made now even when late.
void Cluster::store_and_check(const BoxCopy& store) {
  const std::vector<Extent> rows = store.box.global_extents();
  std::string before;
  for (const Extent& row : rows) before.append(std::bit_cast<const char*>(row.address), row.bytes);
  store.box.store(store.tile);
  const char* old_row = before.data();
  for (const Extent& row : rows) {
    const auto* new_row = std::bit_cast<const char*>(row.address);
    const auto is_same = [&](u32 at) { return std::memcmp(old_row + at, new_row + at, kCellBytes) == 0; };
    for (u32 first = 0, end = 0; first < row.bytes; first = end) {
      const bool same = is_same(first);
      while (end < row.bytes && is_same(end) == same) end += kCellBytes;
      check_global(new_row + first, end - first,
                   {.writes = true, .ticket = store.ticket, .other_proxy = true, .same_value = same});
    }
    old_row += row.bytes;
  }
}

void Cluster::report_overtaking(const Rounds::Arrival& earlier, const std::string& what) {
  Sites& sites = checker_->sites;
  throw Finding(
      Finding::Kind::race,
      fmt::format("{}: {} {}\n  at {}\n  the earlier {} is by {}, at {}", scheduler_.name_of(own_thread()),
                  sites.instruction(own_thread().site), what, sites.describe(own_thread().site),
                  sites.instruction(earlier.site), scheduler_.name_of(*earlier.thread), sites.describe(earlier.site)));
}

void Cluster::count(Space space, std::uintptr_t address, u32 bytes, bool writes) {
  if (checker_ && checker_->counter) checker_->counter->add(own_thread(), space, {address, bytes}, writes);
}

void Cluster::count_box(const Box& box) {
  if (checker_ && checker_->counter) checker_->counter->add_whole(own_thread(), box.global_extents());
}

void Cluster::check_values(std::span<const u32> words) {
  if (checker_ && checker_->registers.is_marked(own_thread(), words)) checker_->registers.report_marked(own_thread());
}

// Conversions are many, so they look for their site only when there is something to report.
void Cluster::check_pair(std::string_view instruction, float first, float second, const void* frame) {
  const std::array words = {std::bit_cast<u32>(first), std::bit_cast<u32>(second)};
  if (!checker_ || !checker_->registers.is_marked(own_thread(), words)) return;
  enter(instruction, frame);
  checker_->registers.report_marked(own_thread());
}

void Cluster::use_running_sum(const void* sum) {
  if (!checker_ || !checker_->registers.is_marked(own_thread(), {&kRunningSum, 1})) return;
  enter("a use of a tile");
  checker_->registers.report_use(own_thread(), sum);
}

void Cluster::lend_operand(const void* tile) {
  if (checker_) checker_->registers.lend(own_thread(), tile);
}

void Cluster::overwrite_operand(const void* tile) {
  if (!checker_ || !checker_->registers.is_lent(own_thread(), tile)) return;
  enter("a use of a tile");
  checker_->registers.report_lent(own_thread(), tile);
}

// The rows move between two meetings of the warp, since any lane's word may come from any lane's row.
void Cluster::check_matrix_rows(const PerLane<MatrixRow*>& lanes, bool writes) {
  if (!checker_) return;
  const Warp& warp = own_warp();
  for (std::size_t lane = 0; lane < kWarpLanes; ++lane) {
    const MatrixRow& row = *lanes[lane];
    const bool same_value = writes && std::ranges::equal(row.old_row, std::span(row.row, row.old_row.size()));
    checker_->shared.access(warp.lanes[lane], {warp.rank, row.address, 16},
                            {.writes = writes, .same_value = same_value});
  }
  checker_->order.meet(warp);
}

}  // namespace kachel::detail::sim
