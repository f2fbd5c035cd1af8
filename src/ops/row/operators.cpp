// The entries of the norms, the softmaxes and reduce.
#include "ops/moe/router.hpp"
#include "ops/row/reduce.hpp"
#include "ops/row/reference.hpp"
#include "ops/row/rows.hpp"
#include "ops/table.hpp"

namespace kachel::detail::op {

KACHEL_VALUE_NAMES(Reduction, "sum", "mean", "max", "min")

namespace {

void define_floats(Results& results, Array& out, const std::optional<Type>& out_dtype, Type usual, const Sizes& shape) {
  const Type type = result_type(out, out_dtype, usual);
  check_float(out.name, type);
  results.define(out, type, shape);
}

struct Softmax {
  Array x;
  Array out = {};
  std::optional<Type> out_dtype = {};

  static constexpr std::string_view kName = "softmax";

  static Parameters parameters() {
    return {input("x", &Softmax::x).by_rows(), output("out", &Softmax::out).by_rows(),
            value("out_dtype", &Softmax::out_dtype)};
  }

  void check(Results& results) {
    check_rows(x);
    define_floats(results, out, out_dtype, x.type, results.shape_of(x));
  }

  void launch(Launcher& launcher) const { launch_rows({.op = RowOp::softmax, .x = &x, .out = &out}, launcher); }

  ExpectedRow reference(const Array& /*result*/, const Extents& index) const {
    return expected_softmax(row_at(x, index));
  }

  static Softmax sample(Sampler& draw) { return {sample_rows(draw)}; }
};

template <bool Centred>
struct Norm {
  Array x;
  Array weight = {};
  Array bias = {};
  float eps = 1e-5F;
  Array out = {};
  std::optional<Type> out_dtype = {};

  static constexpr std::string_view kName = Centred ? "layer_norm" : "rms_norm";

  static Parameters parameters() {
    Parameters all{input("x", &Norm::x).by_rows(), input("weight", &Norm::weight).optional(), value("eps", &Norm::eps),
                   output("out", &Norm::out).by_rows(), value("out_dtype", &Norm::out_dtype)};
    if (Centred) all.insert(all.begin() + 2, input("bias", &Norm::bias).optional());
    return all;
  }

  void check(Results& results) {
    check_rows(x);
    check_for_each_column(weight, x);
    check_for_each_column(bias, x);
    check_epsilon(eps);
    define_floats(results, out, out_dtype, x.type, results.shape_of(x));
  }

  void launch(Launcher& launcher) const {
    launch_rows({.op = Centred ? RowOp::layer_norm : RowOp::rms_norm,
                 .x = &x,
                 .weight = weight.optional_vector(),
                 .bias = bias.optional_vector(),
                 .out = &out,
                 .epsilon = eps},
                launcher);
  }

  ExpectedRow reference(const Array& /*result*/, const Extents& index) const {
    return expected_norm(Centred, row_at(x, index), values_of(weight), values_of(bias), eps);
  }

  static Norm sample(Sampler& draw) {
    Norm call{sample_rows(draw)};
    if (draw.is_large() || !draw.one_in(4)) {
      call.weight = Sampler::array(call.x.type, {call.x.shape.back()});
      if (Centred) call.bias = call.weight;
    }
    return call;
  }
};

struct Reduce {
  Array x;
  Reduction reduction = Reduction::sum;
  Array out = {};
  std::optional<Type> out_dtype = {};

  static constexpr std::string_view kName = "reduce";

  static Parameters parameters() {
    return {input("x", &Reduce::x).by_rows(), value("reduction", &Reduce::reduction), output("out", &Reduce::out),
            value("out_dtype", &Reduce::out_dtype)};
  }

  void check(Results& results) {
    check_rows(x);
    if (x.shape.back() == 0 && (reduction == Reduction::max || reduction == Reduction::min)) {
      throw BadCall(
          fmt::format("x has shape {}, and an empty row has no max or min. Give it a column", shape_text(x.shape)));
    }
    define_floats(results, out, out_dtype, x.type, results.shape_of(x).first(x.rank() - 1));
  }

  void launch(Launcher& launcher) const {
    constexpr std::array kOps{RowOp::sum, RowOp::mean, RowOp::max, RowOp::min};
    launch_reduction(kOps.at(static_cast<std::size_t>(reduction)), x, out, launcher);
  }

