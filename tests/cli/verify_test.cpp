// --verify on problems too large to simulate, with results that are made here.
#include "cli/verify.hpp"

#include <gmock/gmock.h>

#include <algorithm>
#include <functional>
#include <utility>

#include "cli/inputs.hpp"
#include "cli/storage.hpp"

namespace kachel::detail::cli {
namespace {

Verdict verdict_on(const ProblemOptions& problem, const void* c) {
  return Verifier(problem).verify(find_target("sim:sm90"), c);
}

void expect_spread_to_both_ends(const std::vector<std::int64_t>& indices, std::int64_t extent) {
  ASSERT_GT(indices.size(), 16);
  EXPECT_EQ(indices.front(), 0);
  EXPECT_EQ(indices.back(), extent - 1);
  EXPECT_EQ(std::ranges::adjacent_find(indices, std::greater_equal()), indices.end());
}

TEST(Verify, ALargeProblemHasASmallSampleWithItsLastRowAndColumn) {
  const ProblemOptions problem{.m = 4097, .n = 2147483647, .k = 8192};
  const Sample sample = choose_sample(problem);
  expect_spread_to_both_ends(sample.rows, problem.m);
  expect_spread_to_both_ends(sample.cols, problem.n);
  EXPECT_LE(sample.rows.size() * sample.cols.size() * problem.k, 1 << 29);
}

TEST(Verify, SeesAWrongLastElementAndAnUnwrittenOneOutsideTheSample) {
  const ProblemOptions problem{.m = 3001, .n = 3001, .k = 0, .bias = true};
  const Inputs inputs(problem);
  std::vector<std::uint16_t> c(problem.m * problem.n);
  for (std::int64_t i = 0; i < std::ssize(c); ++i) c[i] = inputs.bias(i % problem.n);
  EXPECT_EQ(verdict_on(problem, c.data()).error, 0);

  const std::uint16_t right = std::exchange(c.back(), encode(Type::bf16, 100));
  EXPECT_FALSE(verdict_on(problem, c.data()).passed());
  c.back() = right;

  const Sample sample = choose_sample(problem);
  ASSERT_FALSE(std::ranges::binary_search(sample.cols, problem.n - 2));
  c[c.size() - 2] = 0xffff;
  const Verdict verdict = verdict_on(problem, c.data());
  EXPECT_EQ(verdict.error, 0);
  EXPECT_EQ(verdict.not_finite, 1);
  EXPECT_FALSE(verdict.passed());
}

TEST(Verify, SumsAllOfALongK) {
  const ProblemOptions problem{
      .m = 1, .n = 1, .k = 200001, .b = Type::int4, .c = Type::fp32, .preshuffle = true, .bias = true};
  const Inputs inputs(problem);
  double sum = inputs.bias_value(0);
  for (std::int64_t i = 0; i < problem.k; ++i) sum += double{inputs.activation_value(0, i)} * inputs.weight_value(0, i);
  const auto c = static_cast<float>(sum);
  EXPECT_LT(verdict_on(problem, &c).error, 1e-7);
}

TEST(Verify, ALargeBatchIsSampledToo) {
  const ProblemOptions problem{.m = 8, .n = 8, .k = 512, .batch = 1000000};
  const Sample sample = choose_sample(problem);
  expect_spread_to_both_ends(sample.matrices, problem.batch);
  EXPECT_LE(sample.matrices.size() * sample.rows.size() * sample.cols.size() * problem.k, 1 << 29);
}

/// For a column-major C.
std::vector<std::int32_t> exact_sums(const ProblemOptions& problem) {
  const Inputs inputs(problem);
  const std::int64_t stride = problem.stride_c.elements;
  std::vector<std::int32_t> c(problem.batch * problem.n * stride, static_cast<std::int32_t>(blank_bits(Type::int32)));
  for (std::int64_t col = 0; col < problem.batch * problem.n; ++col) {
    for (std::int64_t row = 0; row < problem.m; ++row) {
      const std::int64_t row_of_a = col / problem.n * problem.m + row;
      std::int32_t& sum = c[col * stride + row] = 0;
      for (std::int64_t i = 0; i < problem.k; ++i) {
        sum += static_cast<int>(inputs.activation_value(row_of_a, i) * inputs.weight_value(col, i));
      }
    }
  }
  return c;
}

TEST(Verify, Int32MustBeEqualAndItsGapsUntouched) {
  const ProblemOptions problem{.m = 3,
                               .n = 2,
                               .k = 100,
                               .a = Type::int8,
                               .b = Type::int8,
                               .c = Type::int32,
                               .layout = "rcc",
                               .stride_c = {4},
                               .batch = 2};
  const std::vector<std::int32_t> right = exact_sums(problem);
  EXPECT_TRUE(verdict_on(problem, right.data()).passed());
  for (std::size_t i = 0; i < right.size(); ++i) {
    std::vector<std::int32_t> c = right;
    ++c[i];
    const Verdict verdict = verdict_on(problem, c.data());
    EXPECT_FALSE(verdict.passed()) << i;
    EXPECT_EQ(verdict.stray_writes, i % 4 == 3 ? 1 : 0) << i;
  }
  std::vector<std::int32_t> unwritten = right;
  unwritten[0] = right[3];
  EXPECT_EQ(verdict_on(problem, unwritten.data()).not_finite, 1);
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
