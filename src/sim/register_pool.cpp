#include "sim/register_pool.hpp"

#include <algorithm>

#include "kachel/core/base.hpp"
#include "sim/fault.hpp"

namespace kachel::detail::sim {
namespace {

std::string name_of(const RegisterPool::Request& request) {
  return fmt::format("{}_registers<{}>", request.grows ? "grow" : "shrink", request.registers);
}

}  // namespace

// Each of an SM's four schedulers has 512 registers a lane, which it gives to its warps in eights.
int registers_at_launch(int threads, int blocks_per_sm) {
  const int warps_of_scheduler = ceil_div(ceil_div(threads, 32) * blocks_per_sm, 4);
  return std::min(512 / warps_of_scheduler / 8 * 8, 256);
}

RegisterPool::RegisterPool(int warps, int at_launch)
    : at_launch_(at_launch),
      smallest_first_growth_(at_launch),
      warps_(static_cast<std::size_t>(warps), {.registers = at_launch}),
      warpgroups_(static_cast<std::size_t>(warps / kWarpgroupWarps)) {}

void RegisterPool::ask(int warp, const Request& request) {
  Share& share = warps_[warp];
  std::vector<Request>& of_group = warpgroups_[warp / kWarpgroupWarps];
  if (share.requests == of_group.size()) of_group.push_back(request);
  if (of_group[share.requests] != request) {
    fail("{}, where another warp of its warpgroup has {}", name_of(request), name_of(of_group[share.requests]));
  }
  check_direction(share, request);
  ++share.requests;
}

// ptxas starts a kernel with the lesser of at_launch_ and the kernel's largest request. That one may be yet to come, so
// a first growth is judged anew at each later request.
void RegisterPool::check_direction(const Share& share, const Request& request) {
  largest_request_ = std::max(largest_request_, request.registers);
  if (request.grows && share.requests == 0) {
    smallest_first_growth_ = std::min(smallest_first_growth_, request.registers);
  } else if (request.grows ? request.registers < share.registers : request.registers > share.registers) {
    fail("{} in a warp that has {} registers", name_of(request), share.registers);
  }
  if (const int at_start = std::min(at_launch_, largest_request_); smallest_first_growth_ < at_start) {
    fail("{} in a warp that has {} registers", name_of({smallest_first_growth_, true}), at_start);
  }
}

const RegisterPool::Request& RegisterPool::last_request(int warp) const {
  return warpgroups_[warp / kWarpgroupWarps][warps_[warp].requests - 1];
}

bool RegisterPool::grant(int warp) {
  const int more = last_request(warp).registers - warps_[warp].registers;
  if (more > free_) return false;
  free_ -= more;
  warps_[warp].registers += more;
  return true;
}

void RegisterPool::end_block() const {
  for (std::size_t warp = 0; warp < kWarpgroupWarps * warpgroups_.size(); ++warp) {
    const std::vector<Request>& of_group = warpgroups_[warp / kWarpgroupWarps];
    if (warps_[warp].requests == of_group.size()) continue;
    fail("the block ends, and warp {} has left out its warpgroup's {}", warp, name_of(of_group[warps_[warp].requests]));
  }
}

std::string RegisterPool::describe(int warp) const {
  return fmt::format("{}, for {} more registers a thread. The block's warps started with {} each, and have {} to spare",
                     name_of(last_request(warp)), last_request(warp).registers - warps_[warp].registers, at_launch_,
                     free_);
}

}  // namespace kachel::detail::sim
