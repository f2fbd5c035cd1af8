#include "harness.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "ops/gemm/linear.hpp"
#include "ops/gemm/plan.hpp"
#include "ops/gemm/reference.hpp"

namespace kachel::detail::test {
namespace {

/// Which expert each row goes to, or -1.
std::vector<int> experts_of_rows(const Case& c) {
  std::vector<int> experts(c.offsets.empty() ? c.m : 0, 0);
  for (int expert = 0; expert < std::ssize(c.offsets); ++expert) {
    while (std::ssize(experts) < std::min<std::int64_t>(c.offsets[expert], c.m)) experts.push_back(expert);
  }
  experts.resize(c.m, -1);
  return experts;
}

/// An x, with the scales of an 8-bit one.
struct Activations {
  std::vector<float> codes;
  std::vector<float> values;
  std::vector<float> scales = {};
  std::int64_t scale_rows = 0;
  std::int64_t scale_cols = 0;
};

Activations make_activations(const Case& c, std::mt19937& random) {
  const std::vector<float> codes = make_values(c.m * c.k, c.a, c.data, random);
  Activations x{codes, codes};
  if (is_half(c.a)) return x;
  const std::int64_t length = c.x_group_size > 0 ? c.x_group_size : std::max<std::int64_t>(c.k, 1);
  x.scale_rows = c.x_group_size == 0 ? 1 : c.m;
  x.scale_cols = c.x_group_size > 0 ? ceil_div(c.k, length) : 1;
  x.scales = make_scales(x.scale_rows * x.scale_cols, c.data, Type::fp32,
                         c.a == Type::int8 && c.data == Data::random ? -6 : 0, random);
  for (std::int64_t i = 0; i < c.m * c.k; ++i)
    x.values[i] *= x.scales[i / c.k % x.scale_rows * x.scale_cols + i % c.k / length];
  return x;
}

/// NaN in the rows that no expert has.
std::vector<double> expected_of(const Case& c, std::span<const float> x, std::span<const float> weight,
                                std::span<const float> bias) {
  const std::int64_t cols = c.swiglu ? c.n / 2 : c.n;
  std::vector<double> expected(c.m * cols, std::nan(""));
  const std::vector<int> experts = experts_of_rows(c);
  for (std::int64_t row = 0; row < c.m && experts[row] >= 0; ++row) {
    const std::vector<double> sums =
        reference_linear(x.subspan(row * c.k, c.k), weight.subspan(experts[row] * c.n * c.k, c.n * c.k),
                         bias.empty() ? bias : bias.subspan(experts[row] * c.n, c.n), 1, c.n, c.k);
    for (std::int64_t col = 0; col < cols; ++col) {
      expected[row * cols + col] = c.swiglu ? sums[col] / (1 + std::exp(-sums[col])) * sums[cols + col] : sums[col];
    }
  }
  return expected;
}

void compare(const Case& c, std::span<const float> result, std::span<const double> expected) {
  const std::size_t used =
      std::ranges::find_if(expected, [](double value) { return std::isnan(value); }) - expected.begin();
  EXPECT_TRUE(std::ranges::all_of(result.subspan(used), [](float value) { return std::isnan(value); }))
      << "rows past the last offset were written";
  if (c.data == Data::random || c.swiglu) {
    EXPECT_LT(op::relative_error(result.first(used), expected.first(used)), op::error_bound({c.a, c.c}));
    return;
  }
  for (std::size_t i = 0; i < used; ++i) {
    ASSERT_EQ(result[i], rounded(c.c, expected[i])) << "at row " << i / c.n << ", column " << i % c.n;
  }
}

}  // namespace

std::string describe(const Case& c) {
  return fmt::format(
      "{}x{}x{} a={} in groups of {}, format={} c={} group={}x{} grouping {} scale={}*2^{} zeros={} sparse={} gated={} "
      "swiglu={} fast_math={} offsets=[{}] bias={} {} x{} out{} others{} config '{}'",
      c.m, c.n, c.k, name_of(c.a), c.x_group_size, detail::name_of(c.format), name_of(c.c), c.group_rows, c.group_size,
      static_cast<int>(c.grouping), name_of(c.scale), c.scale_exponent, c.zeros, c.sparse, c.gated, c.swiglu,
      c.fast_math, fmt::join(c.offsets, " "), c.bias ? name_of(*c.bias) : "none",
      c.data == Data::exact ? "exact" : "random", describe(c.x), describe(c.out), describe(c.others), c.config);
}

std::vector<float> make_scales(std::int64_t count, Data data, Type type, int exponent, std::mt19937& random) {
  std::uniform_real_distribution<float> fraction(0.5F, 1.0F);
  std::vector<float> scales(count);
  for (float& scale : scales) {
    const float size = data == Data::exact ? 1.0F / static_cast<float>(1U << random() % 3) : fraction(random);
    scale = rounded(type, std::ldexp(random() % 8 == 0 ? -size : size, exponent));
  }
  return scales;
}

std::string candidate_of(const Problem& problem, const Target& target, std::size_t number) {
  const std::vector<Config> configs = candidates(as_planned(problem), target.hardware(), {});
  return to_string(configs[number % configs.size()]);
}

PackOptions options_for(const Target& target) { return {.target = target.name()}; }

void check(Target& target, const Case& c) {
  SCOPED_TRACE(target.name() + " " + describe(c));
  std::mt19937 random(c.m * 1000003 + c.n * 1009 + c.k);
  const TestWeight weight = make_weight(target, c, random);
  const Activations activations = make_activations(c, random);
  const std::int64_t biases = c.bias ? c.n * std::max<std::int64_t>(std::ssize(c.offsets), 1) : 0;
  const std::vector<float> bias_values = make_values(biases, c.bias.value_or(c.c), c.data, random);
  const std::vector<double> expected = expected_of(c, activations.values, weight.values, bias_values);

  const PoisonedMatrix x(target, c.a, c.m, c.k, activations.codes, c.x);
  const PoisonedMatrix x_scales(target, Type::fp32, activations.scale_rows, activations.scale_cols, activations.scales,
                                c.others);
  const PoisonedMatrix bias(target, c.bias.value_or(c.c), 1, biases, bias_values, c.others);
  const DeviceArray<std::int32_t> offsets(target, c.offsets);
  LinearOptions options{.activation = c.swiglu ? Activation::swiglu : Activation::none,
                        .x_group_size = c.x_group_size > 0 ? c.x_group_size : -1,
                        .fast_math = c.fast_math,
                        .config = c.config};
  if (c.bias) options.bias = bias.as_vector();
  if (!is_half(c.a)) options.x_scales = x_scales.view();
  for_each_completion(target, [&] {
    const PoisonedMatrix out(target, c.c, c.m, c.swiglu ? c.n / 2 : c.n, c.out);
    if (c.candidate && options.config.empty()) {
      const auto plan = plan_linear(x.view(), weight.packed, out.view(), with_endless_workspace(options));
      options.config = candidate_of(plan.problem, target, *c.candidate);
    }
    const std::size_t asked = c.workspace ? linear_workspace_bytes(x.view(), weight.packed, out.view(), options) : 0;
    options.workspace_bytes = std::min(asked, c.most_workspace);
    const PoisonedMatrix scratch(target, Type::uint8, 1, static_cast<std::int64_t>(options.workspace_bytes));
    options.workspace = scratch.view().data;
    SCOPED_TRACE(to_string(plan_linear(x.view(), weight.packed, out.view(), options).config));
    if (c.offsets.empty()) {
      linear(x.view(), weight.packed, out.view(), options);
    } else {
      grouped_linear(x.view(), weight.packed, {offsets.data(), Type::int32, target.device(), std::ssize(c.offsets)},
                     out.view(), options);
    }
    compare(c, out.values(), expected);
    EXPECT_TRUE(out.surroundings_intact() && scratch.surroundings_intact());
  });
}

void check_on_all_targets(const Case& c) {
  for (Target* target : gemm_targets()) check(*target, c);
}

}  // namespace kachel::detail::test
