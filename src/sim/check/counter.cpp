#include "sim/check/counter.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

namespace kachel::detail::sim {
namespace {

thread_local Tally* newest_tally = nullptr;

/// The lane that is the index-th to be served, where the banks take 8 lanes or 16 at a time.
std::size_t paired_lane(std::size_t index) {
  constexpr std::array<std::size_t, 8> kFours{0, 20, 12, 24, 4, 16, 8, 28};
  return (index / 32 * 32) + kFours[index % 32 / 4] + (index % 4);
}

}  // namespace

Counts& Counts::operator+=(const Counts& other) {
  shared_requests += other.shared_requests;
  bank_conflicts += other.bank_conflicts;
  global_requests += other.global_requests;
  sectors += other.sectors;
  fewest_sectors += other.fewest_sectors;
  return *this;
}

std::string to_string(const Counts& counts) {
  std::string shared =
      fmt::format("shared requests {}, bank conflicts {}", counts.shared_requests, counts.bank_conflicts);
  const std::string global = fmt::format("global requests {}, sectors {} ({} at best)", counts.global_requests,
                                         counts.sectors, counts.fewest_sectors);
  if (counts.global_requests == 0) return shared;
  return counts.shared_requests == 0 ? global : shared + "; " + global;
}

Tally::Tally() : outer_(std::exchange(newest_tally, this)) {}
Tally::~Tally() { newest_tally = outer_; }
Tally* Tally::current() { return newest_tally; }

Counter::Counter(const Scheduler& scheduler, const MemoryGeometry& geometry)
    : scheduler_(&scheduler), geometry_(geometry), warps_(scheduler.warp_count()) {}

Counts& Counter::counts_at(Site site) {
  if (sites_.size() <= site) sites_.resize(site + 1);
  return sites_[site];
}

void Counter::add(const Thread& thread, Space space, const Extent& extent, bool writes) {
  WarpRequests& warp = warps_[thread.warp->id];
  std::size_t index = 0;
  while (index < warp.used && (warp.pending[index].site != thread.site || warp.pending[index].space != space)) ++index;
  if (index == warp.used) {
    if (++warp.used > warp.pending.size()) warp.pending.emplace_back().lanes.resize(thread.warp->lanes.size());
    warp.pending[index].site = thread.site;
    warp.pending[index].space = space;
    warp.pending[index].writes = writes;
  }
  warp.pending[index].lanes[static_cast<std::size_t>(std::countr_zero(thread.bit))].push_back(extent);
}

void Counter::add_whole(const Thread& thread, std::span<const Extent> extents) {
  count_global(extents, counts_at(thread.site));
}

void Counter::meet(const Warp& warp) {
  WarpRequests& requests = warps_[warp.id];
  for (Pending& pending : std::span(requests.pending).first(std::exchange(requests.used, 0))) {
    count(pending);
    for (std::vector<Extent>& lane : pending.lanes) lane.clear();
  }
}

void Counter::flush() {
  for (std::size_t id = 0; id < warps_.size(); ++id) meet(scheduler_->warp(id));
}

void Counter::count(const Pending& pending) {
  std::size_t requests = 0;
  for (const std::vector<Extent>& lane : pending.lanes) requests = std::max(requests, lane.size());
  for (std::size_t i = 0; i < requests; ++i) {
    request_.clear();
    for (const std::vector<Extent>& lane : pending.lanes) request_.push_back(i < lane.size() ? lane[i] : Extent{});
    if (pending.space == Space::shared) {
      count_shared(request_, pending.writes, counts_at(pending.site));
    } else {
      count_global(request_, counts_at(pending.site));
    }
  }
}

// The banks serve as many neighbouring lanes at a time as could fill them. Lanes that want the same word share it.
void Counter::count_shared(std::span<const Extent> lanes, bool writes, Counts& counts) {
  const u32 widest = std::max(std::ranges::max(lanes, {}, &Extent::bytes).bytes, geometry_.bank_bytes);
  const u32 banks = !writes && widest >= 8 ? geometry_.read_banks : geometry_.banks;
  const bool paired = !writes && widest == 16 && geometry_.pairs_wide_reads && lanes.size() % 32 == 0;
  const std::size_t together = banks * geometry_.bank_bytes / widest;
  ++counts.shared_requests;
  for (std::size_t first = 0; first < lanes.size(); first += together) {
    words_.clear();
    for (std::size_t i = first; i < std::min(first + together, lanes.size()); ++i) {
      const Extent& lane = lanes[paired ? paired_lane(i) : i];
      for (u32 byte = 0; byte < lane.bytes; byte += geometry_.bank_bytes) {
        words_.push_back((lane.address + byte) / geometry_.bank_bytes);
      }
    }
    std::ranges::sort(words_);
    words_.erase(std::ranges::unique(words_).begin(), words_.end());
    per_bank_.assign(banks, 0);
    for (const std::uintptr_t word : words_) ++per_bank_[word % banks];
    counts.bank_conflicts += std::max<std::int64_t>(std::ranges::max(per_bank_) - 1, 0);
  }
}

void Counter::count_global(std::span<const Extent> extents, Counts& counts) {
  sorted_.assign(extents.begin(), extents.end());
  std::ranges::sort(sorted_, {}, &Extent::address);
  const std::uintptr_t sector = geometry_.sector_bytes;
  std::uintptr_t covered = 0;  // the end of the bytes so far
  std::uintptr_t bytes = 0;
  for (const Extent& extent : sorted_) {
    const std::uintptr_t first = std::max(extent.address, covered);
    const std::uintptr_t end = extent.address + extent.bytes;
    if (end <= first) continue;
    counts.sectors +=
        static_cast<std::int64_t>(ceil_div(end, sector) - std::max(first / sector, ceil_div(covered, sector)));
    bytes += end - first;
    covered = end;
  }
  if (bytes == 0) return;
  ++counts.global_requests;
  counts.fewest_sectors += static_cast<std::int64_t>(ceil_div(bytes, sector));
}

void Counter::add_to(Tally& tally, Sites& sites) {
  flush();
  for (Site site = 0; site < sites_.size(); ++site) {
    if (sites_[site] != Counts{}) tally.add(sites.line(site), sites_[site]);
  }
}

}  // namespace kachel::detail::sim
