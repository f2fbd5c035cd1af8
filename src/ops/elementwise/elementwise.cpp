// elementwise: a caller's expression of arrays that broadcast.
#include <fmt/ranges.h>

#include <ranges>

#include "kachel/ops/elementwise/operands.hpp"
#include "op/entry.hpp"
#include "ops/elementwise/map.hpp"
#include "ops/table.hpp"

namespace kachel::detail::op {
namespace {

/// A float holds every value of these exactly.
void check_element_type(ArgumentName name, Type type) {
  check_type(name, type,
             {Type::bf16, Type::fp16, Type::fp32, Type::fp8, Type::bf8, Type::fp8_fnuz, Type::bf8_fnuz, Type::int8,
              Type::uint8});
}

/// Of two types of one width, neither holds the other's values, but a type of twice the width holds both.
Type widest_of(const ArrayList& arrays) {
  const Type widest =
      std::ranges::max_element(arrays, {}, [](const Array& array) { return array ? bits_of(array.type) : 0; })->type;
  const auto is_rival = [&](const Array& array) {
    return array && array.type != widest && bits_of(array.type) == bits_of(widest);
  };
  if (std::ranges::none_of(arrays, is_rival)) return widest;
  return bits_of(widest) == 8 ? Type::fp16 : Type::fp32;
}

bool is_identifier(std::string_view name) {
  const auto is_letter = [](char c) { return c == '_' || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z'); };
  return !name.empty() && is_letter(name[0]) &&
         std::ranges::all_of(name, [&](char c) { return is_letter(c) || (c >= '0' && c <= '9'); });
}

void check_counts(const ArrayList& operands) {
  const auto numbers = std::ranges::count_if(operands, [](const Array& each) { return each.number.has_value(); });
  const auto arrays = std::ssize(operands) - numbers;
  if (arrays == 0 || arrays > kMostMapInputs) {
    throw BadCall(
        fmt::format("the expression has {} arrays. Give it from 1 to {}, each by name", arrays, kMostMapInputs));
  }
  if (numbers > kMostMapNumbers) {
    throw BadCall(fmt::format("the expression has {} numbers. Give it up to {}, and write the others into its text",
                              numbers, kMostMapNumbers));
  }
}

/// The host cannot evaluate just any expression, so samples take theirs from these.
struct KnownExpression {
  std::string_view text;
  double (*value)(double a, double b);
};

constexpr std::array kKnownExpressions{
    KnownExpression{"a > 0 ? a * b : b - 1", [](double a, double b) { return a > 0 ? a * b : b - 1; }},
    KnownExpression{"a + b", [](double a, double b) { return a + b; }},
    KnownExpression{"silu(a) * b", [](double a, double b) { return activated(Activation::silu, a) * b; }}};

struct ElementwiseCall {
  std::string expression;
  ArrayList arrays = {};  ///< Some may be numbers.
  Array out = {};
  std::optional<Type> out_dtype = {};

  static constexpr std::string_view kName = "elementwise";

  static Parameters parameters() {
    return {value("expression", &ElementwiseCall::expression), input("arrays", &ElementwiseCall::arrays).named(),
            output("out", &ElementwiseCall::out).in_place_of("arrays"),
            value("out_dtype", &ElementwiseCall::out_dtype)};
  }

  void check(Results& results) {
    check_counts(arrays);
    Sizes shape;
    for (const Array& array : arrays) {
      if (!is_identifier(array.name.base)) {
        throw BadCall(
            fmt::format("an array is called '{}'. Name it with letters, digits and underscores", array.name.base));
      }
      if (array.number) continue;
      check_element_type(array.name, array.type);
      if (shape.empty()) shape = results.shape_of(array);
      if (std::ranges::equal(shape, array.shape, {}, &Size::value)) continue;
      const std::optional<Sizes> both = broadcast(shape, results.shape_of(array));
      if (!both) {
        throw BadCall(fmt::format(
            "{} has shape {}, which does not broadcast with the arrays before it. Make each extent equal or 1",
            array.name.text(), shape_text(array.shape)));
      }
      shape = *both;
    }
    const Type type = result_type(out, out_dtype, widest_of(arrays));
    check_element_type(out ? "out" : "out_dtype", type);
    results.define(out, type, shape);
  }

  void launch(Launcher& launcher) const { launch_expression(launcher, expression, arrays, out); }

  ExpectedRow reference(const Array& /*result*/, const Extents& index) const {
    const auto* known = std::ranges::find(kKnownExpressions, expression, &KnownExpression::text);
    if (known == kKnownExpressions.end() || arrays.size() != 2) {
      throw BadCall(fmt::format("there is a reference only for these expressions of a and b: {}",
                                fmt::join(kKnownExpressions | std::views::transform(&KnownExpression::text), "; ")));
    }
    ExpectedRow row(out.shape.empty() ? 1 : out.shape.back());
    for (std::size_t col = 0; col < row.size(); ++col) {
      Extents place = index;
      if (!out.shape.empty()) place.push_back(static_cast<std::int64_t>(col));
      const auto of = [&](const Array& array) {
        return array.number ? *array.number : element_at(array, broadcast_index(array.shape, place));
      };
      const double value = known->value(of(arrays[0]), of(arrays[1]));
      row[col] = {value, 0x1p-20 * std::abs(value)};
    }
    return row;
  }

  static ElementwiseCall sample(Sampler& draw) {
    const Type type = draw.float_type();
    Array a = Sampler::array(type, draw.leading({20, 1024, 16384}), {draw.extent({300, 1024, 8192})});
    Array b = Sampler::array(type, draw.one_in(2) ? a.shape : Extents{a.shape.back()});
    a.name = "a";
    b.name = "b";
    return {std::string(kKnownExpressions.at(draw.between(0, kKnownExpressions.size() - 1)).text), {a, b}};
  }
};

}  // namespace

Operators elementwise_operators() { return operators_of<ElementwiseCall>(); }

}  // namespace kachel::detail::op

void kachel::elementwise(std::string_view expression, const std::vector<NamedTensor>& arrays, const Tensor& out,
                         const MapOptions& options) {
  elementwise(expression, arrays, {}, out, options);
}

void kachel::elementwise(std::string_view expression, const std::vector<NamedTensor>& arrays,
                         const std::vector<NamedNumber>& numbers, const Tensor& out, const MapOptions& options) {
  detail::op::ElementwiseCall call{.expression = std::string(expression), .out = out};
  for (const NamedTensor& array : arrays) call.arrays.emplace_back(array.tensor).name = array.name;
  for (const NamedNumber& number : numbers) {
    call.arrays.emplace_back().name = number.name;
    call.arrays.back().number = number.value;
  }
  detail::op::run(std::move(call), options);
}
