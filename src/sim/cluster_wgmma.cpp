// The instructions of arch/wgmma.hpp.
#include <algorithm>

#include "sim/cluster.hpp"
#include "sim/fault.hpp"

namespace kachel::detail::sim {
namespace {

bool is_same_form(const WgmmaForm& one, const WgmmaForm& other) {
  return one.n == other.n && one.a == other.a && one.b == other.b && one.a_mn_major == other.a_mn_major &&
         one.b_mn_major == other.b_mn_major && one.sparse == other.sparse && one.selector == other.selector;
}

bool is_same_instruction(const WarpgroupMma& one, const WarpgroupMma& other) {
  return is_same_form(one.form, other.form) && one.a == other.a && one.b == other.b && one.add == other.add &&
         (one.a_registers == nullptr) == (other.a_registers == nullptr);
}

}  // namespace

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
