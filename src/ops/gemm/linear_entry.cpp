// The checks and the launches of linear and grouped_linear.
#include "ops/gemm/linear_entry.hpp"

#include "kachel/gemm/config_error.hpp"
#include "op/groups.hpp"
#include "ops/gemm/copies.hpp"
#include "ops/gemm/function.hpp"
#include "ops/gemm/linear.hpp"
#include "ops/gemm/slices.hpp"
#include "ops/table.hpp"
#include "ops/weight/described.hpp"
#include "runtime/sim_target.hpp"

namespace kachel::detail::op {
namespace {

bool is_code(Type type) { return is_fp8(type) || type == Type::int8; }

bool covers_rows(std::int64_t group_size, std::int64_t k) { return group_size == kWholeRow || group_size >= k; }

bool is_one_scale(const Array& scales) { return scales.rank() <= 2 && count_elements(scales.shape) == 1; }

void check_x(LinearCall& call) {
  Array& x = call.x;
  if (call.x_format && x.type == Type::uint8 && is_fp8(*call.x_format)) x.type = *call.x_format;
  if (call.x_format && x.type != *call.x_format) {
    throw BadCall(fmt::format("x has codes of type {0} and the format {1}. Give codes of {1}", name_of(x.type),
                              name_of(*call.x_format)));
  }
  if (is_code(x.type) && !call.x_scales) {
    throw BadCall(
        fmt::format("x has type {}, so it holds codes. Give their scales too, as quantize does", name_of(x.type)));
  }
  if (x.rank() == 0 || x.shape.back() != call.w.info.k) {
    throw BadCall(fmt::format("x has shape {} and the weight has shape {}: the last dimension of x must be {}",
                              shape_text(x.shape), shape_text(call.w.shape()), call.w.info.k));
  }
  check_leading(x.name, x, 1);
}

void check_x_scales(const LinearCall& call) {
  const Array& scales = call.x_scales;
  if (!scales) return;
  if (is_half(call.x.type)) {
    throw BadCall(fmt::format("x has type {}, which takes no x_scales. Leave them out", name_of(call.x.type)));
  }
  const std::int64_t size = call.x_group_size.value_or(kWholeRow);
  const std::int64_t k = call.w.info.k;
  if (size <= 0 || size < k) check_group_size("x's group size", size);
  check_type(scales.name, scales.type, {Type::fp32});
  if (covers_rows(size, k) && is_one_scale(scales)) return;
  Extents shape = call.x.shape;
  // Without columns, groups of any size are none.
  const bool has_none = k == 0 && scales.rank() > 0 && scales.shape.back() == 0;
  shape.back() = has_none ? 0 : covers_rows(size, k) ? 1 : ceil_div(k, size);
  check_shape(scales.name, scales, shape, "one for each row and group");
}

void check_bias(const Array& bias, const WeightInfo& weight) {
  if (!bias) return;
  check_float(bias.name, bias.type);
  if (!weight.experts) {
    check_shape(bias.name, bias, {weight.n}, "one for each row of the weight");
  } else if (bias.shape != Extents{*weight.experts, weight.n}) {
    check_shape(bias.name, bias, {weight.n},
                fmt::format("or ({}, {}) for one of each expert's own", *weight.experts, weight.n));
  }
}

/// A graph replays this launch with whatever update() brings, so the weight must know what the graph relies on.
void remember_capture(const Launcher& launcher, const Config& config, Weight& weight) {
  if (launcher.target() == nullptr || !launcher.target()->is_capturing(launcher.stream())) return;
  weight.captured = true;
  if (!dequantizes(config) && !folds_exponents(config)) return;
  std::atomic<Scaling>& in_a_graph = weight.ways_for(config.a).in_a_graph;
  const Scaling way = config.unstable.scaling;
  Scaling known = in_a_graph;
  while (way < known) {
    if (in_a_graph.compare_exchange_weak(known, way)) break;
  }
}

void launch_in_slices(Launcher& launcher, const Call& call) {
  const Slicing slicing = slicing_for(launcher, call);
  if (slicing.workspace_bytes > 0 && launcher.scratch(slicing.workspace_bytes) == nullptr) {
    refuse_without_room_to_gather();
  }
  for (std::int64_t first = 0; first < call.c.rows; first += slicing.rows) {
    remember_capture(launcher, launch_gemm(launcher, slice_of(call, first, slicing.rows)), *call.weight);
  }
}

}  // namespace

WeightOfCall::WeightOfCall(const WeightArgument& w, const Hardware& hardware) : weight_(w.packed) {
  if (weight_ != nullptr) return;
  weight_ = &imagined_.emplace(imagined_weight(w.info, {}, sim_target(hardware.arch), imagined_address(1 << 14)));
}

void launch_packed(Launcher& launcher, const Call& call) {
  launcher.allow(call.weight->region(false));
  if (can_slice(call, launcher.constraints())) {
    launch_in_slices(launcher, call);
  } else {
    remember_capture(launcher, launch_gemm(launcher, call), *call.weight);
  }
}

void check_linear_types(const WeightInfo& weight, Type x, Type out) {
  const Type codes = format_traits(weight.format).codes;
  // Only quantize makes a useful x of 8 bits, so the advice leaves those out.
  if (!is_code(x)) check_type("x", x, {Type::bf16, Type::fp16});
  if (is_half(codes) && x != codes) {
    throw BadCall(
        fmt::format("x has type {0}, but the weight has format {1}. Convert x to {1}, or pack the weight as {0}",
                    name_of(x), name_of(weight.format)));
  }
  if (x == Type::int8 && codes == Type::int4 && !weight.two_level) {
    throw BadCall(
        "x has type int8, but the weight has format int4. Give x in bf16, fp16 or fp8, or pack the weight for int8 "
        "activations");
  }
  if (!can_multiply_packed(x, codes, weight.two_level)) {
    throw BadCall(fmt::format("x has type {}, but the weight has format {}. Give x in bf16, fp16 or {}", name_of(x),
                              name_of(weight.format), codes == Type::int8 ? "int8" : "fp8"));
  }
  check_float("out", out);
}

std::int64_t checked_x_group(const WeightPlan& weight, Type x, std::int64_t size) {
  if (size <= 0 || size < weight.info.k) check_group_size("x's group size", size);
  const bool whole_rows = covers_rows(size, weight.info.k);
  if (!whole_rows && weight.is_permuted()) {
    throw BadCall(fmt::format("x's group size is {}, but this weight's group_index mixes the columns. Use -1", size));
  }
  if (x == Type::int8 && weight.packing.scale_group == 16) {
    throw BadCall("x has type int8, but this weight's scales change after 16 values. Give x in bf16 or fp16");
  }
  if (x == Type::int8 && whole_rows && !weight.packing.has_groups() && weight.info.k > kLongestInt8Sum) {
    throw BadCall(
        fmt::format("x has K = {}, but int8 products are summed in int32, which can wrap above K = {}. Give x "
                    "a group size",
                    weight.info.k, kLongestInt8Sum));
  }
  return whole_rows ? kWholeRow : size;
}

Parameters LinearCall::parameters(bool grouped) {
  using Self = LinearCall;
  Parameters all{input("x", &Self::x).by_rows(),
                 input("x_scales", &Self::x_scales).optional().by_rows(),
                 value("x_format", &Self::x_format),
                 value("x_group_size", &Self::x_group_size),
                 value("w", &Self::w),
                 input("offsets", &Self::offsets),
                 input("bias", &Self::bias).optional(),
                 value("activation", &Self::activation),
                 output("out", &Self::out),
                 value("out_dtype", &Self::out_dtype),
                 value("fast_math", &Self::fast_math),
                 input("epilogue.inputs", &Self::epilogue_inputs).cpp_only()};
  std::ranges::find(all, "out", &Parameter::name)->is_by_rows = !grouped;
  if (!grouped) all.erase(std::ranges::find(all, "offsets", &Parameter::name));
  return all;
}

void LinearCall::check_experts(bool grouped) const {
  const auto weight = [&] { return shape_text(w.shape()); };
  if (!grouped && w.info.experts) {
    throw BadCall(fmt::format("the weight has shape {}, so it holds experts: use grouped_linear", weight()));
  }
  if (!grouped) return;
  if (!w.info.experts) {
    throw BadCall(
        fmt::format("the weight has shape {}, with no experts: pack an [E, N, K] weight, or use linear", weight()));
  }
  if (x.rank() != 2) {
    throw BadCall(
        fmt::format("x has shape {}: it must be [M, K], with the rows sorted by expert", shape_text(x.shape)));
  }
  check_type(offsets.name, offsets.type, {Type::int32});
  check_shape(offsets.name, offsets, {*w.info.experts}, "one for each expert");
}

Type LinearCall::usual_result() const { return is_code(x_format.value_or(x.type)) ? Type::bf16 : x.type; }

void LinearCall::check_operands(Type result) {
  check_x(*this);
  check_linear_types(w.info, x.type, result);
  check_activation(activation, w.info.gated);
  check_x_scales(*this);
  if (x_scales && w.packed != nullptr) checked_x_group(w.packed->internals(), x.type, x_group_size.value_or(kWholeRow));
  check_bias(bias, w.info);
}

void LinearCall::check(Results& results, bool grouped) {
  check_experts(grouped);
  const Type type = result_type(out, out_dtype, usual_result());
  check_operands(type);
  Sizes shape = results.shape_of(x);
  shape.back() = out_cols(w.info, activation);
  results.define(out, type, shape);
  check_function("epilogue", epilogue, epilogue_inputs, out);
}

Tensor LinearCall::scales_of_rows() const {
  if (!is_one_scale(x_scales)) return x_scales;
  Extents shape = x.shape;
  shape.back() = 1;
  Extents strides;
  strides.resize(x.rank());
  return {x_scales.data, x_scales.type, x_scales.device, shape, strides};
}

Call LinearCall::product_of(Weight& weight, const Matrix& rows_of_x, const Matrix& rows_of_out,
                            const Matrix& scales) const {
  Call call{.a = ConstMatrix(rows_of_x),
            .weight = &weight,
            .c = ConstMatrix(rows_of_out),
            .k = w.info.k,
            .offsets = offsets.optional_vector(),
            .clears_rest = offsets && out.is_fresh(),
            .of_c = function_of(epilogue, epilogue_inputs),
            .activation = activation,
            .fast_math = fast_math};
  if (bias) {
    call.bias = ConstVector{bias.data, bias.type, bias.device, w.info.n, bias.strides.back()};
    call.bias_expert_stride = bias.rank() == 2 ? bias.strides[0] : 0;
  }
  if (x_scales) {
    call.a_scales = scales;
    call.a_group_size = checked_x_group(weight, x.type, x_group_size.value_or(kWholeRow));
  }
  return call;
}

void LinearCall::launch(Launcher& launcher) const {
  const WeightOfCall weight(w, launcher.hardware());
  const Tensor scales = x_scales ? scales_of_rows() : Tensor();
  const std::array<const Tensor*, 3> tensors{&x, &out, x_scales ? &scales : nullptr};
  for_each_matrix(launcher, tensors, [&](Launcher& each, const std::array<Matrix, 3>& matrices) {
    launch_packed(each, product_of(*weight, matrices[0], matrices[1], matrices[2]));
  });
}

std::vector<KernelSource> LinearCall::kernels_for_other_sizes(const Hardware& hardware,
                                                              std::string_view constraints) const {
  if (w.info.n == 0) return {};
  const WeightOfCall weight(w, hardware);
  const LinearOptions options{
      .activation = activation, .x_group_size = x_group_size.value_or(kWholeRow), .fast_math = fast_math};
  Problem problem = contiguous_problem(1, *weight, x.type, out.type, options);
  (*weight).describe_in(problem);
  return kernels_for_every_m(problem, hardware, detail::Constraints(constraints));
}

Operators linear_operators() { return operators_of<Linear<false>, Linear<true>>(); }

}  // namespace kachel::detail::op
