// Kernels and launches with a planted fault, each of which the simulator must refuse in words that name it.
#include <fmt/format.h>
#include <gmock/gmock.h>

#include "sim/harness.hpp"
#include "sim/simulator.hpp"

namespace kachel::detail::test {
namespace {

using testing::ContainsRegex;
using testing::ThrowsMessage;

struct Fault {
  std::string name;
  std::string body;     ///< of a kernel that runs as one cluster of two blocks on sm90, and two blocks on sm80
  std::string message;  ///< a regular expression
  int threads = 64;
  bool overlap = false;
  bool only_late = false;
  Arch arch = Arch::sm90;
};

// A block has 4096 bytes of shared memory from 0x400, and the arrays have 1024. The tensor maps claim two rows more.
constexpr const char* kHelpers = R"(
#define SHARED shared_memory()
#define BARRIER (shared_memory() + 2048)
#define ONLY(block, thread) if (block_index() == (block) && thread_index() == (thread))
#define INIT barrier_init(BARRIER, 1); fence_barrier_init();
)";

std::vector<Fault> memory_faults() {
  return {
      {"FailedExpectation", R"(expect(grid_thread(a) != 69, "k is {odd}");)", "^block 1, thread 5: k is \\{odd\\}$"},
      {"SharedPastTheEnd", "ONLY(1, 7) shared(1024);", "block 1, thread 7: load of 4 bytes .* 0x1400 is out of bounds"},
      {"SharedBeforeTheStart", "share(-1, 0);", "store of 4 bytes at shared address 0x3fc is out of bounds"},
      {"SharedMisaligned", "load<16>(SHARED + 8);", "shared address 0x408 is misaligned"},
      {"MatrixRowMisaligned", "load_matrices<false>(SHARED + 8);", "load_matrices .* 0x408 is misaligned"},
      {"MatrixRowOutOfBounds", "store_matrices<false>(SHARED + 4096, {});", "store_matrices .* out of bounds"},
      {"CopyOutOfBounds", "copy_async<16>(SHARED + 4096, a.in, false);", "copy_async .* 0x1400 is out of bounds"},
      {"CopyFromOutside", "copy_async<16>(SHARED, a.in + 1024, true);", "copy_async .* outside every region"},
      {"GlobalMisaligned", "ONLY(0, 9) load<8>(a.in + 4, true);",
       "block 0, thread 9: load of 8 bytes at global address 0x[0-9a-f]+4 is misaligned"},
      {"GlobalPastTheEnd", "input(a, 256);", "load of 4 bytes at global address 0x[0-9a-f]+ is outside every region"},
      {"GlobalBeforeTheStart", "output(a, -1, 0);", "store .* outside every region"},
      {"PrefetchPastTheEnd", "prefetch_bytes<false>(a.in + 1008, 32);", "prefetch .* outside every region"},
      {"PrefetchOfAnOddLength", "prefetch_bytes<true>(a.in, 24);", "prefetch is for 24 bytes"},
      {"WriteToInput", "store<4>(const_cast<char*>(a.in), {}, true);", "store .* not writable"},
      {"AtomicOnInput", "atomic_min((u64*)a.in, 0);", "atomic_min .* not writable"},
  };
}

std::vector<Fault> overlap_faults() {
  std::vector<Fault> faults = {
      {"EarlyWrite", "output(a, 0, 0);", "store .* writes before this thread's wait_for_previous_kernel"},
      {"EarlyRead", "input(a, 0);", "load .* not readable early"},
      {"EarlyCopy", "copy_async<4>(SHARED, a.in, true);", "copy_async .* not readable early"},
      {"EarlyBoxLoad", "INIT load_box(SHARED, a.input_map, {0, 0}, BARRIER);", "load_box .* not readable early"},
      {"EarlyBoxStore", "store_box(a.output_map, {0, 0}, SHARED);", "store_box .* writes before"},
      {"OnlyOthersWaited", "if (thread_index() != 40) wait_for_previous_kernel(); sync_block(a); input(a, 0);",
       "thread 40: load .* not readable early"},
  };
  for (Fault& fault : faults) fault.overlap = true;
  return faults;
}

std::vector<Fault> barrier_faults() {
  return {
      {"DeadlockAtBlockBarriers", "sync_threads(1 + warp(), 64);",
       "deadlock.*block 0, warp 0, threads 0 to 31: sync_threads at barrier 1, which 32 of 64 threads have reached\n"
       "  block 0, warp 1, threads 32 to 63: sync_threads at barrier 2"},
      {"DeadlockAfterAWarpEnded", "if (warp() == 0) sync_block(a);", "deadlock.*warp 1, threads 32 to 63: ended"},
      {"DeadlockOnMissingBytes",
       "ONLY(1, 0) { INIT barrier_arrive_and_expect(BARRIER, 1000); load_box(SHARED, a.input_map, {0, 0}, BARRIER);"
       "barrier_wait(BARRIER, 0); } sync_warp();",
       "deadlock.*block 1, warp 0, thread 0: barrier_wait at the mbarrier at shared address 0xc00, .* lacks 0 of 1 "
       "arrivals and 488 bytes\n  block 1, warp 0, threads 1 to 31: sync_warp"},
      {"DeadlockAtClusterBarrier", "ONLY(0, 0) { INIT barrier_wait(BARRIER, 0); } cluster_arrive(); cluster_wait();",
       "deadlock.*block 1, warp 1, threads 32 to 63: cluster_wait for 1 threads"},
      {"NoSuchBarrier", "sync_threads(16, 64);", "barrier 16"},
      {"BarrierForPartOfAWarp", "sync_threads(0, 48);", "48 threads, which are not whole warps"},
      {"BarrierCountsDisagree", "sync_threads(0, 64 + 32 * warp());", "where others wait for"},
      {"DivergedWarp", "lane() < 16 ? sync_warp() : sync_block(a);", "the warp has diverged"},
      {"MatricesWithEndedLanes", "if (lane() != 3) load_matrices<true>(SHARED);", "needs all 32 lanes .* only 31"},
      {"ClusterArriveTwice", "cluster_arrive(); cluster_arrive();", "a second cluster_arrive"},
      {"ClusterWaitAlone", "cluster_wait();", "no cluster_arrive before it"},
      {"MbarrierNotInitialised", "barrier_wait(BARRIER, 1);", "0xc00 before its barrier_init"},
      {"MbarrierOverwritten", "INIT share(512, 0); barrier_arrive(BARRIER);", "0xc00 that has been overwritten"},
      {"MbarrierMisaligned", "barrier_init(BARRIER + 4, 1);", "0xc04 is misaligned"},
      {"MbarrierForNobody", "barrier_init(BARRIER, 0);", "is given 0 arrivals"},
      {"MbarrierInitialisedUnderAWaiter", "INIT barrier_wait(BARRIER, 0);", "barrier_init while a thread waits"},
      {"ArrivalTooMany", "INIT barrier_arrive_and_expect(BARRIER, 16); barrier_arrive(BARRIER);", "arrival too many"},
      {"TooManyBytesExpected", "INIT barrier_arrive_and_expect(BARRIER, 1 << 20);", "cannot expect 1048576 more"},
      {"ParityNotABit", "INIT barrier_wait(BARRIER, 2);", "parity 2"},
  };
}

std::vector<Fault> cluster_faults() {
  // The wait returns when all of block 1 has ended.
  const auto after_peer = [](const std::string& statement) {
    return "if (block_index() == 1) return; cluster_arrive(); cluster_wait(); " + statement;
  };
  return {
      {"LoadFromEndedBlock", after_peer("load<4>(in_block(SHARED, 1));"), "block 0, .* 0x400 of rank 1, .* has ended"},
      {"ArriveAtEndedBlock", after_peer("barrier_arrive(in_block(BARRIER, 1));"), "0xc00 of rank 1, .* has ended"},
      {"MulticastToEndedBlock", after_peer("multicast_box(SHARED, a.input_map, {0, 0}, BARRIER, 2);"), "has ended"},
      {"LoadFromNoRank", "load<4>(in_block(SHARED, 2));", "rank 2, which does not exist"},
      {"ArriveAtNoRank", "barrier_arrive(in_block(BARRIER, -1));", "which does not exist"},
      {"MulticastToNoRank", "multicast_box(SHARED, a.input_map, {0, 0}, BARRIER, 4);", "rank 2, which does not exist"},
      {"RemoteOutOfBounds", "load<4>(in_block(SHARED, block_index()) + 4096);", "0x1400 is out of bounds"},
  };
}

// The input's map has no swizzle, and the output's one of 128 bytes.
std::vector<Fault> engine_faults() {
  const auto wgmma = [](const std::string& descriptor) {
    return "float c[4] = {}; u32 r[4] = {}; warpgroup_mma<WgmmaForm{8, Type::fp16}>(c, r, " + descriptor + ", true);";
  };
  return {
      {"BoxMisaligned", "INIT load_box(SHARED + 64, a.input_map, {0, 0}, BARRIER);", "0x440 is misaligned.* 128$"},
      {"SwizzledBoxMisaligned", "store_box(a.output_map, {0, 0}, SHARED + 512);", "0x600 is misaligned.* 1024$"},
      {"BoxOutOfBounds", "INIT load_box(SHARED + 3968, a.input_map, {0, 0}, BARRIER);", "512 bytes .* out of bounds"},
      {"BoxStartMisaligned", "INIT load_box(SHARED, a.input_map, {1, 0}, BARRIER);", "x = 1 is misaligned"},
      {"BoxOfOtherRank", "INIT load_box(SHARED, a.input_map, {0, 0, 0}, BARRIER);", "3 coordinates .* rank 2"},
      {"BoxLoadFromOutside", "INIT load_box(SHARED, a.input_map, {0, 5}, BARRIER);",
       "load_box .* outside every region"},
      {"BoxStoreToOutside", "store_box(a.output_map, {0, 5}, SHARED);", "store_box .* outside every region"},
      {"BoxStoreToInput", "store_box(a.input_map, {0, 0}, SHARED);", "store_box .* not writable"},
      {"BoxStoreAtNegativeRow", "store_box(a.output_map, {0, -1}, SHARED);", "at .0, -1.: .* negative coordinate"},
      {"NoTensorMap", "store_box(TensorMap{}, {0, 0}, SHARED);", "not made by"},
      {"StoreNotWaitedFor", "ONLY(1, 2) { store_box(a.output_map, {0, 0}, SHARED); commit_box_stores(); }",
       "block 1, thread 2: ends without waiting for its store_box from shared address 0x400"},
      {"StoreNotCommitted", "store_box(a.output_map, {0, 0}, SHARED); wait_box_stores<0>();", "ends without waiting"},
      {.name = "LoadNotWaitedFor",
       .body = "ONLY(1, 0) { INIT load_box(SHARED, a.input_map, {0, 0}, BARRIER); }",
       .message = "block 1, .* unfinished TMA load to shared address 0x400",
       .only_late = true},
      {"PartOfAWarpgroup", "warpgroup_fence();", "needs a whole warpgroup"},
      {"WgmmaOutOfBounds", wgmma("8ULL << 16 | 0x138"), "wgmma's read .* 0x1400 is out of bounds", 128},
      {"MnMajorWgmmaOutOfBounds",
       "float c[4] = {}; u32 r[4] = {};"
       "warpgroup_mma<WgmmaForm{.n = 8, .b_mn_major = true}>(c, r, 1ULL << 62 | 0x100ULL << 32 | 0x40, true);",
       "wgmma's read .* 0x1400 is out of bounds", 128},
      {"WgmmaDescriptorsDiffer", wgmma("0x40ULL + lane()"), "lanes 0 and 1 give warpgroup_mma different", 128},
      {"UndefinedMetadata",
       "float c[4] = {}; u32 r[4] = {}; warp_sparse_mma<Type::fp16, 1>(c, r, r, lane() == 6 ? 0x44444a44 : "
       "0x44444444);",
       "nibble 2 of lane 6's sparse metadata 0x44444a44 is undefined"},
      {"UnorderedMetadata",
       "float c[4] = {}; warpgroup_mma<WgmmaForm{.a = Type::fp8, .sparse = true}>(c, 0x40ULL, 0x40, true, 0x14444444);",
       "nibble 7 of lane 0's sparse metadata 0x14444444 is out of order", 128},
      {"SparseWgmmaUnderANarrowSwizzle",
       "float c[4] = {}; warpgroup_mma<WgmmaForm{.a = Type::fp8, .sparse = true}>(c, 0x40ULL, 3ULL << 62 | 0x40, true, "
       "0x44444444);",
       "does not model a sparse wgmma's B under a swizzle of 32", 128},
      {"WgmmaBaseOffset", wgmma("1ULL << 49 | 0x40"), "base offset", 128},
  };
}

std::vector<Fault> sm80_faults() {
  const std::vector<std::string> calls = {"let_next_kernel_start()",
                                          "wait_for_previous_kernel()",
                                          "elect_lane()",
                                          "store_matrices<false>(SHARED, {})",
                                          "widen_fp8_pair(0)",
                                          "cluster_arrive()",
                                          "in_block(SHARED, 0)",
                                          "barrier_init(BARRIER, 1)",
                                          "barrier_arrive(BARRIER)",
                                          "fence_async_proxy()",
                                          "load_box(SHARED, a.input_map, {0, 0}, BARRIER)",
                                          "wait_box_stores<0>()",
                                          "warpgroup_commit()"};
  std::vector<Fault> faults;
  for (const std::string& call : calls) {
    const std::string name = call.substr(0, call.find_first_of("<("));
    faults.push_back({.name = name + "_on_sm80",
                      .body = call + ";",
                      .message = name + " is an sm90 instruction, but the target is sm80",
                      .arch = Arch::sm80});
  }
  return faults;
}

std::vector<Fault> all_faults() {
  std::vector<Fault> faults;
  for (const auto& some :
       {memory_faults(), overlap_faults(), barrier_faults(), cluster_faults(), engine_faults(), sm80_faults()}) {
    faults.insert(faults.end(), some.begin(), some.end());
  }
  return faults;
}

Kernels kernels() {
  Kernels all{kHelpers, {"sound"}};
  all.text += "void sound(const Arguments& a) { sync_block(a); output(a, 0, input(a, 0)); }\n";
  for (const Fault& fault : all_faults()) {
    all.text += fmt::format("void {}([[maybe_unused]] const Arguments& a) {{ {} }}\n", fault.name, fault.body);
    all.names.push_back(fault.name);
  }
  return all;
}

TensorMapSpec rows_of_128_bytes(int swizzle_bytes) {
  return {.element_bytes = 4,
          .rank = 2,
          .extents = {32, 10},
          .stride_bytes = {128},
          .box = {32, 4},
          .swizzle_bytes = swizzle_bytes};
}

Call call_of(const Fault& fault) {
  Call call{.name = fault.name,
            .blocks = 2,
            .threads = fault.threads,
            .shared_bytes = 4096,
            .overlap = fault.overlap,
            .input = Words(256),
            .output_words = 256};
  if (fault.arch == Arch::sm90) {
    call.cluster = 2;
    call.input_map = rows_of_128_bytes(0);
    call.output_map = rows_of_128_bytes(128);
  }
  return call;
}

void expect_refusal(Target& target, const Call& call, const std::string& message) {
  EXPECT_THAT([&] { execute(target, kernels(), call); }, ThrowsMessage<Error>(ContainsRegex(message)));
}

class PlantedFault : public testing::TestWithParam<Fault> {};

TEST_P(PlantedFault, IsReportedAndLeavesTheSimulatorSound) {
  const Fault& fault = GetParam();
  for (const Completion completion : {Completion::early, Completion::late}) {
    if (fault.only_late && completion == Completion::early) continue;
    Target& target = simulator(fault.arch, completion);
    {
      const Checking checking(false);
      expect_refusal(target, call_of(fault), fault.message);
    }
    // The checker may come upon a race first, but on the same line.
    const Checking checking(true);
    expect_refusal(target, call_of(fault), kernels().line_with("void " + fault.name + "(") + "($|[^0-9])");
    EXPECT_EQ(execute(target, kernels(), {.name = "sound", .threads = 128, .input = {42}}), Words{42});
  }
}

INSTANTIATE_TEST_SUITE_P(Each, PlantedFault, testing::ValuesIn(all_faults()),
                         [](const auto& instance) { return instance.param.name; });

TEST(Fault, OverlapMeansNothingOnSm80) {
  const Call call{.name = "sound", .overlap = true, .input = {42}};
  EXPECT_EQ(execute(simulator(Arch::sm80, Completion::late), kernels(), call), Words{42});
}

TEST(Fault, RowsNarrowerThanTheirSwizzleAreNotGuessedAt) {
  Call call = call_of({.name = "StoreNotCommitted", .body = "", .message = ""});
  TensorMapSpec narrow = rows_of_128_bytes(128);
  narrow.box[0] = 16;
  call.output_map = narrow;
  expect_refusal(simulator(Arch::sm90, Completion::late), call, "rows of 64 bytes under a swizzle of 128");
}

TEST(Fault, LaunchesThatTheHardwareWouldRefuse) {
  const auto expect_refused = [](Arch arch, const Launch& launch, const std::string& message) {
    const sim::Entry nothing = [](sim::Machine*, const void*) {};
    EXPECT_THAT([&] { sim::run(nothing, launch, typical_hardware(arch), Completion::late); },
                ThrowsMessage<Error>(ContainsRegex(message)));
  };
  expect_refused(Arch::sm90, {.threads = 0}, "0 threads");
  expect_refused(Arch::sm90, {.threads = 1025}, "1025 threads");
  expect_refused(Arch::sm90, {.blocks = 0, .threads = 32}, "0 blocks");
  expect_refused(Arch::sm90, {.blocks = std::int64_t{1} << 31, .threads = 32}, "2147483648 blocks");
  expect_refused(Arch::sm90, {.threads = 32, .shared_bytes = (227 * 1024) + 1}, "232449 bytes of shared memory");
  expect_refused(Arch::sm80, {.threads = 32, .shared_bytes = (163 * 1024) + 1}, "166913 bytes of shared memory");
  expect_refused(Arch::sm90, {.blocks = 9, .threads = 32, .cluster = 9}, "9 blocks in a cluster");
  expect_refused(Arch::sm80, {.blocks = 2, .threads = 32, .cluster = 2}, "2 blocks in a cluster");
  expect_refused(Arch::sm90, {.blocks = 3, .threads = 32, .cluster = 2}, "3 blocks in clusters of 2");
}

TEST(Fault, TensorMapsThatTheDriverWouldRefuse) {
  const auto expect_refused = [](const std::function<void(TensorMapSpec&)>& spoil, const std::string& message) {
    TensorMapSpec spec = rows_of_128_bytes(128);
    spoil(spec);
    EXPECT_THAT([&] { sim::make_tensor_map(spec); }, ThrowsMessage<Error>(ContainsRegex(message)));
  };
  alignas(16) const std::array<char, 16> memory{};
  expect_refused([&](auto& spec) { spec.data = &memory[8]; }, "the address is 0x");
  expect_refused([](auto& spec) { spec.rank = 0; }, "the rank is 0");
  expect_refused([](auto& spec) { spec.rank = 6; }, "the rank is 6");
  expect_refused([](auto& spec) { spec.element_bytes = 3; }, "an element has 3 bytes");
  expect_refused([](auto& spec) { spec.extents[1] = 0; }, "extent 1 is 0");
  expect_refused([](auto& spec) { spec.extents[0] = (1ULL << 32) + 1; }, "extent 0 is 4294967297");
  expect_refused([](auto& spec) { spec.stride_bytes[0] = 136; }, "stride 1 is 136");
  expect_refused([](auto& spec) { spec.stride_bytes[0] = 1ULL << 40; }, "stride 1 is 1099511627776");
  expect_refused([](auto& spec) { spec.box[1] = 0; }, "box side 1 is 0");
  expect_refused([](auto& spec) { spec.box[1] = 257; }, "box side 1 is 257");
  expect_refused([](auto& spec) { spec.box[0] = 6; }, "row has 24 bytes");
  expect_refused([](auto& spec) { spec.swizzle_bytes = 64; }, "must fit the swizzle's 64");
  expect_refused([](auto& spec) { spec.swizzle_bytes = 16; }, "the swizzle is 16");
}

}  // namespace
}  // namespace kachel::detail::test
