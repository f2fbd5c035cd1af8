// The checker on what threads share besides shared memory: global memory, barrier ids and a block's registers.
#include <gtest/gtest.h>

#include "sim/planted.hpp"

namespace kachel::detail::test {
namespace {

using Kind = sim::Finding::Kind;

// Launch bounds of 384 threads give each 168 registers.
constexpr const char* kHelpers = R"(
u32 read_back(const Arguments& a, int word) { return load<4>(a.out + 4 * word, true).words[0]; }
void lower(const Arguments& a) { atomic_min(reinterpret_cast<u64*>(a.out), grid_thread(a)); }
int group() { return warp() / 4; }
#define FILL_BOX share(thread_index(), 1000 * block_index() + lane()); fence_async_proxy(); sync_block(a);
#define STORE_BOX(row) store_box(a.output_map, {0, row}, SHARED); commit_box_stores(); wait_box_stores<0>();
void last_block(const Arguments& a) { if (thread_index() == 0) output(a, 0, block_index()); }
)";

std::vector<Planted> between_blocks() {
  return {
      {"BlocksWriteOneWord", Kind::race, "if (thread_index() == 9) output(a, 0, MENDED ? 5 : block_index()); @",
       "thread 9: store of 4 bytes at global .* which a store of another block writes.*is by block [01], at", 128, 1},
      {"BlocksWriteOneByte", Kind::race,
       "THREAD(0) store<2>(a.out + 2, {}, true); @ THREAD(128) store<1>(a.out + (MENDED ? 1 : 3), {}, true); @",
       "writes byte 0x[0-9a-f]*3, which", 128, 1},
      {"ABlockReadsAnothersWord", Kind::race,
       "THREAD(0) output(a, 1, 7); @ read_back(a, 2); THREAD(200) read_back(a, MENDED ? 0 : 1); @", "another block",
       128, 1},
      {"ABlockCopiesAnothersWord", Kind::race,
       "THREAD(0) output(a, MENDED ? 4 : 3, 7); @ THREAD(200) copy_async<16>(SHARED, a.out, true); @", "copy_async",
       128, 1},
      {"BoxesOverlap", Kind::race,
       "FILL_BOX if (thread_index() == 0) { STORE_BOX((MENDED ? 4 : 3) * block_index()) @ }",
       "store_box .* which a store_box of another block writes", 128, 1},
      {"AReadBesideAtomicsOfOtherBlocks", Kind::race,
       "if (block_index() == 0 || MENDED) lower(a); @ THREAD(128) read_back(a, MENDED ? 2 : 1); @", "atomic_min", 128,
       1},
      {"TheClusterBarrierIsForSharedMemory", Kind::race,
       "THREAD(0) output(a, 0, 7); @ THREAD(128) read_back(a, 1); SYNC_CLUSTER THREAD(0) output(a, 1, 7);"
       "THREAD(128) read_back(a, MENDED ? 2 : 0); @",
       "no barrier for global memory orders it"},
  };
}

std::vector<Planted> within_a_block() {
  return {
      {"WarpsShareAGlobalWord", Kind::race,
       "THREAD(0) output(a, 0, 7); @ if (MENDED) sync_block(a); THREAD(32) read_back(a, 0); @",
       "global address .* no barrier orders it"},
      {"LanesShareAGlobalWord", Kind::race,
       "THREAD(0) read_back(a, 0); @ if (MENDED) sync_warp(); THREAD(1) output(a, 0, 7); @", "no barrier orders it"},
      {"AnMbarrierOrdersGlobalMemory", Kind::race,
       "INIT(1) THREAD(0) { output(a, 0, 7); @ MENDED ? barrier_arrive(BARRIER) : void(); }"
       "THREAD(1) if (!MENDED) barrier_arrive(BARRIER); THREAD(64) { barrier_wait(BARRIER, 0); read_back(a, 0); @ }",
       "no barrier orders it"},
      {"OnlyTheClusterBarrierWithinABlock", Kind::race,
       "THREAD(0) output(a, 0, 7); @ if (MENDED) sync_shared(0, 128); SYNC_CLUSTER THREAD(64) read_back(a, 0); @",
       "no barrier for global memory"},
      {"AStoreBesideAtomics", Kind::race,
       "THREAD(70) output(a, 0, 7); @ if (MENDED) sync_block(a); if (block_index() == 0) lower(a); @", "atomic_min"},
      {"ALoadBesideAtomics", Kind::race,
       "if (block_index() == 0) { MENDED ? load_stale(a.out) : read_back(a, 0); @ lower(a); @ }", "atomic_min"},
      {"ASourceOverwrittenUnderItsCopy", Kind::early_overwrite,
       "THREAD(0) { copy_async<4>(SHARED, a.out, true); @ commit_copies(); if (MENDED) wait_copies<0>(); output(a, 0, "
       "7); "
       "@ }",
       "global .* which a copy_async may still be reading"},
      {"AReadOfAStoredBox", Kind::unfinished,
       "FILL_BOX THREAD(0) { STORE_BOX(0) @ read_back(a, MENDED ? 128 : 127); @ }",
       "which a store_box may still be writing"},
      {"BoxesOverlapWithOtherValues", Kind::unfinished,
       "FILL_BOX THREAD(0) { STORE_BOX(0) @ share(37, MENDED ? 5 : 6); fence_async_proxy(); STORE_BOX(2) @ }",
       "store_box of 16 bytes .* which a store_box may still be writing"},
      {"ABoxOfStoredWords", Kind::missing_fence,
       "INIT(1) THREAD(0) { output(a, MENDED ? 128 : 127, 7); @ fence_async_proxy();"
       "barrier_arrive_and_expect(BARRIER, 512); load_box(SHARED, a.output_map, {0, 0}, BARRIER); @"
       "barrier_wait(BARRIER, 0); }",
       "no proxy fence for global memory"},
  };
}

std::vector<Planted> barrier_ids() {
  const std::string shared_id = "may be counted with an earlier use of that barrier";
  return {
      {"GroupsShareAnId", Kind::race, "sync_threads(MENDED ? 1 + group() : 1, 128); @", "barrier 1 " + shared_id, 256},
      {"AnIdHandedOnWithoutABarrier", Kind::race,
       "if (group() == 0) sync_threads(1, 128); @ if (MENDED) sync_block(a); if (warp() >= 6) sync_threads(1, 64); @",
       shared_id, 256},
      // Ping-pong, in which group 0 hands on its next turn before it has got it.
      {"ATurnPassedTooSoon", Kind::race,
       "for (int i = 0; i < 3; ++i) if (group() == 0) { pass_threads(8, 256); @ if (MENDED) sync_threads(9, 256); }"
       "else { sync_threads(8, 256); if (MENDED) pass_threads(9, 256); }",
       "barrier 8 " + shared_id, 256},
  };
}

std::vector<Planted> register_splits() {
  return {
      {"MoreThanTheBlockHas", Kind::deadlock,
       "if (group() == 0) shrink_registers<24>(); else MENDED ? grow_registers<240>() : grow_registers<248>(); @",
       "grow_registers<248>, for 80 more .* started with 168 each, and have 16 to spare", 384},
      // 2 * 232 + 48 would fit an SM, but not what the block was given.
      {"MoreThanTheBlockStartedWith", Kind::deadlock,
       "if (group() == 0) MENDED ? shrink_registers<40>() : shrink_registers<48>(); else grow_registers<232>(); @",
       "grow_registers<232>", 384},
      {"GrowthBeforeTheRelease", Kind::deadlock,
       "if (group() == 1 && !MENDED) grow_registers<176>(); @ sync_block(a); @ if (group() == 0) "
       "shrink_registers<160>();"
       "if (group() == 1 && MENDED) grow_registers<176>();",
       "grow_registers<176>", 384},
      {"ShrinkToMore", Kind::misuse, "MENDED ? shrink_registers<168>() : shrink_registers<176>(); @",
       "shrink_registers<176> in a warp that has 168", 384},
      {"GrowToFewer", Kind::misuse,
       "if (group() == 0) MENDED ? grow_registers<168>() : grow_registers<160>(); if (group() == 1) "
       "shrink_registers<168>(); @",
       "grow_registers<160> in a warp that has 168", 384},
      {"WarpsOfAGroupDisagree", Kind::misuse,
       "MENDED || warp() != 2 ? shrink_registers<40>() : shrink_registers<48>(); @", "another warp of its warpgroup"},
      {"AWarpLeavesItOut", Kind::misuse, "if (MENDED || warp() != 2) shrink_registers<40>();",
       "warp 2 has left out its warpgroup's shrink_registers<40>"},
      {"TwoChangesWithNoBarrier", Kind::race,
       "shrink_registers<40>(); @ if (MENDED) sync_block(a); grow_registers<168>(); @", "with no barrier between"},
  };
}

std::vector<Planted> all_planted() {
  std::vector<Planted> all;
  for (const auto& some : {between_blocks(), within_a_block(), barrier_ids(), register_splits()}) {
    all.insert(all.end(), some.begin(), some.end());
  }
  return all;
}

Kernels kernels() {
  Kernels all = planted_kernels(kHelpers, all_planted());
  all.names.emplace_back("last_block");
  return all;
}

class PlantedDisorder : public testing::TestWithParam<Planted> {};

TEST_P(PlantedDisorder, IsFoundAndGoneWhenMended) { expect_found(kernels(), GetParam()); }

INSTANTIATE_TEST_SUITE_P(Each, PlantedDisorder, testing::ValuesIn(all_planted()),
                         [](const auto& instance) { return instance.param.name; });

TEST(Order, BlocksAscendWhenEarlyAndDescendWhenLate) {
  const Checking checking(false);
  const Call call{.name = "last_block", .blocks = 6, .cluster = 2};
  EXPECT_EQ(execute(simulator(Arch::sm90, Completion::early), kernels(), call), Words{5});
  EXPECT_EQ(execute(simulator(Arch::sm90, Completion::late), kernels(), call), Words{0});
}

TEST(Order, OnAmdOnlySyncThreadsOrdersGlobalMemory) {
  const Kernels amd{R"(
void exchange(const Arguments& a) {
  if (thread_index() == 0) output(a, 0, 7);
  if (a.option[0] != 0) sync_threads(0, 128);
  sync_shared(0, 128);
  if (thread_index() == 64) load<4>(a.out, true);
})",
                    {"exchange"}};
  const Checking checking(true);
  Target& target = simulator(Arch::gfx942, Completion::late);
  EXPECT_EQ(execute(target, amd, {.name = "exchange", .threads = 128, .options = {1}}), Words{7});
  EXPECT_THROW(execute(target, amd, {.name = "exchange", .threads = 128}), sim::Finding);
}

}  // namespace
}  // namespace kachel::detail::test
