// Transposing, bad calls, and what the planner and the compilers make of the operators.
#include <fmt/format.h>
#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <set>

#include "base/parallel.hpp"
#include "ops/gemm/linear.hpp"
#include "ops/row/rows.hpp"
#include "ops/tuning.hpp"
#include "row_check.hpp"
#include "runtime/hip_compiler.hpp"
#include "runtime/nvrtc.hpp"
#include "support/matrix.hpp"

namespace kachel::detail::test {
namespace {

/// The matrices of each batch lie one below the other.
void check_transpose(Target& target, Type type, int count, Coord shape, Placement from, Placement to) {
  SCOPED_TRACE(fmt::format("{} of {} x {} {}, from {} to {}", count, shape.row, shape.col, name_of(type),
                           describe(from), describe(to)));
  std::mt19937 random(1);
  std::vector<float> values(count * shape.row * shape.col);
  for (float& value : values) value = static_cast<float>(random() % 255) - 127;
  const PoisonedMatrix x(target, type, count * shape.row, shape.col, values, from);
  const PoisonedMatrix out(target, type, count * shape.col, shape.row, to);
  Matrix first = x.view();
  Matrix first_out = out.view();
  first.rows = shape.row;
  first_out.rows = shape.col;
  transpose(first, first_out,
            {count, shape.row * first.row_stride, shape.col * first_out.row_stride, nullptr, target.name()});
  const std::vector<float> result = out.values();
  for (int i = 0; i < std::ssize(values); ++i) {
    const int matrix = i / shape.col / shape.row;
    ASSERT_EQ(result[(matrix * shape.col + i % shape.col) * shape.row + i / shape.col % shape.row], values[i]) << i;
  }
  EXPECT_TRUE(out.surroundings_intact());
}

TEST(Transpose, EachSizeOfElementInEachPlacement) {
  for (const Type type : {Type::bf16, Type::fp32, Type::int8}) {
    std::vector<Target*> targets = type == Type::bf16 || test_all() ? all_targets() : main_targets();
    if (type == Type::bf16 && !test_all() && !amd_targets().empty()) targets.push_back(amd_targets().front());
    for (Target* target : targets) {
      for_each_completion(*target, [&] {
        check_transpose(*target, type, 2, {136, 264}, {.offset = 8, .row_gap = 8}, {.backwards = true});
        check_transpose(*target, type, 1, {8, 16}, {.offset = 1}, {});
        check_transpose(*target, type, 1, {8, 16}, {}, {.row_gap = 1});
        check_transpose(*target, type, 3, {65, 127}, {}, {});
        check_transpose(*target, type, 1, {1, 70}, {.spacing = 3}, {.column_major = true});
        check_transpose(*target, type, 0, {8, 8}, {}, {});
        check_transpose(*target, type, 2, {0, 8}, {}, {});
      });
    }
  }
}

TEST(Transpose, RaggedRowsOnEitherSideOrBoth) {
  for (const Type type : {Type::bf16, Type::fp32, Type::int8}) {
    for (Target* target : test_all() ? all_targets() : main_targets()) {
      // Rows of an odd length start at each place in a sector. Squares overlap by one, and the last may be all overlap.
      for (const int length : {15, 97, 113, 227, 301}) {
        check_transpose(*target, type, 2, {40, length}, {}, {});
        check_transpose(*target, type, 2, {length, 40}, {}, {});
      }
      check_transpose(*target, type, 1, {224, 144}, {.offset = 1, .backwards = true}, {.offset = 3, .row_gap = 1});
    }
  }
}

Matrix changed(Matrix matrix, Type type, std::int64_t cols) {
  matrix.type = type;
  matrix.cols = cols;
  return matrix;
}

class BadCalls : public testing::Test {
 protected:
  void TearDown() override {
    for (const PoisonedMatrix* each : {&out_, &codes_, &scales_}) {
      for (const float value : each->values()) ASSERT_TRUE(std::isnan(value)) << "an output was written";
    }
  }

