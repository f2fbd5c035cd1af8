#include "matmul_harness.hpp"

#include <fmt/format.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numbers>

#include "ops/gemm/matmul.hpp"
#include "ops/gemm/reference.hpp"

namespace kachel::detail::test {
namespace {

double bound_for(const Types& types) {
  if (types.c == Type::bf16 || types.a == Type::bf16) return 4e-3;
  if (types.fast_math) return 2e-3;
  return types.c == Type::fp32 && !is_fp8(types.a) ? 1e-6 : 6e-4;
}

std::vector<float> inputs(std::int64_t count, Type type, Data data, std::mt19937& random) {
  if (type != Type::int8 || data == Data::exact) return make_values(count, type, data, random);
  std::vector<float> values(count);
  for (float& value : values) value = static_cast<float>(static_cast<int>(random() % 256) - 128);
  return values;
}

std::vector<float> transposed(const std::vector<float>& values, std::int64_t rows, std::int64_t cols) {
  std::vector<float> result(values.size());
  for (std::int64_t i = 0; i < rows * cols; ++i) result[i % cols * rows + i / cols] = values[i];
  return result;
}

void compare(const Product& p, const std::vector<float>& result, const std::vector<double>& expected) {
  const bool smooth = p.activation != Activation::none && p.activation != Activation::relu;
  if (smooth || (p.data == Data::random && p.types.c != Type::int32)) {
    EXPECT_LT(op::relative_error(result, expected), bound_for(p.types));
    return;
  }
  for (std::size_t i = 0; i < expected.size(); ++i) {
    ASSERT_EQ(result[i], decode(p.types.c, encode(p.types.c, static_cast<float>(expected[i]))))
        << "at row " << i / p.n << ", column " << i % p.n;
  }
}

}  // namespace

const std::vector<Types>& all_types() {
  static const std::vector<Types> types{{Type::bf16},
                                        {Type::fp16},
                                        {Type::fp8, Type::fp8, Type::fp16},
                                        {Type::bf8, Type::bf8, Type::bf16},
                                        {Type::fp8, Type::bf8, Type::fp32},
                                        {Type::bf8, Type::fp8, Type::fp16, true},
                                        {Type::int8, Type::int8, Type::int32},
                                        {Type::fp16, Type::fp8},
                                        {Type::bf16, Type::fp8},
                                        {Type::fp8, Type::fp16, Type::fp16},
                                        {Type::fp8, Type::bf16, Type::bf16},
                                        {Type::bf16, Type::bf8},
                                        {Type::int8, Type::bf16, Type::bf16},
                                        {Type::fp32},
                                        {Type::fp32, Type::fp32, Type::fp32, true}};
  return types;
}

Product Product::in_layout(std::string_view layout) const {
  Product result = *this;
  result.a.column_major = layout.at(0) == 'c';
  result.b.column_major = layout.at(1) == 'c';
  result.c.column_major = layout.at(2) == 'c';
  return result;
}

double activated(Activation activation, double x) {
  switch (activation) {
    case Activation::relu: return std::max(x, 0.0);
    case Activation::gelu: return x * std::erfc(-x / std::numbers::sqrt2) / 2;
    case Activation::gelu_tanh:
      return x / (1 + std::exp(-2 * std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
    case Activation::silu: return x / (1 + std::exp(-x));
    default: return x;
  }
}

void check_product(Target& target, const Product& p) {
  SCOPED_TRACE(fmt::format("{} {}x{}x{} {} x {} -> {}, fast_math {}, a{} b{} c{}, '{}'", target.name(), p.m, p.n, p.k,
                           name_of(p.types.a), name_of(p.types.b), name_of(p.types.c), p.types.fast_math, describe(p.a),
                           describe(p.b), describe(p.c), p.config));
  std::mt19937 random(p.m * 1000003 + p.n * 1009 + p.k);
  const std::vector<float> a_values = inputs(p.m * p.k, p.types.a, p.data, random);
  const std::vector<float> b_values = inputs(p.k * p.n, p.types.b, p.data, random);
  const std::vector<float> old = make_values(p.m * p.n, p.types.c, p.data, random);
  const std::vector<float> bias_values = make_values(p.n, p.bias.value_or(Type::fp32), p.data, random);
  std::vector<double> expected = reference_linear(a_values, transposed(b_values, p.k, p.n), {}, p.m, p.n, p.k);
  for (std::size_t i = 0; i < expected.size(); ++i) {
    expected[i] =
        activated(p.activation, p.alpha * expected[i] + double{p.beta} * old[i] + (p.bias ? bias_values[i % p.n] : 0));
  }

  const PoisonedMatrix a(target, p.types.a, p.m, p.k, a_values, p.a);
  const PoisonedMatrix b(target, p.types.b, p.k, p.n, b_values, p.b);
  const PoisonedMatrix bias(target, p.bias.value_or(Type::fp32), 1, p.n, bias_values);
  MatmulOptions options{.activation = p.activation,
                        .alpha = p.alpha,
                        .beta = p.beta,
                        .fast_math = p.types.fast_math,
                        .config = p.config,
                        .target = target.name()};
  if (p.bias) options.bias = bias.as_vector();
  for_each_completion(target, [&] {
    // With beta = 0 the output starts as NaN, which must not be read.
    const PoisonedMatrix out = p.beta == 0 ? PoisonedMatrix(target, p.types.c, p.m, p.n, p.c)
                                           : PoisonedMatrix(target, p.types.c, p.m, p.n, old, p.c);
    if (p.candidate && options.config.empty()) {
      const MatmulOptions endless = with_endless_workspace(options);
      const auto plan = plan_matmul(a.view(), b.view(), out.view(), endless, target.hardware());
      options.config = candidate_of(plan.problem, target, *p.candidate);
    }
    const std::size_t wanted = p.workspace ? matmul_workspace_bytes(a.view(), b.view(), out.view(), options) : 0;
    const PoisonedMatrix scratch(target, Type::uint8, 1, static_cast<std::int64_t>(wanted));
    options.workspace = p.workspace ? scratch.view().data : nullptr;
    options.workspace_bytes = wanted;
    const CallPlan plan = plan_matmul(a.view(), b.view(), out.view(), options, target.hardware());
    SCOPED_TRACE(to_string(plan.config));
    if (!p.candidate) {
      EXPECT_EQ(plan.copies > 0 || plan.config.unstable.stream_k, p.workspace);
    }
    matmul(a.view(), b.view(), out.view(), options);
    compare(p, out.values(), expected);
    EXPECT_TRUE(out.surroundings_intact());
    EXPECT_TRUE(scratch.surroundings_intact());
  });
}

}  // namespace kachel::detail::test
