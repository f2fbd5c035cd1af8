// Runs one row-wise operator inside poisoned buffers, and compares it with plain fp64.
#pragma once

#include <fmt/format.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <span>

#include "kachel/ops/row_arguments.hpp"
#include "ops/row/reference.hpp"
#include "support/matrix.hpp"

namespace kachel::detail::test {

struct RowCase {
  RowOp op = RowOp::quantize;
  std::int64_t cols = 0;
  Type x = Type::bf16;
  Type out = op == RowOp::quantize || op == RowOp::add_norm_quantize ? Type::fp8 : x;
  std::optional<Type> weight = {};
  std::optional<Type> bias = {};
  std::int64_t group_size = -1;
  std::int64_t k = 0;
  bool renormalize = false;
  bool in_place = false;
  /// Without it there is a row of each kind that make_rows knows.
  std::optional<std::int64_t> rows = {};
  Placement from = {};  ///< of the inputs
  Placement to = {};
  std::string config = {};
};

inline constexpr float kEpsilon = 1e-5F;
inline constexpr int kKindsOfRow = 14;

inline float rounded_to(Type type, double value) { return decode(type, encode(type, static_cast<float>(value))); }

/// The first kinds are the plainest. The large ones stop short of squares that overflow fp32.
inline std::vector<float> make_rows(const RowCase& c, std::int64_t rows, std::mt19937& random) {
  const bool squares = c.op >= RowOp::layer_norm;
  const float large = c.x == Type::fp16 ? 6e3F : squares ? 1e15F : c.op == RowOp::quantize ? 4e37F : 1e30F;
  const float tiny = c.x == Type::fp16 ? 1e-7F : 1e-38F;
  std::normal_distribution<float> normal;
  std::vector<float> values;
  for (std::int64_t row = 0; row < rows; ++row) {
    const std::int64_t spot = c.cols > 0 ? static_cast<std::int64_t>(random()) % c.cols : 0;
    for (std::int64_t col = 0; col < c.cols; ++col) {
      const float n = normal(random);
      const std::array<float, kKindsOfRow> kinds{
          3 * n,
          col + 1 == c.cols ? -190 : n - 200,  // the zeros beyond the end would be the largest, and far from the mean
          col == spot ? NAN : n,
          col == 0 ? 210 : n + 200,
          col == spot ? INFINITY : n,
          col == spot ? n : -INFINITY,
          -INFINITY,
          col % 2 == 0 ? -0.0F : 0.0F,
          n * large,
          n * tiny,
          1234.567F,
          std::round(n),
          n + 0.95F,  // as far off zero as layer_norm takes a mean without a second fold
          col / 32 % 8 < 4 ? 0 : std::ldexp(n, static_cast<int>(col / 32 % 7))};
      values.push_back(rounded_to(c.x, kinds[row % kKindsOfRow]));
    }
  }
  return values;
}

using op::Expected;
using op::Line;

/// Whether `result` is what some number within the slack rounds to.
inline testing::AssertionResult rounds_from(double result, Type type, const Expected& e) {
  if (e.allows(result, type)) return testing::AssertionSuccess();
  return testing::AssertionFailure() << fmt::format("{} is not {} +- {} in {}", result, e.value, e.slack,
                                                    name_of(type));
}

inline std::vector<double> wide_values(const PoisonedMatrix& matrix) {
  const std::vector<float> values = matrix.values();
  return {values.begin(), values.end()};
}

inline void expect_values(Line result, Type type, const std::vector<Expected>& expected) {
  ASSERT_EQ(result.size(), expected.size());
  for (std::size_t i = 0; i < result.size(); ++i) ASSERT_TRUE(rounds_from(result[i], type, expected[i])) << "at " << i;
}

/// It holds each code against the scale that the kernel wrote, which is stricter than the reference can be.
inline void expect_quantized(const RowCase& c, Line codes, Line scales, const std::vector<Expected>& values) {
  const double top_code = c.out == Type::int8 ? 127 : c.out == Type::fp8 ? 448 : 57344;
  const std::int64_t length = c.group_size < 0 ? c.cols : c.group_size;
  for (std::int64_t group = 0; group < std::ssize(scales); ++group) {
    const std::int64_t end = std::min((group + 1) * length, c.cols);
    Expected top;
    for (std::int64_t i = group * length; i < end && std::isfinite(top.value); ++i) {
      if (!(std::abs(values[i].value) <= top.value)) top = {std::abs(values[i].value), values[i].slack};
    }
    const double scale = std::isfinite(top.value) ? std::max(top.value / top_code, 0x1p-126) : NAN;
    ASSERT_TRUE(rounds_from(scales[group], Type::fp32, {scale, top.slack / top_code})) << "the scale of " << group;
    for (std::int64_t i = group * length; i < end && !(std::isnan(scale) && c.out == Type::int8); ++i) {
      const double code = values[i].value / scales[group];
      ASSERT_TRUE(rounds_from(codes[i], c.out, {code, values[i].slack / scale + 3e-7 * std::abs(code)})) << "at " << i;
    }
  }
}

inline void expect_top(const RowCase& c, Line x, Line values, Line indices) {
  ASSERT_EQ(std::vector(indices.begin(), indices.end()), op::expected_top_columns(x, c.k));
  expect_values(values, Type::fp32, op::expected_top_values(x, c.k, c.renormalize));
}

/// The arrays of one call.
class RowRun {
 public:
  RowRun(Target& target, const RowCase& c)
      : target_(target),
        c_(c),
        rows_(c.rows.value_or(kKindsOfRow)),
        x_(target, c.x, rows_, c.cols, make_rows(c, rows_, random_), c.from),
        residual_(target, c.x, fused() ? rows_ : 0, c.cols, normal_values(fused() ? rows_ : 0), c.from),
        weight_(target, c.weight.value_or(c.x), c.weight ? 1 : 0, c.cols, normal_values(1), c.from),
        bias_(target, c.bias.value_or(c.x), c.bias ? 1 : 0, c.cols, normal_values(1), c.from),
        out_(target, c.k > 0 ? Type::fp32 : c.out, rows_, out_cols(), c.to),
        notes_(target, c.k > 0 ? Type::int32 : Type::fp32, rows_, note_cols(), c.to),
        sum_(c.in_place ? residual_ : PoisonedMatrix(target, c.x, fused() ? rows_ : 0, c.cols, c.to)) {}

