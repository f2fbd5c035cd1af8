// The row-wise operators' calls: each checks its arguments, and hands them to the one row-wise kernel.
#include <fmt/format.h>

#include <cmath>
#include <span>

#include "ops/gemm/check.hpp"
#include "ops/row/rows.hpp"

namespace kachel {
namespace detail {
namespace {

struct Named {
  std::string_view name;
  ConstMatrix matrix;
};

void check_float(std::string_view name, Type type) { check_type(name, type, {Type::bf16, Type::fp16, Type::fp32}); }

void check_x(const ConstMatrix& x) {
  check_float("x", x.type);
  check_array("x", x, x.device);
}

/// For an array with a row for each of x.
void check_beside(const ConstMatrix& x, const Named& array, std::int64_t cols, std::string_view because) {
  check_array(array.name, array.matrix, x.device, "x");
  check_shape(array.name, array.matrix, x.rows, cols, because);
}

void check_like(const ConstMatrix& x, const Named& array) { check_beside(x, array, x.cols, "the shape of x"); }

/// Returns it as a matrix, which is empty if there is none.
Named checked_vector(const ConstMatrix& x, std::string_view name, const std::optional<ConstVector>& vector) {
  if (!vector) return {name, {}};
  check_float(name, vector->type);
  if (vector->size != x.cols) {
    throw BadCall(
        fmt::format("{} has {} elements, but it must have one for each column of x, {}", name, vector->size, x.cols));
  }
  check_array(name, as_row(*vector), x.device, "x");
  return {name, as_row(*vector)};
}

void check_memory(std::initializer_list<Named> outputs, std::initializer_list<Named> inputs) {
  for (const Named& output : outputs) {
    check_writable(output.name, output.matrix);
    for (const Named& other : inputs) check_apart(output.name, output.matrix, other.name, other.matrix);
    for (const Named& other : std::span(outputs.begin(), &output)) {
      check_apart(output.name, output.matrix, other.name, other.matrix);
    }
  }
}

void check_epsilon(float epsilon) {
  if (std::isfinite(epsilon) && epsilon >= 0) return;
  throw BadCall(fmt::format("eps is {}. Use a finite number that is not negative, such as 1e-5", epsilon));
}

void check_quantized(const ConstMatrix& x, const Matrix& codes, const Matrix& scales, std::int64_t group_size) {
  if (group_size != kWholeRow && (group_size <= 0 || group_size % 32 != 0)) {
    throw BadCall(fmt::format("group_size is {}. Use a positive multiple of 32, or -1 for a whole row", group_size));
  }
  check_type("codes", codes.type, {Type::fp8, Type::bf8, Type::int8});
  check_type("scales", scales.type, {Type::fp32});
  check_like(x, {"codes", codes});
  check_beside(x, {"scales", scales}, group_size == kWholeRow ? 1 : ceil_div(x.cols, group_size),
               "one for each group of each row of x");
}

RowOp op_for(Reduction reduction) {
  switch (reduction) {
    case Reduction::sum: return RowOp::sum;
    case Reduction::mean: return RowOp::mean;
    case Reduction::max: return RowOp::max;
    case Reduction::min: return RowOp::min;
  }
  throw BadCall(fmt::format("reduction is {}. Use sum, mean, max or min", static_cast<int>(reduction)));
}

void normalise(RowOp op, const ConstMatrix& x, const Matrix& out, const NormOptions& options) {
  check_x(x);
  check_float("out", out.type);
  check_like(x, {"out", out});
  check_epsilon(options.eps);
  check_memory({{"out", out}},
               {{"x", x}, checked_vector(x, "weight", options.weight), checked_vector(x, "bias", options.bias)});
  run_rows({.op = op, .x = x, .weight = options.weight, .bias = options.bias, .out = out, .epsilon = options.eps},
           options.target, options.stream);
}

/// For matrices of one shape and type.
bool same_elements(const ConstMatrix& a, const ConstMatrix& b) {
  return a.data == b.data && (a.rows <= 1 || a.row_stride == b.row_stride) &&
         (a.cols <= 1 || a.col_stride == b.col_stride);
}

}  // namespace
}  // namespace detail

void quantize(const ConstMatrix& x, const Matrix& codes, const Matrix& scales, const QuantizeOptions& options) {
  detail::check_x(x);
  detail::check_quantized(x, codes, scales, options.group_size);
  detail::check_memory({{"codes", codes}, {"scales", scales}}, {{"x", x}});
  detail::run_rows(
      {.op = detail::RowOp::quantize, .x = x, .out = codes, .notes = scales, .group_size = options.group_size},
      options.target, options.stream);
}

void reduce(const ConstMatrix& x, Reduction reduction, const Matrix& out, const RowOptions& options) {
  const detail::RowOp op = detail::op_for(reduction);
  detail::check_x(x);
  if (x.cols == 0 && (reduction == Reduction::max || reduction == Reduction::min)) {
    throw BadCall(fmt::format("x is [{}, 0], and an empty row has no max or min. Give it a column", x.rows));
  }
  detail::check_float("out", out.type);
  detail::check_beside(x, {"out", out}, 1, "one for each row of x");
  detail::check_memory({{"out", out}}, {{"x", x}});
  detail::run_rows({.op = op, .x = x, .out = out}, options.target, options.stream);
}

void softmax(const ConstMatrix& x, const Matrix& out, const RowOptions& options) {
  detail::normalise(detail::RowOp::softmax, x, out, {.stream = options.stream, .target = options.target});
}

void topk_softmax(const ConstMatrix& x, const Matrix& values, const Matrix& indices,
                  const TopkSoftmaxOptions& options) {
  detail::check_x(x);
  detail::check_type("values", values.type, {Type::fp32});
  detail::check_type("indices", indices.type, {Type::int32});
  detail::check_beside(x, {"values", values}, values.cols, "k for each row of x");
  detail::check_beside(x, {"indices", indices}, values.cols, "the shape of values");
  if (values.cols > x.cols) {
    throw BadCall(fmt::format("values has k = {} columns, but x has only {}. Ask for fewer", values.cols, x.cols));
  }
  detail::check_memory({{"values", values}, {"indices", indices}}, {{"x", x}});
  detail::run_rows(
      {.op = detail::RowOp::topk_softmax, .x = x, .out = values, .notes = indices, .renormalize = options.renormalize},
      options.target, options.stream);
}

void layer_norm(const ConstMatrix& x, const Matrix& out, const NormOptions& options) {
  detail::normalise(detail::RowOp::layer_norm, x, out, options);
}

void rms_norm(const ConstMatrix& x, const Matrix& out, const NormOptions& options) {
  if (options.bias) throw BadCall("options.bias is set, but rms_norm has no bias. Leave it out");
  detail::normalise(detail::RowOp::rms_norm, x, out, options);
}

void add_rms_norm_quantize(const ConstMatrix& x, const ConstMatrix& residual, const Matrix& new_residual,
                           const Matrix& codes, const Matrix& scales, const AddRmsNormQuantizeOptions& options) {
  detail::check_x(x);
  for (const detail::Named& each : {detail::Named{"residual", residual}, {"new_residual", new_residual}}) {
    detail::check_type(each.name, each.matrix.type, {x.type});
    detail::check_like(x, each);
  }
  detail::check_quantized(x, codes, scales, options.group_size);
  detail::check_epsilon(options.eps);
  const bool in_place = detail::same_elements(residual, new_residual);
  detail::check_memory({{"new_residual", new_residual}, {"codes", codes}, {"scales", scales}},
                       {{"x", x},
                        {"residual", in_place ? ConstMatrix{} : residual},
                        detail::checked_vector(x, "weight", options.weight)});
  detail::run_rows({.op = detail::RowOp::add_norm_quantize,
                    .x = x,
                    .residual = residual,
                    .weight = options.weight,
                    .out = codes,
                    .new_residual = new_residual,
                    .notes = scales,
                    .group_size = options.group_size,
                    .epsilon = options.eps},
                   options.target, options.stream);
}

}  // namespace kachel
