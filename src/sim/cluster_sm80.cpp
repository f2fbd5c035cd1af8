// The instructions of arch/sm80.hpp.
#include <atomic>
#include <bit>
#include <cmath>
#include <cstring>

#include "sim/arithmetic.hpp"
#include "sim/cluster.hpp"
#include "sim/fault.hpp"

namespace kachel::detail::sim {
namespace {

struct ShuffleOperands {
  u32 value = 0;
  int source = 0;
  u32 result = 0;
};

void shuffle_lanes(const Warp& warp, std::size_t width) {
  const auto operands = [&](std::size_t lane) {
    const bool running = ((warp.alive >> lane) & 1) != 0;
    return running ? static_cast<ShuffleOperands*>(warp.lanes[lane].operands) : nullptr;
  };
  for (std::size_t lane = 0; lane < width; ++lane) {
    ShuffleOperands* to = operands(lane);
    if (to == nullptr) continue;
    const ShuffleOperands* from = operands(static_cast<std::size_t>(to->source) % width);
    to->result = from != nullptr ? from->value : 0x01010101U * kPoison;
  }
}

/// Each lane's operand is its bit or 0, and becomes the bits of all.
void count_votes(const Warp& warp) {
  const auto word = [&](LaneMask lanes) -> u32& {
    return *static_cast<u32*>(warp.lanes[static_cast<std::size_t>(std::countr_zero(lanes))].operands);
  };
  u32 votes = 0;
  for (LaneMask rest = warp.alive; rest != 0; rest &= rest - 1) votes |= word(rest);
  for (LaneMask rest = warp.alive; rest != 0; rest &= rest - 1) word(rest) = votes;
}

}  // namespace

int Cluster::thread_index() { return scheduler_.current().index; }
int Cluster::block_index() { return static_cast<int>(scheduler_.current_block()); }
int Cluster::block_count() { return static_cast<int>(launch_.blocks); }
SharedAddress Cluster::shared_memory() { return {kSharedBase}; }
void Cluster::fail_expectation(const char* text) {
  enter("expect");
  fail("{}", text);
}

// ---- Between threads

void Cluster::sync_threads(int id, int threads, bool waits) {
  const char* instruction = waits ? "sync_threads" : "pass_threads";
  enter(instruction);
  meet_at_block_barrier(instruction, id, threads, waits, Reach::global);
}

// On NVIDIA it is the same instruction.
void Cluster::sync_shared(int id, int threads) {
  enter("sync_threads");
  meet_at_block_barrier("sync_threads", id, threads, true, is_amd(arch_) ? Reach::fenced : Reach::global);
}

void Cluster::meet_at_block_barrier(std::string_view instruction, int id, int threads, bool waits, Reach reach) {
  if (is_amd(arch_) && (!waits || id != 0 || threads != launch_.threads)) {
    fail("{} for {} threads at barrier {}, but on AMD a block has one barrier, at which all its {} threads wait",
         instruction, threads, id, launch_.threads);
  }
  if (id < 0 || id > 15) fail("sync_threads at barrier {}, but a block has barriers 0 to 15", id);
  if (threads <= 0 || threads % traits_of(arch_).lanes != 0)
    fail("sync_threads for {} threads, which are not whole warps", threads);
  if (meet_warp(instruction)) arrive_at_block_barrier(id, threads, waits, reach);
}

// As on the GPU, a warp counts in full however many of its lanes have ended.
void Cluster::arrive_at_block_barrier(int id, int threads, bool waits, Reach reach) {
  BlockBarrier& barrier = own_block().barriers[static_cast<std::size_t>(id)];
  if (barrier.arrived > 0 && barrier.threads != threads) {
    fail("sync_threads for {} threads at barrier {}, where others wait for {}", threads, id, barrier.threads);
  }
  barrier.threads = threads;
  barrier.arrived += traits_of(arch_).lanes;
  if (waits) barrier.waiting.push_back(&own_warp());
  if (checker_) {
    if (const Rounds::Arrival* earlier = barrier.rounds.arrive(own_thread(), checker_->order)) {
      report_overtaking(*earlier,
                        fmt::format("at barrier {} may be counted with an earlier use of that barrier: groups "
                                    "that wait at the same time need different ids",
                                    id));
    }
    checker_->order.arrive(own_thread(), barrier.signal, reach);
  }
  if (barrier.arrived < threads) {
    if (waits) scheduler_.sleep(own_warp().alive, {Wait::Kind::block_barrier, "sync_threads", static_cast<u32>(id)});
    return;
  }
  for (Warp* warp : barrier.waiting) Scheduler::wake(*warp, warp->alive);
  if (checker_) {
    checker_->order.pass_together(barrier.waiting, barrier.signal);
    barrier.rounds.end_round(barrier.waiting);
  }
  barrier.arrived = 0;
  barrier.waiting.clear();
  scheduler_.yield();  // the last warp to arrive must not be the first to leave, or the two orders would not mirror
}

void Cluster::sync_warp() {
  enter("sync_warp");
  meet_warp("sync_warp");
}

u32 Cluster::shuffle(u32 value, int source) {
  enter("shuffle");
  check_values({&value, 1});
  ShuffleOperands operands{value, source};
  if (meet_warp("shuffle", &operands)) shuffle_lanes(own_warp(), traits_of(arch_).lanes);
  return operands.result;
}

u32 Cluster::ballot(bool vote) {
  enter("ballot");
  require(!is_amd(arch_), "ballot");
  u32 votes = vote ? static_cast<u32>(scheduler_.current().bit) : 0;
  if (meet_warp("ballot", &votes)) count_votes(own_warp());
  return votes;
}

// ---- Loads and stores

void Cluster::load_global(u32* words, const char* address, int bytes, bool valid) {
  enter("load");
  read_global(words, address, bytes, valid, "load");
}

void Cluster::read_global(void* to, const char* address, int bytes, bool valid, std::string_view instruction) {
  const auto size = static_cast<u32>(bytes);
  count(Space::global, std::bit_cast<std::uintptr_t>(address), valid ? size : 0);
  if (!valid) return;
  global_.check(address, size, size, reading(instruction));
  check_global(address, size, {});
  std::memcpy(to, address, size);
}

void Cluster::store_global(char* address, const u32* words, int bytes, bool valid) {
  enter("store");
  write_global(address, words, bytes, valid);
}

void Cluster::write_global(char* address, const u32* words, int bytes, bool valid) {
  const auto size = static_cast<u32>(bytes);
  count(Space::global, std::bit_cast<std::uintptr_t>(address), valid ? size : 0);
  if (!valid) return;
  check_values({words, size / 4});
  global_.check(address, size, size, writing("store"));
  if (checker_) check_global(address, size, {.writes = true, .same_value = std::memcmp(address, words, size) == 0});
  std::memcpy(address, words, size);
}

// Any value that the word has had will do, so this races with nothing.
u32 Cluster::load_stale(const char* address) {
  enter("load_stale");
  u32 word = 0;
  global_.check(address, sizeof word, sizeof word, reading("load_stale"));
  count(Space::global, std::bit_cast<std::uintptr_t>(address), sizeof word);
  std::memcpy(&word, address, sizeof word);
  return word;
}

// Atomic on the host too, since launches from several host threads may share the word.
void Cluster::atomic_min(u64* address, u64 value) {
  enter("atomic_min");
  global_.check(address, sizeof value, sizeof value, writing("atomic_min"));
  count(Space::global, std::bit_cast<std::uintptr_t>(address), sizeof value);
  check_global(address, sizeof value, {.atomic = true});
  const std::atomic_ref<u64> word(*address);
  u64 seen = word.load();
  while (value < seen && !word.compare_exchange_weak(seen, value)) {
  }
}

void Cluster::load_shared(u32* words, SharedAddress address, int bytes) {
  enter("load");
  const auto size = static_cast<u32>(bytes);
  std::memcpy(words, own_block().shared.at(address.value, size, size, "load"), size);
  check_shared({own_warp().rank, address.value, size}, {});
}

void Cluster::store_shared(SharedAddress address, const u32* words, int bytes) {
  enter("store");
  const auto size = static_cast<u32>(bytes);
  u8* place = own_block().shared.at(address.value, size, size, "store");
  if (checker_) {
    check_values({words, size / 4});
    check_shared({own_warp().rank, address.value, size},
                 {.writes = true, .same_value = std::memcmp(place, words, size) == 0});
  }
  std::memcpy(place, words, size);
}

void Cluster::load_matrices(u32* words, SharedAddress row, bool transpose) {
  enter("load_matrices");
  require(!is_amd(arch_), "load_matrices");
  MatrixRow operands{own_block().shared.at(row.value, 16, 16, "load_matrices"), row.value};
  count(Space::shared, row.value, 16);
  if (meet_whole_warp("load_matrices", &operands)) {
    const PerLane<MatrixRow*> lanes = operands_of_lanes<MatrixRow>();
    read_matrices(lanes, transpose);
    check_matrix_rows(lanes, false);
  }
  std::memcpy(words, operands.words.data(), sizeof operands.words);
}

// ---- cp.async

void Cluster::copy_async(SharedAddress to, const char* from, int bytes, bool valid) {
  enter("copy_async");
  require(!is_amd(arch_), "copy_async");
  start_copy(to, from, bytes, valid, "copy_async");
}

void Cluster::start_copy(SharedAddress to, const char* from, int bytes, bool valid, std::string_view instruction) {
  const auto size = static_cast<u32>(bytes);
  const AsyncCopy copy{own_block().shared.at(to.value, size, size, instruction), valid ? from : nullptr, size,
                       checker_ ? checker_->order.start_copy(own_thread(), valid ? from : nullptr) : kNoTicket};
  if (valid) {
    global_.check(from, size, size, reading(instruction));
    check_global(from, size, {.ticket = copy.ticket});
  }
  count(Space::global, std::bit_cast<std::uintptr_t>(from), valid ? size : 0);
  check_shared({own_warp().rank, to.value, size}, {.writes = true, .ticket = copy.ticket});
  if (!late_) {
    land(copy);
  } else if (!has_landed(copy)) {
    std::memset(copy.to, kPoison, size);  // the old contents may be gone at any time from now on
  }
  if (late_ || checker_) own_state().copies.add(copy);
}

/// Whether the copy would change nothing, as when another thread has made it before.
bool Cluster::has_landed(const AsyncCopy& copy) {
  constexpr std::array<char, 16> kZeros = {};
  return std::memcmp(copy.to, copy.from != nullptr ? copy.from : kZeros.data(), copy.bytes) == 0;
}

void Cluster::land(const AsyncCopy& copy) {
  if (copy.from != nullptr) {
    std::memcpy(copy.to, copy.from, copy.bytes);
  } else {
    std::memset(copy.to, 0, copy.bytes);
  }
}

void Cluster::commit_copies() {
  require(!is_amd(arch_), "commit_copies");
  own_state().copies.commit();
}

void Cluster::wait_copies(int in_flight) {
  require(!is_amd(arch_), "wait_copies");
  finish_copies(in_flight);
}

void Cluster::finish_copies(int in_flight) {
  ThreadState& state = own_state();
  std::size_t number = state.copies.finished();
  state.copies.finish_due(in_flight, [&](const AsyncCopy& copy) {
    if (late_ && number++ == state.landed_copies) {
      land(copy);
      ++state.landed_copies;
    }
    if (checker_) checker_->order.finish(copy.ticket, own_thread());
  });
}

// ---- Arithmetic

u32 Cluster::fma_pairs(Type type, u32 a, u32 b, u32 c) {
  if (type == Type::fp16 || !is_amd(arch_)) return fused_multiply_add(type, a, b, c);
  const auto through_fp32 = [&](int shift) {
    return narrow(type, std::fma(widen(type, a >> shift), widen(type, b >> shift), widen(type, c >> shift))) << shift;
  };
  return through_fp32(0) | through_fp32(16);
}

u32 Cluster::round_to_pair(Type type, float first, float second) {
  check_pair("round_to_pair", first, second);
  return narrow(type, second) << 16 | narrow(type, first);
}
float Cluster::widen_fp16(u32 code) { return widen(Type::fp16, code & 0xffffU); }

float Cluster::exp2(float value) { return std::exp2(value); }
float Cluster::log2(float value) { return std::log2(value); }
float Cluster::reciprocal_root(float value) { return 1 / std::sqrt(value); }

void Cluster::warp_mma(Type type, void* c, const u32* a, const u32* b) {
  enter("warp_mma");
  require(!is_amd(arch_), "warp_mma");
  MmaOperands operands{.c = c, .a = a, .b = b};
  if (meet_whole_warp("warp_mma", &operands)) multiply(type, operands_of_lanes<MmaOperands>());
}

void Cluster::warp_sparse_mma(Type type, int selector, float* c, const u32* a, const u32* b, u32 metadata) {
  enter("warp_sparse_mma");
  require(!is_amd(arch_), "warp_sparse_mma");
  MmaOperands operands{.c = c, .a = a, .b = b, .metadata = metadata};
  if (meet_whole_warp("warp_sparse_mma", &operands)) multiply_sparse(type, selector, operands_of_lanes<MmaOperands>());
}

}  // namespace kachel::detail::sim
