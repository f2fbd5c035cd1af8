// Transposing, bad calls, and what the planner and the compilers make of the operators.
#include <fmt/format.h>
#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <set>

#include "base/parallel.hpp"
#include "op/call.hpp"
#include "ops/table.hpp"
#include "row_check.hpp"
#include "runtime/hip_compiler.hpp"
#include "runtime/nvrtc.hpp"
#include "support/matrix.hpp"

namespace kachel::detail::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;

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
  expect_error<BadCall>([&] { quantize(x, codes, scales, {32}); }, "scales has shape (4, 1)", "(4, 2)");
  expect_error<BadCall>([&] { quantize(changed(x, Type::int8, 64), codes, scales); }, "x has type int8", "bf16");
  expect_error<BadCall>([&] { quantize(x, out_.view(), scales); }, "codes has type bf16", "fp8");
  expect_error<BadCall>([&] { quantize(x, changed(codes, Type::fp8, 63), scales); }, "codes has shape (4, 63)",
                        "(4, 64)");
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
  expect_error<BadCall>([&] { softmax(x, one_row); }, "out", "its elements overlap");
  expect_error<BadCall>([&] { softmax(x, codes_.view()); }, "out has type fp8");
  expect_error<BadCall>([&] { softmax(changed(x, x.type, std::int64_t{1} << 31), out); },
                        "x has shape (4, 2147483648)");
  expect_error<BadCall>([&] { reduce(x, Reduction::sum, out); }, "out has shape (4, 64)", "(4, 1)");
  expect_error<BadCall>([&] { reduce(changed(x, x.type, 0), Reduction::min, column); }, "x has shape (4, 0)",
                        "no max or min");
  expect_error<BadCall>([&] { reduce(x, static_cast<Reduction>(9), column); }, "reduction is 9");
  expect_error<BadCall>([&] { topk_softmax(x, column, column); }, "indices has type fp32", "int32");
  expect_error<BadCall>([&] { topk_softmax(changed(x, x.type, 0), column, changed(out, Type::int32, 1)); }, "k is 1");
  expect_error<BadCall>([&] { layer_norm(x, out, {.eps = -1}); }, "eps is -1");
  expect_error<BadCall>([&] { layer_norm(x, out, {.bias = out_.as_vector()}); }, "overlaps bias");
  expect_error<BadCall>([&] { rms_norm(x, out, {.bias = weight}); }, "rms_norm has no bias");
  --weight.size;
  expect_error<BadCall>([&] { rms_norm(x, out, {.weight = weight}); }, "weight has shape (63,)", "(64,)");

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
  expect_error<BadCall>([&] { transpose(x_.view(), out_.view()); }, "out has shape (1, 4, 64)", "(1, 64, 4)");
  expect_error<BadCall>([&] { transpose(x, changed(out, Type::fp16, 4)); }, "out has type fp16", "bf16");
  expect_error<BadCall>([&] { transpose(changed(x, Type::int4, 4), out); }, "x has type int4");
  expect_error<BadCall>([&] { transpose(out, out); }, "overlaps x");
  expect_error<BadCall>([&] { transpose(x, out, {.count = -1}); }, "x has shape (-1, 4, 4)");
  expect_error<BadCall>([&] { transpose(x, out, {.count = 2}); }, "strides (0, 64, 1), so its elements overlap");
  expect_error<BadCall>([&] { transpose(x, out, {.count = 2, .out_stride = 1}); }, "its elements overlap");
  expect_error<BadCall>([&] { transpose(x, out, {2, std::int64_t{1} << 60, 4}); }, "x has strides",
                        "beyond any memory");
}

/// Describes a call on contiguous arrays, with a weight and a bias wherever a norm takes them.
op::OwnedCall call_of(std::string_view name, Type type, const Extents& shape, std::int64_t group_size = -1) {
  const op::OwnedCall call(op::find_operator(name));
  for (const op::Parameter& parameter : call.entry().parameters()) {
    if (parameter.name == "k") *std::get<std::int64_t*>(call[parameter]) = 1;
    if (parameter.name == "group_size") *std::get<std::optional<std::int64_t>*>(call[parameter]) = group_size;
    const bool is_left_out = parameter.is_optional && (name == "topk_softmax" || name == "quantize");
    if (parameter.role != op::Parameter::Role::input || is_left_out) continue;
    call.arrays_of(parameter)[0] = op::Sampler::array(type, parameter.is_optional ? Extents{shape.back()} : shape);
  }
  return call;
}

