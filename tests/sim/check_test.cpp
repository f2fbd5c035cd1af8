// The checker: a planted fault for each kind of finding, and counts that can be worked out by hand.
#include <fmt/format.h>
#include <gmock/gmock.h>

#include "sim/check/tally.hpp"
#include "sim/own_kernel.hpp"
#include "sim/planted.hpp"

namespace kachel::detail::test {
namespace {

using Kind = sim::Finding::Kind;
using testing::ContainsRegex;

// MMA reads the first 256 bytes of shared memory.
constexpr const char* kHelpers = R"(
#define LOAD_BOX barrier_arrive_and_expect(BARRIER, 512); load_box(SHARED, a.input_map, {0, 0}, BARRIER);
#define FILL share(thread_index(), 0); fence_async_proxy(); sync_block(a); float c[8] = {}; u32 r[4] = {};
#define MMA_OF(n, sums) warpgroup_fence(); \
  warpgroup_mma<WgmmaForm{n}>(sums, r, 8ULL << 16 | SHARED.value >> 4, true); warpgroup_commit();
#define MMA MMA_OF(8, c)
)";

std::vector<Planted> races() {
  return {
      {"ReadBesideAWrite", Kind::race, "THREAD(5) share(3, 1); @ if (MENDED) sync_block(a); THREAD(70) shared(3); @",
       "^block 0, thread (5|70): (load|store) of 4 bytes at shared address 0x40c .*is by block 0, thread (5|70), at"},
      {"WriteBesideARead", Kind::race,
       "share(thread_index(), 1); sync_block(a); shared(3); @ if (MENDED) sync_block(a); THREAD(40) share(3, 2); @",
       "0x40c.*no barrier orders it"},
      {"WriteBesideOneOfManyReads", Kind::race,
       "share(thread_index(), 1); sync_block(a); if (MENDED || thread_index() != 77) shared(3); sync_block(a);"
       "if (!MENDED) THREAD(77) shared(3); @ sync_warp(); THREAD(40) share(3, 2); @",
       "thread 77"},
      {"TwoWritesOfOtherValues", Kind::race, "share(0, MENDED ? 7 : grid_thread(a)); @", "store .* with a store"},
      {"BytesOfOneWord", Kind::race,
       "THREAD(1) store<2>(SHARED + 2, {}); @ THREAD(99) store<1>(SHARED + (MENDED ? 1 : 3), {}); @", "byte 0x403"},
      {"LanesOfOneWarp", Kind::race,
       "share(thread_index(), 1); @ if (MENDED) sync_warp(); shared(thread_index() ^ 1); @", "no barrier orders it"},
      {"BarrierOfOtherWarps", Kind::race,
       "THREAD(0) share(0, 1); @ sync_threads(1 + (MENDED ? warp() % 2 : warp() / 2), 64); THREAD(64) shared(0); @",
       "thread 64"},
      {"MatricesOfAnotherWarp", Kind::race,
       "if (warp() == 1) store_matrices<false>(SHARED + 16 * lane(), {}); @ if (MENDED) sync_block(a);"
       "if (warp() == 2) load_matrices<true>(SHARED + 16 * lane()); @",
       "_matrices of 16 bytes"},
      {"OneLaneArrivesForItsWarp", Kind::race,
       "INIT(1) if (warp() == 0) share(lane(), 1); @ if (MENDED) sync_warp();"
       "if (thread_index() == 31) barrier_arrive(BARRIER); barrier_wait(BARRIER, 0); if (warp() == 1) shared(lane()); "
       "@",
       "no barrier orders it"},
      {"WriteAfterTheArrival", Kind::race,
       "INIT(1) THREAD(0) { if (MENDED) share(0, 1); barrier_arrive(BARRIER); if (!MENDED) share(0, 1); @ }"
       "THREAD(64) { barrier_wait(BARRIER, 0); shared(0); @ }",
       "thread 64"},
      {"RelaxedArrivalAfterAWrite", Kind::race,
       "share(thread_index(), 1); @ MENDED ? cluster_arrive() : cluster_arrive_relaxed(); cluster_wait();"
       "THREAD(0) load<4>(in_block(SHARED, 1)); @ SYNC_CLUSTER",
       "0x400 of block 1 .*is by block 1, thread 0"},
      {"BlockEndsUnderAVisitor", Kind::race,
       "share(thread_index(), 1); INIT(1) if (grid_thread(a) == 0 || grid_thread(a) == 2) load<4>(in_block(SHARED, "
       "1)); @"
       "if (MENDED) sync_warp();"
       "THREAD(1) barrier_arrive(in_block(BARRIER, 1)); if (block_index() == 1) barrier_wait(BARRIER, 0);",
       "block 1 may end before cluster load at its shared address 0x400|0x400 of rank 1, whose block has ended"},
      // On an H100 the cluster's barrier overtakes such an arrival, and the launch fails.
      {"BlockEndsUnderAnArrival", Kind::race,
       "INIT(1) THREAD(1) barrier_arrive(in_block(BARRIER, 1)); @ SYNC_CLUSTER "
       "if (MENDED && block_index() == 1) barrier_wait(BARRIER, 0);",
       "block 1 may end before barrier_arrive at its shared address 0xc00"},
  };
}

std::vector<Planted> copies() {
  return {
      {"CopyOfAnotherThread", Kind::unfinished,
       "copy_async<4>(SHARED + 4 * thread_index(), a.in, true); @ commit_copies(); sync_block(a); wait_copies<0>();"
       "if (MENDED) sync_block(a); shared(127 - thread_index()); @",
       "which a copy_async may still be writing"},
      {"StoreUnderACopy", Kind::unfinished,
       "THREAD(3) { copy_async<16>(SHARED, a.in, true); @ commit_copies(); if (MENDED) wait_copies<0>(); share(2, 0); "
       "@ }",
       "^block 0, thread 3: store .* writes byte 0x408"},
      {"CopyAfterItsArrival", Kind::unfinished,
       "INIT(1) THREAD(3) { if (!MENDED) arrive_after_async_loads(BARRIER); copy_async<4>(SHARED, a.in, true); @"
       "if (MENDED) arrive_after_async_loads(BARRIER); } THREAD(64) { barrier_wait(BARRIER, 0); shared(0); @ }",
       "copy_async"},
      {"StoreBeforeTheArrivalOfCopies", Kind::race,
       "INIT(1) THREAD(3) { MENDED ? copy_async<4>(SHARED, a.in, true) : share(0, 1); @ commit_copies();"
       "wait_copies<0>(); arrive_after_async_loads(BARRIER); } THREAD(64) { barrier_wait(BARRIER, 0); shared(0); @ }",
       "thread 64: load .* with a store"},
      {"BoxThatAnotherThreadWaitedFor", Kind::unfinished,
       "INIT(1) THREAD(0) { LOAD_BOX @ } sync_block(a); THREAD(64) barrier_wait(BARRIER, 0);"
       "if (MENDED) sync_block(a); THREAD(65) shared(9); @",
       "thread 65: load .* 0x424, which a load_box may still be writing"},
      {"TooFewBytesExpected", Kind::unfinished,
       "INIT(1) THREAD(0) { barrier_arrive_and_expect(BARRIER, MENDED ? 1024 : 512);"
       "load_box(SHARED, a.input_map, {0, 0}, BARRIER);\n load_box(SHARED + 512, a.input_map, {0, 0}, BARRIER); @"
       "barrier_wait(BARRIER, 0); shared(0); shared(128); @ }",
       "byte 0x600"},
      {"BlockEndsUnderABox", Kind::unfinished, "INIT(1) THREAD(0) { LOAD_BOX @ if (MENDED) barrier_wait(BARRIER, 0); }",
       "block.*end.*(load_box|TMA load).* 0x400"},
      // A block need not wait for its multicast to land in the other.
      {"BlockEndsUnderAnothersBox", Kind::unfinished,
       "INIT(1) if (thread_index() == 0) barrier_arrive_and_expect(BARRIER, 1024); SYNC_CLUSTER if (thread_index() == "
       "0) "
       "multicast_box(SHARED + 512 * block_index(), a.input_map, {0, 0}, BARRIER, 3); @ if (!MENDED) { SYNC_CLUSTER }"
       "if (MENDED || block_index() == 0) barrier_wait(BARRIER, 0);",
       "block 1.* end.*(multicast_box|TMA load)"},
      {"CopyOverAStageInUse", Kind::early_overwrite,
       "share(thread_index(), 1); sync_block(a); if (lane() == 9 || lane() == 11) shared(1); @"
       "if (MENDED) sync_block(a); THREAD(10) copy_async<16>(SHARED, a.in, true); @",
       "^block 0, thread 10: copy_async .* writes byte 0x404, which a load may still be reading"},
      {"StoreUnderAWgmma", Kind::early_overwrite,
       "FILL MMA @ sync_block(a); warpgroup_wait<0>(); if (MENDED) sync_block(a); THREAD(100) share(5, 1); @",
       "thread 100: store .* writes byte 0x414, which a warpgroup_mma may still be reading"},
      {"StoreUnderABoxStore", Kind::early_overwrite,
       "FILL THREAD(0) { store_box(a.output_map, {0, 0}, SHARED); @ commit_box_stores();"
       "MENDED ? wait_box_stores<0>() : wait_box_stores<1>(); share(127, 1); @ wait_box_stores<0>(); }",
       "byte 0x5fc, which a store_box may still be reading"},
  };
}

std::vector<Planted> fences() {
  const std::string operands = "float c[4] = {}; u32 r[4] = {};";
  return {
      {"NoFenceBeforeWgmma", Kind::missing_fence,
       "share(thread_index(), 0); @ if (MENDED || thread_index() != 41) fence_async_proxy(); sync_block(a);" +
           operands + "MMA @ warpgroup_wait<0>();",
       "warpgroup_mma .* reads byte 0x4a4 with no proxy fence.*is by block ., thread 41"},
      {"FenceBeforeTheStore", Kind::missing_fence,
       "fence_async_proxy(); share(thread_index(), 0); @ sync_block(a); THREAD(0) { if (MENDED) fence_async_proxy();"
       "store_box(a.output_map, {0, 0}, SHARED); @ commit_box_stores(); wait_box_stores<0>(); }",
       "store_box .* no proxy fence"},
      {"FenceBeforeTheCopyHasLanded", Kind::missing_fence,
       "copy_async<4>(SHARED + 4 * thread_index(), a.in, true); @ commit_copies(); fence_async_proxy();"
       "wait_copies<0>(); if (MENDED) fence_async_proxy(); sync_block(a);" +
           operands + "MMA @ warpgroup_wait<0>();",
       "since a copy_async wrote it"},
      {"NoFenceAfterTheArrivalOfCopies", Kind::missing_fence,
       "INIT(128) copy_async<4>(SHARED + 4 * thread_index(), a.in, true); @ fence_async_proxy();"
       "arrive_after_async_loads(BARRIER); barrier_wait(BARRIER, 0); if (MENDED) fence_async_proxy();" +
           operands + "MMA @ warpgroup_wait<0>();",
       "since a copy_async wrote it"},
      {"BoxOverStores", Kind::missing_fence,
       "share(thread_index(), 0); @ if (MENDED) fence_async_proxy(); INIT(1) THREAD(0) { LOAD_BOX @"
       "barrier_wait(BARRIER, 0); }",
       "load_box .* writes byte 0x40. with no proxy fence"},
      {"MbarrierNotFenced", Kind::missing_fence,
       "THREAD(0) { barrier_init(BARRIER, 1); @ if (MENDED) fence_barrier_init(); LOAD_BOX @ barrier_wait(BARRIER, 0); "
       "}",
       "load_box uses shared address 0xc00 with no fence since a barrier_init"},
  };
}

std::vector<Planted> registers() {
  return {
      {"SumsStoredEarly", Kind::unfinished,
       "FILL MMA @ if (MENDED) warpgroup_wait<0>(); const float sum = -(c[2] * 3 + 1); warpgroup_wait<0>();"
       "output(a, grid_thread(a), bit_cast<u32>(sum)); @",
       "store takes a value that was read from sums before the wait"},
      {"SumsRoundedUnderTheNextWgmma", Kind::unfinished,
       "FILL MMA\n MMA_OF(8, MENDED ? c + 4 : c) @ warpgroup_wait<1>(); round_to_pair<Type::bf16>(0, c[0]); @"
       "warpgroup_wait<0>();",
       "round_to_pair takes a value"},
      {"SumsOverwritten", Kind::unfinished, "FILL MMA @ THREAD(6) c[MENDED ? 4 : 3] = 0; warpgroup_wait<0>(); @",
       "^block 0, thread 6: warpgroup_wait comes too late: sum 3 was overwritten"},
      {"SumsScaled", Kind::unfinished, "FILL MMA @ c[MENDED ? 4 : 1] *= 0.5F; warpgroup_wait<0>(); @",
       "sum 1 was overwritten"},
      {"SumsOfAnotherShape", Kind::unfinished,
       "FILL MMA @ if (MENDED) warpgroup_wait<0>(); MMA_OF(16, c) @ warpgroup_wait<0>();", "another shape"},
      {"OperandOverwritten", Kind::unfinished,
       "FILL MMA @ if (MENDED) warpgroup_wait<0>(); THREAD(37) r[2] = 1; warpgroup_wait<0>(); @",
       "^block 0, thread 37: .* an operand's registers were overwritten"},
      {"WgmmaNotWaitedFor", Kind::unfinished, "FILL MMA @ if (MENDED) warpgroup_wait<0>();",
       "ends without waiting for its warpgroup_mma"},
  };
}

std::vector<Planted> others() {
  return {
      {"HalfAWordUnwritten", Kind::unwritten,
       "THREAD(130) { store<2>(SHARED + 8, {}); if (MENDED) store<2>(SHARED + 10, {}); shared(2); @ }",
       "^block 1, thread 2: load of 4 bytes at shared address 0x408 reads byte 0x40a, which nothing has written"},
      {"WgmmaOfUnwrittenRows", Kind::unwritten,
       "if (MENDED || thread_index() < 60) share(thread_index(), 0); fence_async_proxy(); sync_block(a);"
       "float c[4] = {}; u32 r[4] = {}; MMA @ warpgroup_wait<0>();",
       "byte 0x4f0"},
      {"SharedOutOfBounds", Kind::out_of_bounds, "THREAD(7) share(MENDED ? 1023 : 1024, 0); @", "thread 7: .* 0x1400"},
      {"GlobalOutOfBounds", Kind::out_of_bounds, "THREAD(7) input(a, MENDED ? 255 : 256); @", "thread 7: .* 0x"},
      {"Misaligned", Kind::misaligned, "THREAD(7) store<8>(SHARED + (MENDED ? 8 : 4), {}); @", "thread 7: .* 0x404"},
      {"Deadlock", Kind::deadlock,
       "INIT(1) if (MENDED && thread_index() == 0) barrier_arrive(BARRIER); if (warp() == 0) barrier_wait(BARRIER, 0); "
       "@"
       "sync_block(a); @",
       "warp 0, threads 0 to 31: barrier_wait at the mbarrier at shared address 0xc00.*warp 3, .*sync_threads"},
      {"Misuse", Kind::misuse, "sync_threads(MENDED ? 15 : 16, 128); @", "barrier 16"},
  };
}

std::vector<Planted> all_planted() {
  std::vector<Planted> all;
  for (const auto& some : {races(), copies(), fences(), registers(), others()}) {
    all.insert(all.end(), some.begin(), some.end());
  }
  return all;
}

class PlantedFinding : public testing::TestWithParam<Planted> {};

TEST_P(PlantedFinding, NamesItsLinesUnderBothCompletionsAndIsGoneWhenMended) {
  expect_found(planted_kernels(kHelpers, all_planted()), GetParam());
}

INSTANTIATE_TEST_SUITE_P(Each, PlantedFinding, testing::ValuesIn(all_planted()),
                         [](const auto& instance) { return instance.param.name; });

TEST(Checker, FindsTheAuthorsLinesInAKernelThatIsPartOfTheProgram) {
  const Checking checking(true);
  const OwnKernel kernel = own_kernel();
  const auto launch = [&](bool with_barrier) {
    sim::run(kernel.entry, {.threads = 64, .shared_bytes = 256, .arguments = &with_barrier},
             typical_hardware(Arch::sm90), Completion::late);
  };
  launch(true);
  const auto at_line = [](int line) { return ContainsRegex(fmt::format("at [^ ]*own_kernel.cpp:{}($|\n)", line)); };
  EXPECT_THAT([&] { launch(false); },
              testing::ThrowsMessage<sim::Finding>(AllOf(at_line(kernel.store_line), at_line(kernel.load_line))));
}

// For blocks of one warp.
constexpr const char* kCounted = R"(
void accesses(const Arguments& a) {
  for (int i = 0; i < 8; ++i) store<16>(shared_memory() + 512 * i + 16 * lane(), {}); // wide
  sync_warp();
  load<4>(shared_memory() + 4 * lane()); // words in a row
  load<4>(shared_memory() + 128 * lane()); // one bank
  load<4>(shared_memory() + 8 * lane()); // every other bank
  load<4>(shared_memory() + 4 * (lane() / 16)); // broadcast
  load<2>(shared_memory() + 2 * lane()); // halves
  load<8>(shared_memory() + 16 * lane()); // gaps between pairs
  if (lane() < 3) load<4>(shared_memory() + 128 * lane()); // three lanes
  load_matrices<false>(shared_memory() + 128 * lane()); // plain rows
  load_matrices<false>(shared_memory() + 128 * lane() + 16 * (lane() % 8)); // swizzled rows
  sync_warp();
  load<4>(a.in + 4 * lane(), true); // coalesced
  load<4>(a.in + 4 + 4 * lane(), true); // off by a word
  load<4>(a.in + 32 * lane(), true); // strided
  for (int i = 0; i < 2; ++i) store<4>(a.out + 4 * lane(), {}, lane() / 16 == i); // by halves
  copy_async<16>(shared_memory() + 32 * lane(), a.in + 16 * lane(), true); // copy
  commit_copies();
  wait_copies<0>();
  fence_async_proxy();
  sync_warp();
  if (grid_thread(a) != 0) return;
  store_box(a.output_map, {0, 6}, shared_memory()); // half a box
  commit_box_stores();
  wait_box_stores<0>();
}
)";