  ExpectedRow reference(const Array& /*result*/, const Extents& index) const {
    if (out.rank() == 0) return {expected_reduction(reduction, row_at(x, {}))};
    ExpectedRow row;
    Extents of_x = index;
    for (of_x.push_back(0); of_x.back() < out.shape.back(); ++of_x.back()) {
      row.push_back(expected_reduction(reduction, row_at(x, of_x)));
    }
    return row;
  }

  static Reduce sample(Sampler& draw) {
    Reduce call{sample_rows(draw)};
    call.reduction = static_cast<Reduction>(draw.between(0, call.x.shape.back() == 0 ? 1 : 3));
    return call;
  }
};

struct TopkSoftmax : Router {
  static constexpr std::string_view kName = "topk_softmax";

  static Parameters parameters() {
    return {input("x", &TopkSoftmax::x).by_rows(),           value("k", &TopkSoftmax::k),
            value("renormalize", &TopkSoftmax::renormalize), value("scoring", &TopkSoftmax::scoring),
            input("bias", &TopkSoftmax::bias).optional(),    value("groups", &TopkSoftmax::groups),
            value("top_groups", &TopkSoftmax::top_groups),   result("values", &TopkSoftmax::values),
            result("indices", &TopkSoftmax::indices)};
  }

  void check(Results& results) {
    check_rows(x);
    if (k < 0 || k > x.shape.back()) {
      throw BadCall(fmt::format("k is {}. Use a number from 0 to the length of x's rows, {}", k, x.shape.back()));
    }
    if (!is_plain()) check_router();
    Sizes shape = results.shape_of(x);
    shape.back() = k;
    results.define(values, Type::fp32, shape);
    results.define(indices, Type::int32, shape);
  }

  void launch(Launcher& launcher) const {
    if (!is_plain()) return launch_router(launcher);
    launch_rows({.op = RowOp::topk_softmax, .x = &x, .out = &values, .notes = &indices, .renormalize = renormalize},
                launcher);
  }

  ExpectedRow reference(const Array& result, const Extents& index) const {
    if (!is_plain()) return router_reference(result, index);
    const std::vector<double> row = row_at(x, index);
    return &result == &indices ? exactly(expected_top_columns(row, k)) : expected_top_values(row, k, renormalize);
  }

  /// A large sample is a router's choice of experts.
  static TopkSoftmax sample(Sampler& draw) {
    const std::int64_t experts = draw.extent({300, 32, 512, 8});
    TopkSoftmax call{{.x = Sampler::array(draw.float_type(), draw.leading({9, 1024, 65536}), {experts}),
                      .k = std::min(draw.extent({9, 2, 8}), experts),
                      .renormalize = draw.one_in(2)}};
    call.draw_options(draw);
    return call;
  }
};

}  // namespace

Operators row_operators() { return operators_of<Softmax, Norm<false>, Norm<true>, Reduce, TopkSoftmax>(); }

}  // namespace kachel::detail::op

namespace kachel {

namespace op = detail::op;

void reduce(const ConstTensor& x, Reduction reduction, const Tensor& out, const RowOptions& options) {
  op::run(op::Reduce{x, reduction, out}, options);
}

std::size_t reduce_workspace_bytes(const ConstTensor& x, const RowOptions& options) {
  op::Reduce call{x};
  return op::rehearse(call, op::run_options(options)).scratch_bytes;
}

void reduce(const ConstMatrix& x, Reduction reduction, const Matrix& out, const RowOptions& options) {
  detail::check_shape("out", out, {x.rows, 1}, "one for each row of x");
  reduce(ConstTensor(x), reduction, Tensor(out.data, out.type, out.device, {out.rows}, {out.row_stride}), options);
}

void softmax(const ConstTensor& x, const Tensor& out, const RowOptions& options) {
  op::run(op::Softmax{x, out}, options);
}

void topk_softmax(const ConstTensor& x, const Tensor& values, const Tensor& indices,
                  const TopkSoftmaxOptions& options) {
  detail::check_leading("values", values, 1);
  op::run(op::TopkSoftmax{{x, values.shape.back(), options.renormalize, options.scoring, options.bias, options.groups,
                           options.top_groups, values, indices}},
          options);
}

void layer_norm(const ConstTensor& x, const Tensor& out, const NormOptions& options) {
  op::run(op::Norm<true>{x, options.weight, options.bias, options.eps, out}, options);
}

void rms_norm(const ConstTensor& x, const Tensor& out, const NormOptions& options) {
  if (options.bias) throw BadCall("options.bias is set, but rms_norm has no bias. Leave it out");
  op::run(op::Norm<false>{x, options.weight, {}, options.eps, out}, options);
}

}  // namespace kachel
