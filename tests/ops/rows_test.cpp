// The row-wise operators' results. Lengths are chosen so that many cases share a kernel.
#include "row_check.hpp"

namespace kachel::detail::test {
namespace {

constexpr Placement kSlice{.offset = 16, .row_gap = 16};
constexpr Placement kOffByOne{.offset = 1};
constexpr Placement kAwkward{.offset = 3, .row_gap = 1, .spacing = 2, .backwards = true};

/// For variants of what has run everywhere: one simulator and any GPU, unless all are asked for.
std::vector<Target*> some_targets() { return test_all() ? all_targets() : main_targets(); }

/// Each operator in its usual form.
RowCase usual(RowOp op, std::int64_t cols, Type x = Type::bf16) {
  RowCase c{.op = op, .cols = cols, .x = x};
  if (op >= RowOp::layer_norm) c.weight = x;
  if (op == RowOp::layer_norm) c.bias = x;
  if (op == RowOp::topk_softmax) c.k = std::min<std::int64_t>(cols, 3);
  return c;
}

RowCase placed(RowCase c, Placement from, Placement to) {
  c.from = from;
  c.to = to;
  return c;
}

RowCase with_rows(RowCase c, std::int64_t rows) {
  c.rows = rows;
  return c;
}

class EachOperator : public testing::TestWithParam<RowOp> {};

TEST_P(EachOperator, InAWarpABlockAndACluster) {
  for (const int cols : {520, 1024, 1032, 5120}) check_rows(all_targets(), placed(usual(GetParam(), cols), kSlice, {}));
  check_rows(some_targets(), with_rows(placed(usual(GetParam(), 16392), {}, kSlice), 3));
}

/// A seeded one of AMD's simulators. With KACHEL_TEST_ALL every other test here runs on all three.
std::vector<Target*> one_amd_target(u32 seed) {
  const std::vector<Target*> all = amd_targets();
  if (all.empty()) return {};
  return {all[seed % all.size()]};
}

TEST_P(EachOperator, InAWaveAndABlockOfAmd) {
  const auto target = one_amd_target(static_cast<u32>(GetParam()));
  if (target.empty()) GTEST_SKIP() << "no test target is AMD's";
  for (const int cols : {1032, 5120}) check_rows(target, placed(usual(GetParam(), cols), kSlice, {}));
}

TEST(Rows, OfEachKindOnAmd) {
  if (amd_targets().empty()) GTEST_SKIP() << "no test target is AMD's";
  check_rows(one_amd_target(0), with_rows(usual(RowOp::softmax, 24, Type::fp16), 70));
  check_rows(one_amd_target(0), usual(RowOp::softmax, 2051));
  check_rows(one_amd_target(1), {.cols = 2880, .group_size = 128});
  check_rows(one_amd_target(1), with_rows(placed(usual(RowOp::layer_norm, 9001, Type::fp32), kOffByOne, {}), 2));
}

/// Every kernel that the planner can pick for the usual form, but for the streaming ones.
TEST_P(EachOperator, InEachTypeAtEachLength) {
  if (!test_all()) GTEST_SKIP() << "only with KACHEL_TEST_ALL=1";
  for (const Type type : {Type::bf16, Type::fp16, Type::fp32}) {
    for (const int cols : {8, 64, 72, 256, 512, 2048, 3420, 3421}) {
      check_rows(all_targets(), usual(GetParam(), cols, type));
    }
  }
}

TEST_P(EachOperator, OnRowsBeyondAllRegisters) {
  if (!test_all()) GTEST_SKIP() << "only with KACHEL_TEST_ALL=1";
  for (const int cols : {128256, 151936, 262144, 300008, 300009, 400001})
    check_rows(all_targets(), with_rows(usual(GetParam(), cols), 3));
}

INSTANTIATE_TEST_SUITE_P(, EachOperator,
                         testing::Values(RowOp::quantize, RowOp::sum, RowOp::softmax, RowOp::topk_softmax,
                                         RowOp::layer_norm, RowOp::rms_norm, RowOp::add_norm_quantize),
                         [](const auto& info) { return "op_" + std::to_string(static_cast<int>(info.param)); });

TEST(Rows, ShortOnesShareAWarp) {
  check_rows(some_targets(), with_rows(usual(RowOp::softmax, 24, Type::fp16), 70));
  check_rows(some_targets(), with_rows(usual(RowOp::layer_norm, 104, Type::fp16), 35));
}

TEST(Rows, LongOnesAreStreamed) {
  // Without clusters that starts at 32768 columns. With them, strided rows get there soonest.
  check_rows(all_targets(), with_rows(placed(usual(RowOp::layer_norm, 70001, Type::fp32), kOffByOne, {}), 2));
}

TEST(Softmax, OfVocabularies) {
  for (const int cols : {50257, 151936}) check_rows(all_targets(), with_rows(usual(RowOp::softmax, cols), 3));
}

TEST(Rows, ManyLongOnesPrefetchNothingPastTheEnd) {
  check_rows(main_targets(), with_rows(usual(RowOp::add_norm_quantize, 50257), 16));
}

TEST(Rows, RaggedEndsOfEveryLength) {
  for (const RowOp op : {RowOp::softmax, RowOp::layer_norm, RowOp::add_norm_quantize}) {
    // Rows of an odd length start at each place in a vector.
    for (const int cols : {521, 527, 2051}) check_rows(some_targets(), usual(op, cols));
    for (const int cols : {1, 3, 7, 9, 15, 17, 23, 31, 33}) {
      RowCase c = placed(usual(op, cols), kOffByOne, kOffByOne);
      c.config = cols > 1 ? "kernel.fit=ragged" : "";
      check_rows(some_targets(), c);
    }
  }
}

TEST(Rows, ShortOddOnesShareAWarp) {
  check_rows(some_targets(), with_rows(usual(RowOp::softmax, 33), 35));
  check_rows(some_targets(), with_rows(usual(RowOp::layer_norm, 5), 70));
}

TEST(Rows, BatchInvariantOnesAreRightWhereverTheyLie) {
  for (const RowOp op : {RowOp::softmax, RowOp::add_norm_quantize}) {
    for (const int cols : {1031, 2048}) {
      RowCase c = placed(usual(op, cols), kOffByOne, kOffByOne);
      c.config = "batch_invariant=1";
      c.in_place = op == RowOp::add_norm_quantize;
      check_rows(some_targets(), c);
    }
  }
}

TEST(Rows, RaggedOnesInLongGroups) {
  check_rows(some_targets(), {.cols = 2051, .out = Type::int8, .group_size = 544});
  RowCase fused = usual(RowOp::add_norm_quantize, 2051);
  fused.group_size = 544;
  fused.in_place = true;
  check_rows(some_targets(), fused);
}

TEST(Rows, ArraysThatAreOutOfStepAreReadOneByOne) {
  for (const Placement other : {kOffByOne, Placement{.row_gap = 2}, Placement{.spacing = 2}}) {
    for (const RowOp op : {RowOp::softmax, RowOp::quantize, RowOp::add_norm_quantize}) {
      check_rows(some_targets(), placed(usual(op, 64, Type::fp32), {}, other));
      if (op != RowOp::softmax) check_rows(some_targets(), placed(usual(op, 64, Type::fp32), other, {}));
    }
  }
}

TEST(Rows, NoRowsOrNoColumns) {
  for (const RowOp op : {RowOp::quantize, RowOp::softmax, RowOp::layer_norm, RowOp::add_norm_quantize}) {
    check_rows(some_targets(), with_rows(usual(op, 40), 0));
  }
  for (const RowOp op : {RowOp::quantize, RowOp::sum, RowOp::softmax, RowOp::rms_norm}) {
    check_rows(some_targets(), placed(usual(op, 0, Type::fp32), kAwkward, kAwkward));
  }
  check_rows(some_targets(), {.op = RowOp::quantize, .cols = 0, .group_size = 32});
}

TEST(Quantize, InGroupsAcrossLanes) {
  for (const int cols : {1024, 2880}) {
    check_rows(all_targets(), {.cols = cols, .group_size = 128, .from = kSlice, .to = kSlice});
  }
  check_rows(some_targets(), {.cols = 1000, .x = Type::fp32, .out = Type::int8, .group_size = 32});
  check_rows(some_targets(), {.cols = 333, .x = Type::fp16, .out = Type::bf8, .group_size = 64, .from = kAwkward});
}

TEST(Quantize, InGroupsOfAnyLength) {
  for (const int group : {544, 2048, 7392, 8192}) check_rows(all_targets(), {.cols = 7392, .group_size = group});
  check_rows(some_targets(), {.cols = 1000, .out = Type::int8, .group_size = 96});
  check_rows(some_targets(), {.cols = 1001, .x = Type::fp32, .group_size = 160, .to = kAwkward});
}

TEST(Reduce, MeanMaxAndMin) {
  for (const RowOp op : {RowOp::mean, RowOp::max, RowOp::min}) {
    check_rows(some_targets(), {.op = op, .cols = 1027, .x = Type::fp16, .out = Type::fp32, .to = kAwkward});
  }
}

TEST(TopkSoftmax, OfAFewExperts) {
  for (const bool renormalize : {false, true}) {
    for (const int k : {1, 2, 8}) {
      check_rows(some_targets(),
                 {.op = RowOp::topk_softmax, .cols = 8, .x = Type::fp32, .k = k, .renormalize = renormalize});
    }
  }
  check_rows(some_targets(), {.op = RowOp::topk_softmax, .cols = 600, .k = 70, .renormalize = true, .rows = 2});
}

/// The kinds of row have ties and masks, which give a threshold too many candidates.
TEST(TopkSoftmax, OfAVocabulary) {
  check_rows(some_targets(), {.op = RowOp::topk_softmax, .cols = 34000, .k = 70, .renormalize = true, .rows = 7});
  if (!test_all()) return;
  for (const int cols : {1032, 8191, 128256, 300009}) {
    for (const int k : {5, 64, 200}) check_rows(all_targets(), {.op = RowOp::topk_softmax, .cols = cols, .k = k});
  }
}

TEST(Reduce, TakesAWorkspaceOnlyForLongRowsAndColumns) {
  const auto bytes = [](const Extents& shape, const Extents& strides = {}) {
    return reduce_workspace_bytes({nullptr, Type::bf16, Device::cpu(), shape, strides});
  };
  EXPECT_EQ(bytes({4096, 151936}), 0);
  EXPECT_EQ(bytes({2, 1 << 26}), 2 * 4096 * sizeof(float));
  EXPECT_GT(bytes({8192, 8192}, {1, 8192}), 0);

  Target& target = *test_targets().back();
  constexpr int kCols = 300000;
  const PoisonedMatrix x(target, Type::bf16, 2, kCols, std::vector<float>(std::size_t{2} * kCols, 1));
  const PoisonedMatrix out(target, Type::fp32, 2, 1);
  const std::size_t wanted = reduce_workspace_bytes(x.view());
  const std::shared_ptr<void> memory = target.allocate(wanted);
  RowOptions options{
      .target = target.name(), .config = "batch_invariant=1", .workspace = memory.get(), .workspace_bytes = wanted / 2};
  expect_error<BadCall>([&] { reduce(x.view(), Reduction::sum, out.view(), options); }, "reduce_workspace_bytes");
  options.workspace_bytes = wanted;
  reduce(x.view(), Reduction::sum, out.view(), options);
  EXPECT_EQ(out.values(), std::vector<float>(2, kCols));
}

TEST(Norms, WithOtherWeightsOrNone) {
  check_rows(some_targets(), {.op = RowOp::layer_norm, .cols = 776, .out = Type::fp32, .bias = Type::fp32});
  check_rows(some_targets(), {.op = RowOp::rms_norm, .cols = 776, .x = Type::fp16, .weight = Type::fp32});
}

TEST(AddRmsNormQuantize, InGroupsAndInPlace) {
  for (const bool in_place : {false, true}) {
    RowCase c = usual(RowOp::add_norm_quantize, 2880);
    c.in_place = in_place;
    c.out = Type::int8;
    for (const int group : {128, 544, 2048}) {
      c.group_size = group;
      check_rows(some_targets(), c);
    }
  }
}

/// A row's bits depend on neither its neighbours nor the run.
TEST(Rows, GiveTheSameBitsInAnyBatch) {
  constexpr int kCols = 5120;
  std::mt19937 random(2);
  for (Target* target : all_targets()) {
    const int rows = target->device() == Device::cpu() ? 3 : 1000;
    const std::vector<float> values = make_values(rows * kCols, Type::bf16, Data::random, random);
    const PoisonedMatrix x(*target, Type::bf16, rows, kCols, values);
    const PoisonedMatrix all(*target, Type::bf16, rows, kCols);
    const PoisonedMatrix singly(*target, Type::bf16, rows, kCols);
    softmax(x.view(), all.view(), {.target = target->name()});
    const auto row_of = [](Matrix matrix, int row) {
      matrix.data = static_cast<u16*>(matrix.data) + row * matrix.row_stride;
      matrix.rows = 1;
      return matrix;
    };
    for (int row = 0; row < rows; ++row) {
      softmax(row_of(x.view(), row), row_of(singly.view(), row), {.target = target->name()});
    }
    EXPECT_EQ(all.values(), singly.values()) << target->name();
  }
}

}  // namespace
}  // namespace kachel::detail::test