TEST(Checker, CountsBankConflictsAndSectorsForEachLine) {
  const Kernels kernels{kCounted, {"accesses"}};
  Call call = planted_call("accesses", 0);
  call.threads = 32;
  call.cluster = 1;
  const std::vector<std::pair<std::string, sim::Counts>> of_one_block = {
      {"wide", {8, 0}},
      {"words in a row", {1, 0}},
      {"one bank", {1, 31}},
      {"every other bank", {1, 1}},
      {"broadcast", {1, 0}},
      {"halves", {1, 0}},
      {"gaps between pairs", {1, 2}},
      {"three lanes", {1, 2}},
      {"plain rows", {1, 28}},
      {"swizzled rows", {1, 0}},
      {"coalesced", {0, 0, 1, 4, 4}},
      {"off by a word", {0, 0, 1, 5, 4}},
      {"strided", {0, 0, 1, 32, 4}},
      {"by halves", {0, 0, 2, 4, 4}},
      {"copy", {1, 4, 1, 16, 16}},
  };
  std::map<std::string, std::string> expected = {
      {kernels.line_with("// half a box"), to_string(sim::Counts{0, 0, 1, 8, 8})}};
  for (auto [comment, counts] : of_one_block) {
    expected[kernels.line_with("// " + comment + "\n")] = to_string(counts += sim::Counts(counts));
  }
  for (const Completion completion : {Completion::early, Completion::late}) {
    sim::Tally tally;
    execute(simulator(Arch::sm90, completion), kernels, call);
    std::map<std::string, std::string> counted;
    for (const auto& [line, counts] : tally.lines()) counted[line.text()] = to_string(counts);
    EXPECT_EQ(counted, expected);
  }
}

}  // namespace
}  // namespace kachel::detail::test