TEST(Plans, UsualRowsAreReadOnceInVectorsByOneKernel) {
  const auto rehearse = [](std::string_view name, const Extents& shape, std::int64_t group_size = -1) {
    return op::rehearse(call_of(name, Type::bf16, shape, group_size), typical_hardware(Arch::sm90), "");
  };
  for (const char* name : {"quantize", "softmax", "layer_norm", "add_rms_norm_quantize"}) {
    const op::Rehearsal first = rehearse(name, {1, 4096});
    EXPECT_THAT(first.steps.at(0).plan->config_text(), AllOf(HasSubstr("fit=aligned"), HasSubstr("streamed=0")));
    for (const int cols : {2048, 5120, 14336, 32768, 128256}) {
      EXPECT_EQ(rehearse(name, {4096, cols}).kernels().at(0).text, first.kernels().at(0).text) << cols;
    }
    EXPECT_THAT(rehearse(name, {8, 50257}).steps.at(0).plan->config_text(), HasSubstr("fit=ragged"));
  }
  for (const int group : {-1, 128}) {
    const op::LaunchShape shape = rehearse("quantize", {1, 28672}, group).steps.at(0).shape;
    EXPECT_GE(shape.blocks * shape.threads, 8 * traits_of(Arch::sm90).lanes) << "one long row takes many warps";
  }
  expect_error<BadCall>([&] { rehearse("quantize", {1 << 30, 960}, 96); }, "Split");
}

std::vector<KernelSource> planned_kernels(Arch arch) {
  std::vector<KernelSource> sources;
  std::set<std::string> known;
  const auto add = [&](const op::CallRef& call, std::string_view config = "") {
    for (const KernelSource& source : op::rehearse(call, typical_hardware(arch), config).kernels()) {
      if (known.insert(source.text).second) sources.push_back(source);
    }
  };
  for (const Type type : test_all() ? std::vector{Type::bf16, Type::fp16, Type::fp32} : std::vector{Type::bf16}) {
    for (const int cols :
         test_all() ? std::vector{128, 521, 4096, 50257, 151936, 151937, 400000, 400001} : std::vector{4096}) {
      for (const char* name : {"softmax", "topk_softmax", "topk", "layer_norm", "rms_norm"})
        add(call_of(name, type, {64, cols}));
      for (const int group : {-1, 128}) add(call_of("quantize", type, {64, cols}, group));
      for (const int group : {-1, 128, 96}) add(call_of("add_rms_norm_quantize", type, {64, cols}, group));
      const op::OwnedCall reduce = call_of("reduce", type, {64, cols});
      const auto reduction = std::get<op::Choice>(reduce["reduction"]);
      for (; *reduction.value < reduction.names.size(); ++*reduction.value) add(reduce);
    }
  }
  const op::OwnedCall top = call_of("topk_softmax", Type::bf16, {64, 128256});
  *std::get<std::int64_t*>(top["k"]) = 50;
  add(top);
  const op::OwnedCall columns = call_of("reduce", Type::bf16, {8192, 8192});
  std::get<op::Array*>(columns["x"])->strides = {1, 8192};
  add(columns);
  add(call_of("transpose", Type::uint8, {4096, 33, 23}));
  for (const char* name : {"softmax", "layer_norm", "add_rms_norm_quantize"}) {
    if (test_all()) add(call_of(name, Type::bf16, {64, 4099}), "batch_invariant=1");
  }
  for (const int vocabulary : {50257, 151936, 151937}) add(call_of("softmax", Type::bf16, {64, vocabulary}));
  add(call_of("layer_norm", Type::bf16, {64, 50257}));
  for (const Type type : {Type::uint8, Type::bf16, Type::fp32}) {
    for (const Extents& shape : {Extents{256, 256}, {255, 255}, {255, 256}, {256, 255}}) {
      if (test_all() || shape[0] == shape[1]) add(call_of("transpose", type, shape));
    }
    const op::OwnedCall strided = call_of("transpose", type, {256, 256});
    std::get<op::Array*>(strided["x"])->strides = {512, 2};
    if (test_all()) add(strided);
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
