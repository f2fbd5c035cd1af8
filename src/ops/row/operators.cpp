// The entries of the norms, the softmaxes, reduce and topk.
#include <numeric>

#include "ops/moe/router.hpp"
#include "ops/row/reduce.hpp"
#include "ops/row/reference.hpp"
#include "ops/row/rows.hpp"
#include "ops/row/top.hpp"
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
  Extents dim = {-1};  ///< If it is empty, all dimensions are reduced.
  Array out = {};
  std::optional<Type> out_dtype = {};

  static constexpr std::string_view kName = "reduce";

  static Parameters parameters() {
    return {input("x", &Reduce::x), value("reduction", &Reduce::reduction), value("dim", &Reduce::dim),
            output("out", &Reduce::out), value("out_dtype", &Reduce::out_dtype)};
  }

  DimSet dims() const {
    const auto rank = std::ssize(x.shape);
    DimSet set = dim.empty() ? ~DimSet() : DimSet();
    for (const std::int64_t each : dim) {
      if (each < -rank || each >= rank || set[(each + rank) % rank]) {
        throw BadCall(fmt::format("dim is {}, and x has shape {}. Name dimensions that it has, each at most once",
                                  shape_text(dim), shape_text(x.shape)));
      }
      set[(each + rank) % rank] = true;
    }
    return set;
  }

  /// Gives the entries of the dimensions that are reduced, or else of the others.
  template <class Values>
  static Values chosen(const Values& all, const DimSet& dims) {
    Values some;
    for (std::size_t each = 0; each < all.size(); ++each) {
      if (dims[each]) some.push_back(all[each]);
    }
    return some;
  }

  void check(Results& results) {
    check_float(x.name, x.type);
    const DimSet reduced = dims();
    const std::int64_t length = count_elements(chosen(x.shape, reduced));
    if (std::max(length, count_elements(chosen(x.shape, ~reduced))) > kLargestDimension) {
      throw BadCall(fmt::format("x has shape {}, which makes 2^31 or more results, or elements for each. Split it",
                                shape_text(x.shape)));
    }
    if (length == 0 && (reduction == Reduction::max || reduction == Reduction::min)) {
      throw BadCall(
          fmt::format("x has shape {}, and an empty row has no max or min. Give it a column", shape_text(x.shape)));
    }
    define_floats(results, out, out_dtype, x.type, chosen(results.shape_of(x), ~reduced));
  }

  void launch(Launcher& launcher) const {
    constexpr std::array kOps{RowOp::sum, RowOp::mean, RowOp::max, RowOp::min};
    // Whether several dimensions merge into a row depends on their strides, and the order of the sum would too.
    if (launcher.batch_invariant() && x.rank() > out.rank() + 1) {
      throw BadCall(
          fmt::format("config is '{}', but only a single dimension's reduction is batch invariant. Leave it out",
                      launcher.constraints()));
    }
    launch_reduction(kOps.at(static_cast<std::size_t>(reduction)), x, dims(), out, launcher);
  }

  Expected reduced_at(const Extents& index) const {
    const Extents strides = chosen(x.strides, ~dims());
    const std::int64_t offset = std::inner_product(index.begin(), index.end(), strides.begin(), std::int64_t{0});
    return expected_reduction(reduction, elements_of({advanced(x.data, offset, x.type), x.type, x.device,
                                                      chosen(x.shape, dims()), chosen(x.strides, dims())}));
  }

  ExpectedRow reference(const Array& /*result*/, const Extents& index) const {
    return row_by_element(out, index, [&](const Extents& place) { return reduced_at(place); });
  }

  static Reduce sample(Sampler& draw) {
    Reduce call{sample_rows(draw)};
    if (draw.one_in(2)) {
      const Type type = call.x.type;
      call.x = Sampler::array(
          type, {draw.extent({9, 32, 128}), draw.extent({40, 256, 512, 8}), draw.extent({70, 1024, 2048, 8})});
      call.dim = draw.pick<Extents>({{0}, {1}, {0, 2}, {-2, 0}});
    }
    const bool is_empty = has_no_elements(chosen(call.x.shape, call.dims()));
    call.reduction = static_cast<Reduction>(draw.between(0, is_empty ? 1 : 3));
    return call;
  }
};

