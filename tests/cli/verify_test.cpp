// Tests --verify on results that are made here, with faults that no kernel has.
#include <gmock/gmock.h>

#include <algorithm>
#include <functional>

#include "cli/problem.hpp"

namespace kachel::detail::cli {
namespace {

using testing::HasSubstr;

/// Holds a problem's arrays in the simulator's memory, which is the host's. No kernel runs on them.
struct HandMade {
  explicit HandMade(const ProblemOptions& options)
      : problem(options), workbench(find_target("sim:sm90"), describe_gemm(options).call) {}

  const op::Array& operator[](std::string_view name) const { return *std::get<op::Array*>(workbench.call()[name]); }
  op::Verifier verifier() const { return {workbench.call(), workbench.target()}; }

  ProblemOptions problem;
  op::Workbench workbench;
};

TEST(Verify, ASampleReachesBothEndsOfAnyExtent) {
  constexpr std::int64_t kExtent = 2147483647;
  const std::vector<std::int64_t> indices = op::spread_over(kExtent, 64);
  ASSERT_EQ(indices.size(), 64);
  EXPECT_EQ(indices.front(), 0);
  EXPECT_EQ(indices.back(), kExtent - 1);
  EXPECT_EQ(std::ranges::adjacent_find(indices, std::greater_equal()), indices.end());
}

TEST(Verify, ALargeBatchIsSampledButAWrongLastElementAndAnyUnwrittenOneShow) {
  const HandMade made({.m = 64, .n = 64, .k = 512, .a = Type::fp32, .b = Type::fp32, .c = Type::fp32, .batch = 130});
  const std::int64_t rows = made.problem.batch * made.problem.m;
  std::fill_n(static_cast<float*>(made["a"].data), rows * made.problem.k, 0);
  const std::span c(static_cast<float*>(made["out"].data), rows * made.problem.n);
  std::ranges::fill(c, 0);
  const op::Verifier verifier = made.verifier();
  const op::Verdict right = made.workbench.verify(verifier);
  EXPECT_EQ(right.strict_failure(), "");
  EXPECT_LE(right.compared * made.problem.k, 1 << 28);

  c.back() = 100;
  EXPECT_NE(made.workbench.verify(verifier).strict_failure(), "");
  c.back() = 0;

  const std::vector<std::int64_t> sample = op::spread_over(rows, right.compared / made.problem.n);
  ASSERT_FALSE(std::ranges::binary_search(sample, rows - 2));
  c[(rows - 2) * made.problem.n] = std::numeric_limits<float>::quiet_NaN();
  const op::Verdict verdict = made.workbench.verify(verifier);
  EXPECT_EQ(verdict.relative_error, 0);
  EXPECT_EQ(verdict.not_finite, 1);
  EXPECT_THAT(verdict.failure, HasSubstr("out at (129, 62, 0) is unwritten"));
}

TEST(Verify, SumsAllOfALongK) {
  const HandMade made({.m = 1, .n = 1, .k = 200001, .c = Type::fp32, .bias = true});
  double sum = op::element_at(made["bias"], {0});
  for (std::int64_t i = 0; i < made.problem.k; ++i) {
    sum += op::element_at(made["a"], {0, i}) * op::element_at(made["b"], {i, 0});
  }
  op::set_element(made["out"], {0, 0}, sum);
  EXPECT_LT(made.workbench.verify(made.verifier()).relative_error, 1e-7);
}

void write_exact_sums(const HandMade& made) {
  const op::Array& out = made["out"];
  for (std::int64_t flat = 0; flat < count_elements(out.shape); ++flat) {
    const Extents at = op::index_at(out.shape, flat);
    double sum = 0;
    for (std::int64_t i = 0; i < made.problem.k; ++i) {
      sum += op::element_at(made["a"], {at[0], at[1], i}) * op::element_at(made["b"], {at[0], i, at[2]});
    }
    op::set_element(out, at, sum);
  }
}

TEST(Verify, Int32MustBeEqualAndItsGapsUntouched) {
  const HandMade made({.m = 3,
                       .n = 2,
                       .k = 100,
                       .a = Type::int8,
                       .b = Type::int8,
                       .c = Type::int32,
                       .layout = "rcc",
                       .stride_c = {4},
                       .batch = 2});
  const op::Verifier verifier = made.verifier();
  EXPECT_EQ(made.workbench.verify(verifier).not_finite, 12);
  write_exact_sums(made);
  EXPECT_EQ(made.workbench.verify(verifier).strict_failure(), "");
  auto* const c = static_cast<std::int32_t*>(made["out"].data);
  for (int i = 0; i < 16; ++i) {
    ++c[i];
    const op::Verdict verdict = made.workbench.verify(verifier);
    EXPECT_NE(verdict.strict_failure(), "") << i;
    EXPECT_EQ(verdict.stray_writes, i % 4 == 3 ? 1 : 0) << i;
    --c[i];
  }
  c[0] = c[3];
  EXPECT_EQ(made.workbench.verify(verifier).not_finite, 1);
}

TEST(Verify, ASmallErrorInAllElementsShowsInTheNorm) {
  const HandMade made({.m = 8, .n = 8, .k = 64, .a = Type::fp32, .b = Type::fp32, .c = Type::fp32, .batch = 2});
  write_exact_sums(made);
  for (float& value : std::span(static_cast<float*>(made["out"].data), 128)) value *= 1 + 2e-5F;
  const op::Verdict verdict = made.workbench.verify(made.verifier());
  EXPECT_EQ(verdict.failure, "");
  EXPECT_THAT(verdict.strict_failure(), HasSubstr("must be under 1.0e-05"));
}

double error_bound(const ProblemOptions& problem) {
  const op::OwnedCall call = describe_gemm(problem).call;
  op::check_arguments(call);
  return call.entry().error_bound(call.arguments()).value_or(-1);
}

double bound_of(Type inputs, Type c, bool fast_math = false, std::int64_t k = 4096) {
  return error_bound({.k = k, .a = inputs, .b = inputs, .c = c, .fast_math = fast_math});
}

TEST(Verify, TheBoundIsThatOfTheLeastPreciseStep) {
  EXPECT_EQ(bound_of(Type::bf16, Type::fp32), 4e-3);
  EXPECT_EQ(bound_of(Type::fp32, Type::bf16, true), 4e-3);
  EXPECT_EQ(bound_of(Type::fp32, Type::fp16), 6e-4);
  EXPECT_EQ(bound_of(Type::fp16, Type::fp32, true), 6e-4);
  EXPECT_EQ(bound_of(Type::bf8, Type::fp32), 6e-4);
  EXPECT_EQ(bound_of(Type::fp32, Type::fp32, true), 2e-3);
  EXPECT_EQ(bound_of(Type::fp32, Type::fp32), 1e-5);
  EXPECT_EQ(bound_of(Type::int8, Type::fp32), 1e-5);
  EXPECT_EQ(bound_of(Type::int8, Type::int32), 0);
  EXPECT_EQ(error_bound({.a = Type::fp8, .b = Type::fp16, .c = Type::fp32, .fast_math = true}), 6e-4);
  EXPECT_EQ(bound_of(Type::fp8, Type::fp16, true), 2e-3 + 0x1p-6);
  EXPECT_EQ(bound_of(Type::fp8, Type::fp16, true, 1 << 30), 0.5);
}

}  // namespace
}  // namespace kachel::detail::cli
