// Kernels with a planted race, which option 0 switches on. It must spoil the answer under some completion and be a
// finding under both, and its absence must do neither.
#include <gtest/gtest.h>

#include <bit>

#include "sim/harness.hpp"
#include "sim/pipeline.hpp"

namespace kachel::detail::test {
namespace {

// Unless said otherwise, each kernel copies 32 words from the input to the output.
constexpr const char* kText = R"(
KACHEL_DEVICE bool mended(const Arguments& a) { return a.option[0] == 0; }
KACHEL_DEVICE SharedAddress barrier() { return shared_memory() + 1024; }
KACHEL_DEVICE void copy_word(const Arguments& a, int to, int from) {
  copy_async<4>(shared_memory() + 4 * to, a.in + 4 * from, true);
}

// Options 1 and 2 are the warps that write and read.
KACHEL_DEVICE void no_block_barrier(const Arguments& a) {
  sync_block(a);
  if (warp() == a.option[1]) share(lane(), input(a, lane()));
  if (mended(a)) sync_block(a);
  if (warp() == a.option[2]) output(a, lane(), shared(lane()));
}

KACHEL_DEVICE void no_warp_barrier(const Arguments& a) {
  if (lane() == a.option[1]) for (int i = 0; i < 32; ++i) share(i, input(a, i));
  if (mended(a)) sync_warp();
  if (lane() == a.option[2]) for (int i = 0; i < 32; ++i) output(a, i, shared(i));
}

KACHEL_DEVICE void copy_wait_too_lax(const Arguments& a) {
  copy_word(a, lane(), lane());
  commit_copies();
  copy_word(a, 32 + lane(), 0);
  commit_copies();
  mended(a) ? wait_copies<1>() : wait_copies<2>();
  output(a, lane(), shared(lane()));
}

KACHEL_DEVICE void copy_not_committed(const Arguments& a) {
  copy_word(a, lane(), lane());
  if (mended(a)) commit_copies();
  wait_copies<0>();
  output(a, lane(), shared(lane()));
}

KACHEL_DEVICE void copy_over_unread_stage(const Arguments& a) {
  share(lane(), input(a, lane()));
  if (!mended(a)) copy_word(a, lane(), 0);
  output(a, lane(), shared(lane()));
  if (mended(a)) copy_word(a, lane(), 0);
  commit_copies();
  wait_copies<0>();
}

KACHEL_DEVICE void start_box(const Arguments& a, int row) {
  barrier_arrive_and_expect(barrier(), 128);
  load_box(shared_memory(), a.input_map, {0, row}, barrier());
}

KACHEL_DEVICE void box_read_before_wait(const Arguments& a) {
  if (lane() == 0) barrier_init(barrier(), 1);
  fence_barrier_init();
  if (lane() == 0) start_box(a, 0);
  sync_block(a);
  if (mended(a)) barrier_wait(barrier(), 0);
  output(a, lane(), shared(lane()));
  barrier_wait(barrier(), 0);
}

// Option 1 is the producer's warp.
KACHEL_DEVICE void released_before_read(const Arguments& a) {
  const SharedAddress empty = barrier() + 8;
  if (thread_index() == 0) barrier_init(barrier(), 1);
  if (thread_index() == 0) barrier_init(empty, 32);
  fence_barrier_init();
  sync_block(a);
  if (warp() != a.option[1]) {
    barrier_wait(barrier(), 0);
    if (!mended(a)) barrier_arrive(empty);
    output(a, lane(), shared(lane()));
    if (mended(a)) barrier_arrive(empty);
  } else if (elect_lane()) {
    start_box(a, 0);
    barrier_wait(empty, 0);
    start_box(a, 1);
    barrier_wait(barrier(), 1);
  }
}

// Option 1 is the thread that stores.
KACHEL_DEVICE void overwritten_while_stored(const Arguments& a) {
  input_to_shared(a, 32);
  fence_async_proxy();
  sync_block(a);
  if (thread_index() == a.option[1]) {
    store_box(a.output_map, {0, 0}, shared_memory());
    commit_box_stores();
  }
  sync_block(a);
  if (thread_index() == a.option[1]) wait_box_stores<0>();
  if (mended(a)) sync_block(a);
  if (thread_index() == 32) share(0, 0);
}

// Multiplies ones by ones, so every sum is 16.
KACHEL_DEVICE void sums_read_before_wait(const Arguments& a) {
  constexpr u32 kOnes = 0x3f803f80;
  share(thread_index(), kOnes);
  fence_async_proxy();
  sync_block(a);
  u32 rows[4] = {kOnes, kOnes, kOnes, kOnes};
  float c[4] = {};
  warpgroup_fence();
  warpgroup_mma<WgmmaForm{8, Type::bf16}>(c, rows, 8ULL << 16 | shared_memory().value >> 4, true);
  warpgroup_commit();
  mended(a) ? warpgroup_wait<0>() : warpgroup_wait<1>();
  output(a, thread_index(), bit_cast<u32>(c[0]));
  warpgroup_wait<0>();
}

// Each block leaves something that the next must not find.
KACHEL_DEVICE void never_written(const Arguments& a) {
  if (mended(a)) share(lane(), input(a, lane()));
  output(a, lane(), shared(lane()));
  share(lane(), input(a, lane()));
}
)";

using Kind = sim::Finding::Kind;

struct Spoils {
  bool early = false;
  bool late = false;
};

constexpr Spoils kEarly{.early = true};
constexpr Spoils kLate{.late = true};
constexpr Spoils kBoth{.early = true, .late = true};

void expect_spoiled(const Kernels& kernels, Call call, const Words& expected, Spoils spoils, Kind kind) {
  SCOPED_TRACE(call.name + " with options " + testing::PrintToString(call.options));
  call.output_words = expected.size();
  const auto is_right = [&](Completion completion, bool planted) {
    const Checking checking(!planted);
    call.options[0] = planted ? 1 : 0;
    return execute(simulator(Arch::sm90, completion), kernels, call) == expected;
  };
  EXPECT_TRUE(is_right(Completion::early, false));
  EXPECT_TRUE(is_right(Completion::late, false));
  EXPECT_EQ(is_right(Completion::early, true), !spoils.early);
  EXPECT_EQ(is_right(Completion::late, true), !spoils.late);
  for (const Completion completion : {Completion::early, Completion::late}) {
    const auto finding = finding_of(kernels, call, completion);
    ASSERT_TRUE(finding);
    // Where the copy comes first, the same two accesses are a read of what it has not finished.
    const bool seen_from_the_read = kind == Kind::early_overwrite && finding->kind() == Kind::unfinished;
    EXPECT_TRUE(finding->kind() == kind || seen_from_the_read) << finding->what();
  }
}

Kernels kernels() {
  return {kText,
          {"no_block_barrier", "no_warp_barrier", "copy_wait_too_lax", "copy_not_committed", "copy_over_unread_stage",
           "box_read_before_wait", "released_before_read", "overwritten_while_stored", "sums_read_before_wait",
           "never_written"}};
}

void expect_copy_spoiled(Call call, Spoils spoils, Kind kind) {
  const TensorMapSpec row{.element_bytes = 4, .rank = 2, .extents = {32, 1}, .stride_bytes = {128}, .box = {32, 1}};
  call.shared_bytes = 1040;
  call.input = random_words(32);
  call.input_map = row;
  call.output_map = row;
  expect_spoiled(kernels(), call, call.input, spoils, kind);
}

TEST(Race, AMissingBarrierShowsBetweenAnyTwoWarps) {
  for (int writer = 0; writer < 4; ++writer) {
    for (int reader = 0; reader < 4; ++reader) {
      if (reader == writer) continue;
      expect_copy_spoiled({.name = "no_block_barrier", .threads = 128, .options = {0, writer, reader}},
                          reader < writer ? kEarly : kLate, Kind::race);
    }
  }
}

TEST(Race, AMissingBarrierShowsBetweenLanes) {
  expect_copy_spoiled({.name = "no_warp_barrier", .options = {0, 20, 3}}, kEarly, Kind::race);
  expect_copy_spoiled({.name = "no_warp_barrier", .options = {0, 3, 20}}, kLate, Kind::race);
}

TEST(Race, AWaitThatLeavesOneCopyTooMany) {
  expect_copy_spoiled({.name = "copy_wait_too_lax"}, kLate, Kind::unfinished);
}

TEST(Race, ACopyThatWasNeverCommitted) { expect_copy_spoiled({.name = "copy_not_committed"}, kLate, Kind::unfinished); }

TEST(Race, ACopyOverAStageThatIsStillToBeRead) {
  expect_copy_spoiled({.name = "copy_over_unread_stage"}, kBoth, Kind::unfinished);
}

TEST(Race, ABoxReadBeforeItsBarrier) { expect_copy_spoiled({.name = "box_read_before_wait"}, kLate, Kind::unfinished); }

TEST(Race, AStageReleasedBeforeItIsRead) {
  for (const int producer : {0, 1}) {
    expect_copy_spoiled({.name = "released_before_read", .threads = 64, .options = {0, producer}}, kEarly,
                        Kind::early_overwrite);
  }
}

TEST(Race, ATileOverwrittenWhileTmaStoresIt) {
  for (const int storer : {0, 33, 95}) {
    expect_copy_spoiled({.name = "overwritten_while_stored", .threads = 96, .options = {0, storer}}, kLate,
                        Kind::early_overwrite);
  }
}

TEST(Race, SumsReadBeforeTheirWait) {
  expect_spoiled(kernels(), {.name = "sums_read_before_wait", .threads = 128, .shared_bytes = 512},
                 Words(128, std::bit_cast<u32>(16.0F)), kLate, Kind::unfinished);
}

TEST(Race, AStageReleasedBeforeItsWgmmaHasEnded) {
  const Pipeline pipeline = make_pipeline();
  expect_spoiled(pipeline.kernels, pipeline.call, pipeline.expected, kLate, Kind::early_overwrite);
}

TEST(Race, SharedMemoryThatNothingWrote) {
  expect_copy_spoiled({.name = "never_written", .blocks = 2}, kBoth, Kind::unwritten);
}

}  // namespace
}  // namespace kachel::detail::test