  void run_and_check() const {
    const std::vector<double> x = wide_values(x_);
    const std::vector<double> residual = wide_values(residual_);
    launch();
    const std::vector<double> out = wide_values(out_);
    const std::vector<double> notes = wide_values(notes_);
    const std::vector<double> sum = wide_values(sum_);
    const auto line = [this](const std::vector<double>& all, std::int64_t row) {
      return Line(all).subspan(row * (all.size() / rows_), all.size() / rows_);
    };
    for (std::int64_t row = 0; row < rows_; ++row) {
      SCOPED_TRACE(fmt::format("row {}", row));
      for (std::int64_t i = row * c_.cols; fused() && i < (row + 1) * c_.cols; ++i) {
        ASSERT_TRUE(rounds_from(sum[i], c_.x, {x[i] + residual[i]})) << "the sum at " << i;
      }
      check_row(line(fused() ? sum : x, row), line(out, row), line(notes, row));
    }
    for (const PoisonedMatrix* each : {&out_, &notes_, &sum_}) EXPECT_TRUE(each->surroundings_intact());
  }

 private:
  bool fused() const { return c_.op == RowOp::add_norm_quantize; }
  bool reduces() const { return c_.op >= RowOp::sum && c_.op <= RowOp::min; }
  Reduction reduction() const { return static_cast<Reduction>(static_cast<int>(c_.op) - static_cast<int>(RowOp::sum)); }
  std::int64_t out_cols() const { return reduces() ? 1 : c_.k > 0 ? c_.k : c_.cols; }

