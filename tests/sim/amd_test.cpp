// The models of AMD's loads, waits and banks, and planted faults that they must find. All share one source.
#include <fmt/format.h>
#include <gmock/gmock.h>

#include <algorithm>
#include <map>

#include "sim/check/tally.hpp"
#include "sim/harness.hpp"

namespace kachel::detail::test {
namespace {

using Kind = sim::Finding::Kind;
using testing::ContainsRegex;

constexpr std::array kCompletions = {Completion::early, Completion::late};
constexpr int kSharedBytes = 16384;

constexpr const char* kText = R"(
#define SHARED shared_memory()
#define THREAD thread_index()
KACHEL_DEVICE BufferAddress in_buffer(const Arguments& a, u32 offset) { return {const_cast<char*>(a.in), offset}; }

template <int Bytes>
KACHEL_DEVICE void output_packet(const Arguments& a, const Packet<Bytes>& packet) {
  store<Bytes>(BufferAddress{a.out, u32(Bytes * THREAD)}, packet, true);
}

template <WaveMmaForm F>
KACHEL_DEVICE void multiply_zeros(u32 places = 0) {
  float c[16] = {};
  const u32 zeros[8] = {};
  wave_mma<F>(c, zeros, zeros, places);
}

// A load to shared memory, then two to registers, of which one has no valid lane. Each thread reads the other wave's.
template <int InFlight, bool WaitsFirst>
KACHEL_DEVICE void exchange(const Arguments& a) {
  load_to_shared<4>(SHARED + 4 * THREAD, in_buffer(a, 4 * THREAD), THREAD != 5);
  load<4>(in_buffer(a, 0), true);
  load<4>(in_buffer(a, 0), false);
  if (WaitsFirst) wait_loads<InFlight>();
  sync_block(a);
  if (!WaitsFirst) wait_loads<InFlight>();
  output(a, THREAD, shared(THREAD ^ 64));
  wait_loads<0>();
}
KACHEL_DEVICE void right_wait(const Arguments& a) { exchange<2, true>(a); }
KACHEL_DEVICE void wait_too_large(const Arguments& a) { exchange<3, true>(a); }
KACHEL_DEVICE void wait_after_barrier(const Arguments& a) { exchange<2, false>(a); }

KACHEL_DEVICE void wait_counts_a_plain_load(const Arguments& a) {
  load_to_shared<4>(SHARED + 4 * THREAD, in_buffer(a, 4 * THREAD), true);
  input(a, 0);
  wait_loads<1>();
  output(a, THREAD, shared(THREAD));
  wait_loads<0>();
}

// The lanes address their pieces in descending order, which shows that each lane's own address counts.
KACHEL_DEVICE void transpose_shared(const Arguments& a) {
  input_to_shared(a, 2 * a.threads);
  sync_block(a);
  const SharedAddress own = SHARED + 8 * (a.threads - 1 - THREAD);
  output_packet(a, a.option[0] == 16 ? load_transposed<16>(own) : load_transposed<8>(own));
}

KACHEL_DEVICE void transpose_global(const Arguments& a) {
  const char* own = a.in + a.option[0] * (a.threads - 1 - THREAD);
  const bool valid = THREAD != a.option[1];
  a.option[0] == 16 ? output_packet(a, load_transposed<16>(own, valid))
                    : output_packet(a, load_transposed<8>(own, valid));
}

template <int Bytes>
KACHEL_DEVICE void access(SharedAddress address, bool writes) {
  writes ? store<Bytes>(address, {}) : void(load<Bytes>(address));
}

// Each lane that has an offset in the input accesses option[0] bytes there. The fill has no conflicts.
KACHEL_DEVICE void access_banks(const Arguments& a) {
  for (int word = THREAD; word < 4096; word += a.threads) share(word, 0);
  const int offset = input(a, THREAD);
  sync_block(a);
  if (offset < 0) return;
  if (a.option[0] == 4) access<4>(SHARED + offset, a.option[1]);
  if (a.option[0] == 8) access<8>(SHARED + offset, a.option[1]);
  if (a.option[0] == 16) access<16>(SHARED + offset, a.option[1]);
}
)";

struct Fault {
  std::string name;
  Arch arch = Arch::gfx950;
  std::string body;     ///< of a kernel of 128 threads
  std::string message;  ///< a regular expression
};

std::vector<Fault> faults_of_use() {
  return {
      {"SwizzledLoadToShared", Arch::gfx942,
       "load_to_shared<4>(SHARED + 4 * (THREAD ^ THREAD / 32 % 2), in_buffer(a, 0), true);",
       "writes lane after lane from shared address 0x[45]00, but lane 32 wants 0x[45]84"},
      {"PaddedLoadToShared", Arch::gfx950, "load_to_shared<4>(SHARED + 16 * THREAD, in_buffer(a, 0), true);",
       "lane after lane .* lane 1 wants"},
      {"LoadToSharedFromManyBuffers", Arch::gfx950,
       "load_to_shared<4>(SHARED + 4 * THREAD, {const_cast<char*>(a.in) + 4 * THREAD, 0}, true);",
       "one origin in all lanes"},
      {"LoadToSharedByHalfAWave", Arch::gfx950,
       "if (THREAD >= 32) load_to_shared<4>(SHARED + 4 * THREAD, in_buffer(a, 0), true); wait_loads<0>();",
       "needs all 64 lanes .* only 32"},
      {"LoadBeyondReach", Arch::gfx1201, "load<4>(in_buffer(a, 1U << 31), true);",
       "0x80000000 is beyond a buffer's reach"},
      {"StoreAcrossReach", Arch::gfx942, "store<16>(BufferAddress{a.out + 8, 0x7ffffff8}, {}, true);",
       "0x7ffffff8 is beyond a buffer's reach"},
      {"BufferLoadOutsideTheArray", Arch::gfx950, "load<4>(in_buffer(a, 512), true);", "outside every region"},
      {"BarrierForOneWave", Arch::gfx942, "if (THREAD < 64) sync_threads(0, 64);",
       "for 64 threads at barrier 0, but on AMD a block has one barrier, at which all its 128"},
      {"SecondBarrier", Arch::gfx1201, "sync_threads(1, 128);", "at barrier 1, but on AMD a block has one barrier"},
      {"BarrierWithoutAWait", Arch::gfx950, "pass_threads(0, 128);", "on AMD a block has one barrier"},
      {"TransposingLoadMisaligned", Arch::gfx950, "load_transposed<16>(SHARED + 4);", "0x404 is misaligned"},
      {"TransposingLoadWithoutALane", Arch::gfx1201, "if (THREAD != 3) load_transposed<8>(a.in, true);",
       "needs all 32 lanes .* only 31"},
      {"SparsePlacesDescend", Arch::gfx942,
       "multiply_zeros<WaveMmaForm{.sparse = true, .k = 32}>(THREAD == 70 ? 0x14 : 0x44);",
       "nibble 1 of the sparse index 0x14 is not valid"},
      {"SparsePlacesAreEqual", Arch::gfx1201, "multiply_zeros<WaveMmaForm{.sparse = true, .k = 32}>(0xa444);",
       "nibble 3 of the sparse index 0xa444 is not valid"},
  };
}

std::vector<Fault> foreign_instructions() {
  std::vector<Fault> faults = {
      {"CopyAsync", Arch::gfx950, "copy_async<16>(SHARED, a.in, true);", "instruction copy_async"},
      {"CommitCopies", Arch::gfx950, "commit_copies();", "instruction commit_copies"},
      {"WaitCopies", Arch::gfx942, "wait_copies<0>();", "instruction wait_copies"},
      {"LoadMatrices", Arch::gfx1201, "load_matrices<false>(SHARED);", "instruction load_matrices"},
      {"WarpMma", Arch::gfx1201, "float c[4] = {}; const u32 z[4] = {}; warp_mma<Type::bf16>(c, z, z);",
       "instruction warp_mma"},
      {"BufferLoad", Arch::sm80, "load<4>(in_buffer(a, 0), true);", "instruction that takes a BufferAddress"},
      {"WaitLoads", Arch::sm80, "wait_loads<0>();", "instruction wait_loads"},
      {"WaveMma", Arch::sm80, "multiply_zeros<WaveMmaForm{}>();", "dense wave_mma of 16 x 16 x 16"},
      {"LoadToShared", Arch::gfx1201, "load_to_shared<4>(SHARED, in_buffer(a, 0), true);",
       "instruction load_to_shared"},
      {"WideLoadToShared", Arch::gfx942, "load_to_shared<16>(SHARED, in_buffer(a, 0), true);",
       "instruction load_to_shared of this width"},
      {"SharedTransposingLoad", Arch::gfx942, "load_transposed<16>(SHARED);",
       "instruction load_transposed from shared"},
      {"GlobalTransposingLoad", Arch::gfx950, "load_transposed<16>(a.in, true);",
       "instruction load_transposed from global"},
      {"WideMfma", Arch::gfx942, "multiply_zeros<WaveMmaForm{.k = 32}>();", "dense wave_mma of 16 x 16 x 32 for bf16"},
      {"OcpMfma", Arch::gfx942, "multiply_zeros<WaveMmaForm{.a = Type::fp8, .k = 32}>();",
       "dense wave_mma .* for fp8 and fp8"},
      {"LargeWmma", Arch::gfx1201, "multiply_zeros<WaveMmaForm{.side = 32, .k = 8}>();",
       "dense wave_mma of 32 x 32 x 8"},
  };
  for (Fault& fault : faults) {
    fault.name += fmt::format("On_{}", traits_of(fault.arch).name);
    fault.message = fmt::format("{} has no {}", traits_of(fault.arch).name, fault.message);
  }
  return faults;
}

std::vector<Fault> all_faults() {
  std::vector<Fault> faults = faults_of_use();
  for (const Fault& fault : foreign_instructions()) faults.push_back(fault);
  return faults;
}

Kernels kernels() {
  Kernels all{kText,
              {"right_wait", "wait_too_large", "wait_after_barrier", "wait_counts_a_plain_load", "transpose_shared",
               "transpose_global", "access_banks"}};
  for (const Fault& fault : all_faults()) {
    all.names.push_back(fault.name);
    all.text += fmt::format("KACHEL_DEVICE void {}(const Arguments& a) {{ {} }}\n", fault.name, fault.body);
  }
  return all;
}

Call call_of(const std::string& name) {
  return {.name = name, .threads = 128, .shared_bytes = kSharedBytes, .input = random_words(128), .output_words = 128};
}

std::optional<sim::Finding> finding_on(Arch arch, Completion completion, const std::string& name) {
  try {
    execute(simulator(arch, completion), kernels(), call_of(name));
  } catch (const sim::Finding& finding) {
    return finding;
  }
  return std::nullopt;
}

TEST(AmdFaults, AreRefusedInWordsThatNameThem) {
  const Checking checking(false);
  for (const Fault& fault : all_faults()) {
    for (const Completion completion : kCompletions) {
      const std::optional<sim::Finding> finding = finding_on(fault.arch, completion, fault.name);
      EXPECT_THAT(finding ? finding->what() : "no finding", ContainsRegex(fault.message)) << fault.name;
    }
  }
}

// ---- The counter of loads

Words exchanged() {
  Words words = random_words(128);
  words[5] = 0;
  std::ranges::rotate(words, words.begin() + 64);
  return words;
}

TEST(AmdLoadCounter, AWaitForAllButTheLaterLoadsIsEnough) {
  const Checking checking(true);
  for (const Arch arch : {Arch::gfx942, Arch::gfx950}) {
    for (const Completion completion : kCompletions) {
      EXPECT_EQ(execute(simulator(arch, completion), kernels(), call_of("right_wait")), exchanged());
    }
  }
}

TEST(AmdLoadCounter, AWrongWaitGivesAWrongAnswer) {
  const Checking checking(false);
  for (const char* name : {"wait_too_large", "wait_after_barrier"}) {
    EXPECT_THAT(execute(simulator(Arch::gfx950, Completion::late), kernels(), call_of(name)),
                testing::Contains(kUnwritten))
        << name;
  }
}

TEST(AmdLoadCounter, TheCheckerFindsAWrongWaitUnderBothCompletions) {
  const Checking checking(true);
  for (const char* name : {"wait_too_large", "wait_after_barrier", "wait_counts_a_plain_load"}) {
    for (const Completion completion : kCompletions) {
      const std::optional<sim::Finding> finding = finding_on(Arch::gfx950, completion, name);
      ASSERT_TRUE(finding) << name;
      EXPECT_EQ(finding->kind(), Kind::unfinished) << name << ": " << finding->what();
      EXPECT_THAT(finding->what(), ContainsRegex("load_to_shared"));
    }
  }
}

// ---- Transposing loads

/// For each line of a block of 16 columns, the lanes that address it from left to right.
using Addressers = std::vector<std::vector<int>>;

void expect_columns(Arch arch, int bits, const Addressers& lines, int lane_of_zeros = -1) {
  const int lanes = traits_of(arch).lanes;
  const auto run = static_cast<int>(lines.size());
  const Type type = bits == 16 ? Type::fp16 : Type::int8;
  std::vector<u32> codes = random_words(lanes * run);
  for (u32& code : codes) code >>= 32 - bits;
  std::vector<u32> columns;
  for (int lane = 0; lane < lanes; ++lane) {
    for (const std::vector<int>& line : lines) {
      const int source = (lane / 16 * 16) + line[lane % 16 / run];
      columns.push_back(source == lane_of_zeros ? 0 : codes[((lanes - 1 - source) * run) + (lane % run)]);
    }
  }
  const Words input = pack_codes(type, codes);
  const Call call{.name = arch == Arch::gfx950 ? "transpose_shared" : "transpose_global",
                  .threads = lanes,
                  .shared_bytes = kSharedBytes,
                  .options = {bits, lane_of_zeros},
                  .input = input,
                  .output_words = input.size()};
  for (const Completion completion : kCompletions) {
    EXPECT_EQ(execute(simulator(arch, completion), kernels(), call), pack_codes(type, columns)) << bits << " bits";
  }
}

TEST(AmdTransposingLoads, FromSharedMemoryGiveEachLaneItsColumn) {
  expect_columns(Arch::gfx950, 16, {{0, 1, 2, 3}, {4, 5, 6, 7}, {8, 9, 10, 11}, {12, 13, 14, 15}});
  expect_columns(Arch::gfx950, 8, {{0, 1}, {2, 3}, {4, 5}, {6, 7}, {8, 9}, {10, 11}, {12, 13}, {14, 15}});
}

TEST(AmdTransposingLoads, FromGlobalMemoryGiveEachLaneItsColumn) {
  expect_columns(Arch::gfx1201, 16, {{0, 8}, {1, 9}, {2, 10}, {3, 11}, {4, 12}, {5, 13}, {6, 14}, {7, 15}}, 21);
  expect_columns(Arch::gfx1201, 8, {{0, 4}, {1, 5}, {2, 6}, {3, 7}, {8, 12}, {9, 13}, {10, 14}, {11, 15}}, 6);
}

// ---- Banks

struct BankAccess {
  Arch arch = Arch::gfx942;
  int bytes = 4;
  bool writes = false;
};

/// Of these lanes, whose addresses are `apart` bytes from each other.
std::int64_t conflicts_of(const BankAccess& access, const std::vector<int>& lanes, u32 apart = 256) {
  Words offsets(traits_of(access.arch).lanes, ~0U);
  for (std::size_t i = 0; i < lanes.size(); ++i) offsets.at(lanes[i]) = i * apart;
  const sim::Tally tally;
  execute(simulator(access.arch, Completion::late), kernels(),
          {.name = "access_banks",
           .threads = static_cast<int>(offsets.size()),
           .shared_bytes = kSharedBytes,
           .options = {access.bytes, access.writes},
           .input = offsets});
  sim::Counts total;
  for (const auto& [line, counts] : tally.lines()) total += counts;
  return total.bank_conflicts;
}

/// `groups` has a digit for every four lanes. Lanes on one bank must wait for each other only within a group.
void expect_lane_groups(const BankAccess& access, std::string_view groups) {
  SCOPED_TRACE(fmt::format("{}, {} bytes, writes: {}", traits_of(access.arch).name, access.bytes, access.writes));
  std::map<char, std::vector<int>> members;
  for (int lane = 0; lane < traits_of(access.arch).lanes; ++lane) members[groups.at(lane / 4)].push_back(lane);
  std::vector<int> one_of_each;
  for (const auto& [group, lanes] : members) {
    EXPECT_EQ(conflicts_of(access, lanes), std::ssize(lanes) - 1) << "group " << group;
    one_of_each.push_back(lanes.front());
  }
  EXPECT_EQ(conflicts_of(access, one_of_each), 0);
}

TEST(AmdBanks, ServeTheirGroupsOfLanesTogether) {
  expect_lane_groups({Arch::gfx942, 4}, "0000000011111111");
  expect_lane_groups({Arch::gfx942, 8}, "0000111122223333");
  expect_lane_groups({Arch::gfx942, 16}, "0123103245675476");
  expect_lane_groups({Arch::gfx942, 16, true}, "0011223344556677");
  expect_lane_groups({Arch::gfx950, 8}, "0000000011111111");
  expect_lane_groups({Arch::gfx950, 16}, "0110100123323223");
  expect_lane_groups({Arch::gfx950, 8, true}, "0000111122223333");
  expect_lane_groups({Arch::gfx1201, 16}, "00112233");
}

TEST(AmdBanks, OnlyWideReadsOfGfx950Have64) {
  EXPECT_EQ(conflicts_of({Arch::gfx950, 16}, {0, 1}, 128), 0);
  EXPECT_EQ(conflicts_of({Arch::gfx950, 8}, {0, 1}, 128), 0);
  EXPECT_EQ(conflicts_of({Arch::gfx950, 4}, {0, 1}, 128), 1);
  EXPECT_EQ(conflicts_of({Arch::gfx950, 16, true}, {0, 1}, 128), 1);
  EXPECT_EQ(conflicts_of({Arch::gfx942, 16}, {0, 1}, 128), 1);
}

}  // namespace
}  // namespace kachel::detail::test