void define_top(Results& results, const Array& x, std::int64_t k, Type type, Array& values, Array& indices) {
  check_rows(x);
  if (k < 0 || k > x.shape.back()) {
    throw BadCall(fmt::format("k is {}. Use a number from 0 to the length of x's rows, {}", k, x.shape.back()));
  }
  Sizes shape = results.shape_of(x);
  shape.back() = k;
  results.define(values, type, shape);
  results.define(indices, Type::int32, shape);
}

struct Topk {
  Array x;
  std::int64_t k = 0;
  Array values = {};
  Array indices = {};

  static constexpr std::string_view kName = "topk";

  static Parameters parameters() {
    return {input("x", &Topk::x).by_rows(), value("k", &Topk::k), result("values", &Topk::values),
            result("indices", &Topk::indices)};
  }

  void check(Results& results) { define_top(results, x, k, x.type, values, indices); }

  void launch(Launcher& launcher) const { launch_top(x, values, indices, launcher); }

  /// Few and many long rows have different kernels.
  std::vector<KernelSource> kernels_for_other_sizes(const Hardware& hardware, std::string_view constraints) const {
    std::vector<KernelSource> sources;
    for (const std::int64_t rows : {2, hardware.sm_count}) {
      Topk sized{x, k};
      sized.x.shape = {rows, x.shape.back()};
      sized.x.strides = {x.rank() > 1 ? x.strides[x.rank() - 2] : x.shape.back(), x.strides.back()};
      std::ranges::move(rehearse(sized, hardware, constraints).kernels(), std::back_inserter(sources));
    }
    return sources;
  }

  ExpectedRow reference(const Array& result, const Extents& index) const {
    const std::vector<double> row = row_at(x, index);
    std::vector<double> top = expected_top_columns(row, k);
    for (double& each : top) each = &result == &indices ? each : row[static_cast<std::size_t>(each)];
    return exactly(top);
  }

  /// A large sample is a step of sampling from a vocabulary.
  static Topk sample(Sampler& draw) {
    const std::int64_t cols = draw.extent({1300, 32000, 262144, 8});
    return {Sampler::array(draw.float_type(), draw.leading({9, 16, 256}), {cols}),
            std::min(draw.extent({draw.pick({9, 80}), 10, 100}), cols)};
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
    define_top(results, x, k, Type::fp32, values, indices);
    if (!is_plain()) check_router();
  }

  void launch(Launcher& launcher) const {
    // The router's kernel has this one choice, which the row kernel lacks.
    const bool allows_router = launcher.constraints().empty() || names_field(launcher.constraints(), "threads");
    if (!is_plain() || (is_small() && allows_router)) return launch_router(launcher);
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

Operators row_operators() { return operators_of<Softmax, Norm<false>, Norm<true>, Reduce, Topk, TopkSoftmax>(); }

}  // namespace kachel::detail::op

namespace kachel {

namespace op = detail::op;

void reduce_dims(const ConstTensor& x, Reduction reduction, const Extents& dims, const Tensor& out,
                 const RowOptions& options) {
  op::run(op::Reduce{x, reduction, dims, out}, options);
}

std::size_t reduce_workspace_bytes(const ConstTensor& x, const RowOptions& options, const Extents& dims) {
  return op::workspace_bytes(op::Reduce{.x = x, .dim = dims}, options);
}

void reduce(const ConstTensor& x, Reduction reduction, const Tensor& out, const RowOptions& options) {
  op::run(op::Reduce{x, reduction, {-1}, out}, options);
}

void topk(const ConstTensor& x, const Tensor& values, const Tensor& indices, const RowOptions& options) {
  detail::check_leading("values", values, 1);
  op::run(op::Topk{x, values.shape.back(), values, indices}, options);
}

std::size_t topk_workspace_bytes(const ConstTensor& x, std::int64_t k, const RowOptions& options) {
  return op::workspace_bytes(op::Topk{x, k}, options);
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