  std::int64_t note_cols() const {
    if (c_.op != RowOp::quantize && !fused()) return c_.k;
    return c_.group_size < 0 ? 1 : ceil_div(c_.cols, c_.group_size);
  }

  std::vector<float> normal_values(std::int64_t rows) {
    std::vector<float> values(rows * c_.cols);
    std::normal_distribution<float> normal;
    for (float& value : values) value = normal(random_);
    return values;
  }

  void launch() const {
    const std::string& target = target_.name();
    const ConstMatrix x = x_.view();
    const NormOptions norm{.weight = c_.weight ? std::optional(weight_.as_vector()) : std::nullopt,
                           .bias = c_.bias ? std::optional(bias_.as_vector()) : std::nullopt,
                           .eps = kEpsilon,
                           .target = target,
                           .config = c_.config};
    switch (c_.op) {
      case RowOp::quantize:
        return quantize(x, out_.view(), notes_.view(),
                        {.group_size = c_.group_size, .target = target, .config = c_.config});
      case RowOp::sum:
      case RowOp::mean:
      case RowOp::max:
      case RowOp::min: return reduce(x, reduction(), out_.view(), {.target = target, .config = c_.config});
      case RowOp::softmax: return softmax(x, out_.view(), {.target = target, .config = c_.config});
      case RowOp::topk_softmax:
        return topk_softmax(x, out_.view(), notes_.view(),
                            {.renormalize = c_.renormalize, .target = target, .config = c_.config});
      case RowOp::topk: return topk(x, out_.view(), notes_.view(), {.target = target, .config = c_.config});
      case RowOp::layer_norm: return layer_norm(x, out_.view(), norm);
      case RowOp::rms_norm: return rms_norm(x, out_.view(), norm);
      case RowOp::add_norm_quantize:
        return add_rms_norm_quantize(x, residual_.view(), sum_.view(), out_.view(), notes_.view(),
                                     {.weight = norm.weight,
                                      .eps = kEpsilon,
                                      .group_size = c_.group_size,
                                      .target = target,
                                      .config = c_.config});
    }
  }

  void check_row(Line x, Line out, Line notes) const {
    if (reduces()) return expect_values(out, c_.out, {op::expected_reduction(reduction(), x)});
    if (c_.op == RowOp::softmax) return expect_values(out, c_.out, op::expected_softmax(x));
    if (c_.op == RowOp::topk_softmax) return expect_top(c_, x, out, notes);
    if (c_.op == RowOp::quantize) return expect_quantized(c_, out, notes, op::exactly({x.begin(), x.end()}));
    const op::ExpectedRow normal =
        op::expected_norm(c_.op == RowOp::layer_norm, x, wide_values(weight_), wide_values(bias_), kEpsilon);
    fused() ? expect_quantized(c_, out, notes, normal) : expect_values(out, c_.out, normal);
  }

  Target& target_;
  RowCase c_;
  std::int64_t rows_;
  std::mt19937 random_{1};
  PoisonedMatrix x_;
  PoisonedMatrix residual_;
  PoisonedMatrix weight_;
  PoisonedMatrix bias_;
  PoisonedMatrix out_;
  PoisonedMatrix notes_;
  PoisonedMatrix sum_;
};

/// test_targets(), and with KACHEL_TEST_ALL AMD's simulators too.
inline std::vector<Target*> all_targets() {
  std::vector<Target*> targets = test_targets();
  if (!test_all()) return targets;
  for (Target* target : amd_targets()) {
    if (std::ranges::find(targets, target) == targets.end()) targets.push_back(target);
  }
  return targets;
}

inline void check_rows(const std::vector<Target*>& targets, const RowCase& c) {
  SCOPED_TRACE(fmt::format("operator {} on rows of {}, {} to {}, groups of {}, from {} to {}", static_cast<int>(c.op),
                           c.cols, name_of(c.x), name_of(c.out), c.group_size, describe(c.from), describe(c.to)));
  for (Target* target : targets) for_each_completion(*target, [&] { RowRun(*target, c).run_and_check(); });
}

}  // namespace kachel::detail::test