  Target& target_ = *test_targets().back();
  PoisonedMatrix x_{target_, Type::bf16, 4, 64, std::vector<float>(256, 1)};
  PoisonedMatrix out_{target_, Type::bf16, 4, 64};
  PoisonedMatrix codes_{target_, Type::fp8, 4, 64};
  PoisonedMatrix scales_{target_, Type::fp32, 4, 1};
};

TEST_F(BadCalls, OfQuantize) {
  const Matrix x = x_.view();
  const Matrix codes = codes_.view();
  const Matrix scales = scales_.view();
  for (const int group : {0, -2, 48}) {
    expect_error<BadCall>([&] { quantize(x, codes, scales, {group}); }, fmt::format("group_size is {}", group), "32");
  }
  expect_error<BadCall>([&] { quantize(x, codes, scales, {32}); }, "scales is [4, 1]", "[4, 2]");
  expect_error<BadCall>([&] { quantize(changed(x, Type::int8, 64), codes, scales); }, "x has type int8", "bf16");
  expect_error<BadCall>([&] { quantize(x, out_.view(), scales); }, "codes has type bf16", "fp8");
  expect_error<BadCall>([&] { quantize(x, changed(codes, Type::fp8, 63), scales); }, "codes is [4, 63]", "[4, 64]");
  expect_error<BadCall>([&] { quantize(x, codes, changed(scales, Type::bf16, 1)); }, "scales has type bf16");
  expect_error<BadCall>([&] { quantize(x, changed(x, Type::fp8, 64), scales); }, "codes", "overlaps x");
  expect_error<BadCall>([&] { quantize(x, codes, changed(codes, Type::fp32, 1)); }, "scales", "overlaps codes");
  Matrix elsewhere = scales;
  elsewhere.device = Device::cuda(7);
  expect_error<BadCall>([&] { quantize(x, codes, elsewhere); }, "scales is on cuda:7");
}

TEST_F(BadCalls, OfTheOtherRowOperators) {
  const Matrix x = x_.view();
  const Matrix out = out_.view();
  const Matrix column = scales_.view();
  ConstVector weight = x_.as_vector();
  Matrix one_row = out;
  one_row.row_stride = 0;
  expect_error<BadCall>([&] { softmax(out, out); }, "out", "overlaps x");
  expect_error<BadCall>([&] { softmax(x, one_row); }, "out", "share memory");
  expect_error<BadCall>([&] { softmax(x, codes_.view()); }, "out has type fp8");
  expect_error<BadCall>([&] { softmax(changed(x, x.type, std::int64_t{1} << 31), out); }, "x is [4, 2147483648]");
  expect_error<BadCall>([&] { reduce(x, Reduction::sum, out); }, "out is [4, 64]", "[4, 1]");
  expect_error<BadCall>([&] { reduce(changed(x, x.type, 0), Reduction::min, column); }, "x is [4, 0]", "no max or min");
  expect_error<BadCall>([&] { reduce(x, static_cast<Reduction>(9), column); }, "reduction is 9");
  expect_error<BadCall>([&] { topk_softmax(x, column, column); }, "indices has type fp32", "int32");
  expect_error<BadCall>([&] { topk_softmax(changed(x, x.type, 0), column, changed(out, Type::int32, 1)); }, "k = 1");
  expect_error<BadCall>([&] { layer_norm(x, out, {.eps = -1}); }, "eps is -1");
  expect_error<BadCall>([&] { layer_norm(x, out, {.bias = out_.as_vector()}); }, "overlaps bias");
  expect_error<BadCall>([&] { rms_norm(x, out, {.bias = weight}); }, "rms_norm has no bias");
  --weight.size;
  expect_error<BadCall>([&] { rms_norm(x, out, {.weight = weight}); }, "weight has 63 elements", "64");

  const auto fuse = [&](const Matrix& residual, const Matrix& sum) {
    add_rms_norm_quantize(x, residual, sum, codes_.view(), column);
  };
  expect_error<BadCall>([&] { fuse(changed(x, Type::fp16, 64), out); }, "residual has type fp16", "bf16");
  expect_error<BadCall>([&] { fuse(out, x); }, "new_residual", "overlaps x");
  expect_error<BadCall>([&] { fuse(one_row, out); }, "new_residual", "overlaps residual");
}

TEST_F(BadCalls, OfTranspose) {
  const Matrix x = changed(x_.view(), Type::bf16, 4);
  const Matrix out = changed(out_.view(), Type::bf16, 4);
  expect_error<BadCall>([&] { transpose(x_.view(), out_.view()); }, "out is [4, 64]", "[64, 4]");
  expect_error<BadCall>([&] { transpose(x, changed(out, Type::fp16, 4)); }, "out has type fp16", "bf16");
  expect_error<BadCall>([&] { transpose(changed(x, Type::int4, 4), out); }, "x has type int4");
  expect_error<BadCall>([&] { transpose(out, out); }, "overlaps x");
  expect_error<BadCall>([&] { transpose(x, out, {.count = -1}); }, "count is -1");
  expect_error<BadCall>([&] { transpose(x, out, {.count = 2}); }, "out_stride is 0");
  expect_error<BadCall>([&] { transpose(x, out, {.count = 2, .out_stride = 1}); }, "share memory");
  expect_error<BadCall>([&] { transpose(x, out, {2, std::int64_t{1} << 60, 4}); }, "x_stride is");
}

/// A call on contiguous arrays that are never touched.
RowCall call_of(RowOp op, Type type, std::int64_t rows, std::int64_t cols, std::int64_t group_size = -1) {
  const Matrix x{nullptr, type, {}, rows, cols};
  RowCall call{.op = op, .x = x, .out = x, .group_size = group_size};
  if (op == RowOp::quantize || op == RowOp::add_norm_quantize) call.out.type = Type::fp8;
  if (op >= RowOp::layer_norm) call.weight = ConstVector{.type = type, .size = cols};
  if (op == RowOp::layer_norm) call.bias = call.weight;
  return call;
}

TEST(Plans, UsualRowsAreReadOnceInVectorsByOneKernel) {
  const Hardware h100 = typical_hardware(Arch::sm90);
  for (const RowOp op : {RowOp::quantize, RowOp::softmax, RowOp::layer_norm, RowOp::add_norm_quantize}) {
    const RowConfig first = plan_rows(call_of(op, Type::bf16, 1, 4096), h100).config;
    EXPECT_TRUE(first.fit == RowFit::aligned && !first.streamed);
    for (const int cols : {2048, 5120, 14336, 32768, 128256}) {
      EXPECT_TRUE(plan_rows(call_of(op, Type::bf16, 4096, cols), h100).config == first) << cols;
    }
    EXPECT_EQ(plan_rows(call_of(op, Type::bf16, 8, 50257), h100).config.fit, RowFit::ragged);
  }
  for (const int group : {-1, 128}) {
    const RowPlan plan = plan_rows(call_of(RowOp::quantize, Type::bf16, 1, 28672, group), h100);
    EXPECT_GE(plan.blocks * plan.arguments.threads, 8 * traits_of(Arch::sm90).lanes) << "one long row takes many warps";
  }
  expect_error<BadCall>([&] { plan_rows(call_of(RowOp::quantize, Type::bf16, 1 << 30, 960, 96), h100); }, "Split");
}

std::vector<KernelSource> planned_kernels(Arch arch) {
  std::vector<KernelSource> sources;
  std::set<std::string> known;
  const auto add = [&](const KernelSource& source) {
    if (known.insert(source.text).second) sources.push_back(source);
  };
  const auto add_call = [&](const RowCall& call) { add(source_of(plan_rows(call, typical_hardware(arch)).config)); };
  for (const Type type : test_all() ? std::vector{Type::bf16, Type::fp16, Type::fp32} : std::vector{Type::bf16}) {
    for (const int cols :
         test_all() ? std::vector{128, 521, 4096, 50257, 151936, 151937, 400000, 400001} : std::vector{4096}) {
      for (int op = 0; op <= static_cast<int>(RowOp::add_norm_quantize); ++op) {
        add_call(call_of(static_cast<RowOp>(op), type, 64, cols));
      }
      add_call(call_of(RowOp::quantize, type, 64, cols, 128));
      add_call(call_of(RowOp::add_norm_quantize, type, 64, cols, 128));
      add_call(call_of(RowOp::add_norm_quantize, type, 64, cols, 96));
    }
  }
  for (const int vocabulary : {50257, 151936, 151937}) add_call(call_of(RowOp::softmax, Type::bf16, 64, vocabulary));
  add_call(call_of(RowOp::layer_norm, Type::bf16, 64, 50257));
  if (test_all()) add_call(call_of(RowOp::softmax, Type::fp16, 64, 151936));
  for (const int bytes : {1, 2, 4}) {
    add(source_of(transpose_tuning(bytes, true)));
    if (test_all()) add(source_of(transpose_tuning(bytes, false)));
    for (int ragged = test_all() ? 1 : 3; ragged <= 3; ++ragged) {
      TransposeConfig config = transpose_tuning(bytes, true);
      config.ragged_x = ragged % 2 == 1;
      config.ragged_out = ragged / 2 == 1;
      add(source_of(config));
    }
  }
  return sources;
}

TEST(Ptxas, NoKernelSpills) {
  for (const Arch arch : {Arch::sm90, Arch::sm80}) {
    const std::vector<KernelSource> sources = planned_kernels(arch);
    const char* gpu_arch = arch == Arch::sm90 ? "sm_90a" : "sm_80";
    try {
      compile_cuda(sources.front(), gpu_arch);
    } catch (const Unavailable&) {
      GTEST_SKIP() << "there is no NVRTC here";
    }
    in_parallel(sources.size(), [&](std::size_t i) {
      const KernelResources used = compile_cuda(sources[i], gpu_arch).resources;
      EXPECT_EQ(used.spill_bytes + used.stack_frame_bytes, 0) << gpu_arch << ": " << sources[i].text;
    });
  }
}

/// Unless all are asked for, the three targets take the kernels in turn.
TEST(Clang, NoKernelSpillsOnAmd) {
  constexpr std::array kArchs = {Arch::gfx942, Arch::gfx950, Arch::gfx1201};
  try {
    find_hip_compiler();
  } catch (const Unavailable& missing) {
    GTEST_SKIP() << missing.what();
  }
  for (std::size_t turn = 0; turn < kArchs.size(); ++turn) {
    const std::vector<KernelSource> sources = planned_kernels(kArchs[turn]);
    in_parallel(sources.size(), [&](std::size_t i) {
      if (!test_all() && (i + test_seed()) % kArchs.size() != turn) return;
      const KernelResources used = compile_hip(sources[i], kArchs[turn]).resources;
      EXPECT_EQ(used.spill_bytes + used.stack_frame_bytes, 0)
          << traits_of(kArchs[turn]).name << ": " << sources[i].text;
    });
  }
}

}  // namespace
}  // namespace kachel::detail::test
