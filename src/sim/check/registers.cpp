#include "sim/check/registers.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

#include "kachel/sim/machine.hpp"
#include "sim/finding.hpp"

namespace kachel::detail::sim {
namespace {

// Arithmetic keeps all of a NaN but its sign and its quiet bit.
constexpr u32 kKeptByArithmetic = 0x7fbfffff;

u32 word_at(const void* words, std::size_t index) {
  u32 word = 0;
  std::memcpy(&word, static_cast<const char*>(words) + (sizeof word * index), sizeof word);
  return word;
}

u64 hash_of(std::span<const u32> words) {
  u64 hash = 0;
  for (const u32 word : words) hash = (hash + word) * 0x9e3779b97f4a7c15;
  return hash;
}

}  // namespace

void Registers::restart() { lanes_.assign(scheduler_->thread_count(), {}); }

void* Registers::start(const Thread& thread, void* sums, std::size_t count, bool reads_sums,
                       std::span<const u32> operand) {
  Lane& lane = lanes_[thread.id];
  const auto first = std::bit_cast<std::uintptr_t>(sums);
  auto owned = std::ranges::find_if(lane.sums, [&](const Sums& other) {
    const auto other_first = std::bit_cast<std::uintptr_t>(other.place);
    return first < other_first + (sizeof(u32) * other.values.size()) && other_first < first + (sizeof(u32) * count);
  });
  if (owned == lane.sums.end()) {
    std::vector<u32> values(count, kRunningSum);
    std::swap_ranges(values.begin(), values.end(), static_cast<u32*>(sums));
    if (reads_sums && is_marked(thread, values)) report_marked(thread);
    owned = lane.sums.insert(owned, {sums, std::move(values)});
  } else if (owned->place != sums || owned->values.size() != count) {
    report(thread, lane.last_site, "starts on sums that a running operation of another shape owns");
  }
  ++owned->operations;
  lane.running.push_back({sums, thread.site, operand, hash_of(operand), std::exchange(lane.lent, {})});
  lane.last_site = thread.site;
  return owned->values.data();
}

void Registers::finish_oldest(const Thread& thread) {
  Lane& lane = lanes_[thread.id];
  const Operation operation = lane.running.front();
  if (hash_of(operation.operand) != operation.operand_hash) {
    report(thread, operation.site,
           "comes too late: an operand's registers were overwritten while they were being read");
  }
  const auto sums = std::ranges::find(lane.sums, operation.sums, &Sums::place);
  if (--sums->operations == 0) {
    expect_untouched(thread, *sums);
    std::memcpy(sums->place, sums->values.data(), sizeof(u32) * sums->values.size());
    lane.sums.erase(sums);
  }
  lane.running.erase(lane.running.begin());
}

void Registers::expect_untouched(const Thread& thread, const Sums& sums) const {
  for (std::size_t i = 0; i < sums.values.size(); ++i) {
    if (word_at(sums.place, i) == kRunningSum) continue;
    report(thread, lanes_[thread.id].running.front().site,
           fmt::format("comes too late: sum {} was overwritten while it was being computed", i));
  }
}

bool Registers::is_marked(const Thread& thread, std::span<const u32> words) const {
  return lanes_[thread.id].last_site != 0 &&
         std::ranges::any_of(words, [](u32 word) { return (word & kKeptByArithmetic) == kRunningSum; });
}

void Registers::report_marked(const Thread& thread) const {
  report(thread, lanes_[thread.id].last_site, "takes a value that was read from sums before the wait for them");
}

void Registers::report_use(const Thread& thread, const void* sum) const {
  const Lane& lane = lanes_[thread.id];
  for (const Sums& sums : lane.sums) {
    const std::size_t index = (std::bit_cast<std::uintptr_t>(sum) - std::bit_cast<std::uintptr_t>(sums.place)) / 4;
    if (index >= sums.values.size()) continue;
    report(thread, std::ranges::find(lane.running, sums.place, &Operation::sums)->site,
           "reads or writes a sum before the wait for it");
  }
  report_marked(thread);  // the tile is a copy of the sums
}

void Registers::lend(const Thread& thread, const void* tile) {
  Tiles& lent = lanes_[thread.id].lent;
  lent = {tile, lent[0]};
}

const Registers::Operation* Registers::borrower(const Thread& thread, const void* tile) const {
  for (const Operation& operation : lanes_[thread.id].running) {
    if (operation.lent[0] == tile || operation.lent[1] == tile) return &operation;
  }
  return nullptr;
}

bool Registers::is_lent(const Thread& thread, const void* tile) const { return borrower(thread, tile) != nullptr; }

void Registers::report_lent(const Thread& thread, const void* tile) const {
  report(thread, borrower(thread, tile)->site, "writes an operand's registers before the wait for their reader");
}

void Registers::end_thread(const Thread& thread) const {
  const Lane& lane = lanes_[thread.id];
  if (lane.running.empty()) return;
  const Site site = lane.running.front().site;
  throw Finding(Finding::Kind::unfinished,
                fmt::format("{}: ends without waiting for its {}\n  at {}", scheduler_->name_of(thread),
                            sites_->instruction(site), sites_->describe(site)));
}

void Registers::report(const Thread& thread, Site operation, const std::string& what) const {
  throw Finding(Finding::Kind::unfinished,
                fmt::format("{}: {} {}\n  at {}\n  the {} is at {}", scheduler_->name_of(thread),
                            sites_->instruction(thread.site), what, sites_->describe(thread.site),
                            sites_->instruction(operation), sites_->describe(operation)));
}

}  // namespace kachel::detail::sim
