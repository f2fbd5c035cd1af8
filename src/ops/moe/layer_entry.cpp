// The checks, the reference and the public functions of moe.
#include "kachel/host/moe.hpp"
#include "ops/moe/layer.hpp"
#include "ops/table.hpp"

namespace kachel::detail::op {
namespace {

void check_weights(const Moe& call) {
  for (const auto& [name, weight] : {std::pair{"w1", &call.w}, std::pair{"w2", &call.w2}}) {
    if (weight->info.experts) continue;
    throw BadCall(
        fmt::format("{} has shape {}, with no experts. Pack an [E, N, K] weight", name, shape_text(weight->shape())));
  }
  check_activation(call.activation, call.w.info.gated);
  const std::int64_t hidden = out_cols(call.w.info, call.activation);
  if (call.w2.info.experts != call.experts() || call.w2.info.k != hidden) {
    throw BadCall(fmt::format("w2 has shape {}: it must be ({}, N, {}), for w1 of shape {} and the activation {}",
                              shape_text(call.w2.shape()), call.experts(), hidden, shape_text(call.w.shape()),
                              name_of(call.activation)));
  }
  if (call.w.target != call.w2.target) {
    throw BadCall("w2 is packed for another device or target than w1. Move it to w1's");
  }
}

void check_routing(const Moe& call) {
  check_type(call.ids.name, call.ids.type, {Type::int32});
  check_leading(call.ids.name, call.ids, 1);
  Extents shape = call.x.shape;
  shape.back() = call.slots();
  check_shape(call.ids.name, call.ids, shape, "with the slots of each row of x");
  check_float(call.weights.name, call.weights.type);
  check_shape(call.weights.name, call.weights, shape, "one for each id");
}

/// Says that the values pass through memory in a type.
ExpectedRow stored_in(Type type, ExpectedRow row) {
  const double half_a_unit = std::ldexp(1.0, -1 - format_of(type).mantissa_bits);
  const double least = std::ldexp(half_a_unit, 1 - format_of(type).bias);
  for (Expected& each : row) each.slack += half_a_unit * (std::abs(each.value) + each.slack) + least;
  return row;
}

}  // namespace

Parameters Moe::parameters() {
  return {input("x", &Moe::x).by_rows(),
          input("x_scales", &Moe::x_scales).optional().by_rows(),
          value("x_format", &Moe::x_format),
          value("x_group_size", &Moe::x_group_size),
          value("w1", &Moe::w),
          value("w2", &Moe::w2),
          input("ids", &Moe::ids).by_rows(),
          input("weights", &Moe::weights).by_rows(),
          value("activation", &Moe::activation),
          input("bias1", &Moe::bias).optional(),
          input("bias2", &Moe::bias2).optional(),
          output("out", &Moe::out).by_rows(),
          value("out_dtype", &Moe::out_dtype)};
}

Type Moe::hidden_type() const {
  if (is_half(x.type)) return x.type;
  const Type codes = format_traits(w2.info.format).codes;
  return is_half(codes) ? codes : Type::bf16;
}

LinearCall Moe::second_product() const {
  return {.x = Sampler::array(hidden_type(), {0, w2.info.k}), .w = w2, .bias = bias2};
}

void Moe::check(Results& results) {
  check_weights(*this);
  const Type type = result_type(out, out_dtype, usual_result());
  check_operands(type);
  second_product().check_operands(type);
  check_routing(*this);
  Sizes shape = results.shape_of(x);
  shape.back() = w2.info.n;
  results.define(out, type, shape);
}

ExpectedRow Moe::reference(const Array& /*result*/, const Extents& index) const {
  const std::vector<double> chosen = row_at(ids, index);
  const std::vector<double> factors = row_at(weights, index);
  ExpectedRow sums(w2.info.n);
  for (std::size_t slot = 0; slot < chosen.size(); ++slot) {
    const auto expert = static_cast<std::int64_t>(chosen[slot]);
    if (expert < 0 || expert >= experts()) continue;
    const ExpectedRow hidden = stored_in(hidden_type(), reference_for(row_of_x(index), {expert}));
    const ExpectedRow row = stored_in(out.type, second_product().reference_for(hidden, {expert}));
    for (std::size_t col = 0; col < row.size(); ++col) {
      sums[col].value += factors[slot] * row[col].value;
      sums[col].slack += std::abs(factors[slot]) * (row[col].slack + 1e-6 * std::abs(row[col].value));
    }
  }
  return sums;
}

double Moe::operations() const {
  const auto each = static_cast<double>(w.info.n * w.info.k) + static_cast<double>(w2.info.n * w2.info.k);
  return 2 * static_cast<double>(count_elements(ids.shape)) * each;
}

/// A gate multiplies two results of the first product, whose errors add.
double Moe::error_bound() const {
  return 2 * op::error_bound({x.type, hidden_type(), false, w.info.k}) +
         op::error_bound({hidden_type(), out.type, false, w2.info.k});
}

Moe Moe::sample(Sampler& draw) {
  const std::int64_t width = draw.extent({140, 1024, 4096, 128});
  const std::int64_t hidden = draw.extent({70, 256, 2048, 128});
  const bool gated = !draw.one_in(4);
  // An extent that a test has chosen must not overflow when it is doubled.
  WeightInfo first = sample_weight(draw, gated && hidden < 1 << 30 ? 2 * hidden : hidden, width);
  first.gated = first.n != hidden || (gated && hidden == 0);
  first.experts = draw.is_large() ? draw.pick({8, 16, 32}) : draw.between(1, 5);
  WeightInfo second = first;
  second.n = width;
  second.k = hidden;
  second.gated = false;
  const Extents leading = draw.leading({12, 1, 4096});
  const std::int64_t slots = draw.extent({3, 2, 8});
  Moe call{LinearCall::sample(draw, first, leading),
           {second},
           Sampler::array(Type::int32, leading, {slots}),
           Sampler::array(draw.pick({Type::fp32, Type::fp32, Type::bf16}), leading, {slots})};
  if (call.bias) call.bias2 = Sampler::array(Type::bf16, {*first.experts, width});
  return call;
}

std::optional<double> Moe::sample_value(const Array& input, std::int64_t index, double uniform) const {
  if (&input == &ids) return std::floor(uniform * static_cast<double>(experts()));
  return LinearCall::sample_value(input, index, uniform);
}

Operators moe_operators() { return operators_of<Moe>(); }

namespace {

Moe call_of(const ConstTensor& x, const PackedWeight& w1, const PackedWeight& w2, const ConstTensor& ids,
            const ConstTensor& weights, const Tensor& out, const MoeOptions& options) {
  return {{.x = x,
           .x_scales = options.x_scales,
           .x_group_size = options.x_group_size,
           .w = argument_of(w1),
           .bias = options.bias1,
           .activation = options.activation,
           .out = out},
          argument_of(w2),
          ids,
          weights,
          options.bias2};
}

}  // namespace
}  // namespace kachel::detail::op

void kachel::moe(const ConstTensor& x, const PackedWeight& w1, const PackedWeight& w2, const ConstTensor& ids,
                 const ConstTensor& weights, const Tensor& out, const MoeOptions& options) {
  detail::op::run(detail::op::call_of(x, w1, w2, ids, weights, out, options), options);
}

std::size_t kachel::moe_workspace_bytes(const ConstTensor& x, const PackedWeight& w1, const PackedWeight& w2,
                                        const ConstTensor& ids, const ConstTensor& weights, const Tensor& out,
                                        const MoeOptions& options) {
  detail::op::Moe call = detail::op::call_of(x, w1, w2, ids, weights, out, options);
  return detail::op::rehearse(call, detail::op::run_options(options)).scratch_bytes;
}
