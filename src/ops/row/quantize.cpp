// The entries of quantize and add_rms_norm_quantize.
#include <utility>

#include "ops/row/reference.hpp"
#include "ops/row/rows.hpp"
#include "ops/table.hpp"

namespace kachel::detail::op {
namespace {

enum class CodeFormat : std::uint8_t { fp8, bf8, int8 };

constexpr std::array kCodeTypes{Type::fp8, Type::bf8, Type::int8};

}  // namespace

KACHEL_VALUE_NAMES(CodeFormat, "fp8", "bf8", "int8")

namespace {

CodeFormat format_of_codes(const Tensor& codes) {
  check_type("codes", codes.type, {Type::fp8, Type::bf8, Type::int8});
  return static_cast<CodeFormat>(std::ranges::find(kCodeTypes, codes.type) - kCodeTypes.begin());
}

/// What the two entries share.
struct Quantizing {
  Array x;
  CodeFormat format = CodeFormat::fp8;
  std::optional<std::int64_t> group_size = {};
  Array codes = {};
  Array scales = {};

  std::int64_t group() const { return group_size.value_or(kWholeRow); }

  void define_codes(Results& results, Sizes shape) {
    check_group_size("group_size", group());
    results.define(codes, kCodeTypes.at(static_cast<std::size_t>(format)), shape);
    shape.back() = count_groups(shape.back(), group());
    // A product reads one group's scales for all rows at once, so the groups are the slowest dimension.
    Extents order;
    for (std::size_t dim = 0; dim < shape.size() && group() != kWholeRow; ++dim) {
      order.push_back(static_cast<std::int64_t>((dim + shape.size() - 1) % shape.size()));
    }
    results.define(scales, Type::fp32, shape, order);
  }

  ExpectedRow part_of(const Array& result, const ExpectedRow& values) const {
    ExpectedQuantized expected = expected_quantized(values, codes.type, group());
    return std::move(&result == &codes ? expected.codes : expected.scales);
  }

  static Quantizing sample(Sampler& draw) {
    return {.x = sample_rows(draw),
            .format = draw.pick({CodeFormat::fp8, CodeFormat::fp8, CodeFormat::int8, CodeFormat::bf8}),
            .group_size = draw.pick<std::int64_t>({kWholeRow, 128, draw.is_large() ? 128 : 96})};
  }
};

struct Quantize : Quantizing {
  Array smooth = {};
  Array ids = {};

  static constexpr std::string_view kName = "quantize";

  static Parameters parameters() {
    return {input("x", &Quantize::x).by_rows(),         value("format", &Quantize::format),
            value("group_size", &Quantize::group_size), input("smooth", &Quantize::smooth).optional(),
            input("ids", &Quantize::ids).optional(),    result("codes", &Quantize::codes),
            result("scales", &Quantize::scales)};
  }

  /// Whether the ids have a last dimension of their own, so that a row of x has several experts.
  bool has_slots() const { return ids && ids.rank() == x.rank(); }

  void check_experts() const {
    if (!smooth || smooth.rank() != 2 || smooth.shape[0] == 0 || smooth.shape[1] != x.shape.back()) {
      throw BadCall(fmt::format("ids is given, and smooth {}: it must be [experts, {}], with an expert or more",
                                smooth ? "has shape " + shape_text(smooth.shape) : "is not", x.shape.back()));
    }
    check_float(smooth.name, smooth.type);
    check_type(ids.name, ids.type, {Type::int32});
    Extents shape = x.shape.first(x.rank() - 1);
    if (has_slots()) shape.push_back(ids.shape.back());
    check_shape(ids.name, ids, shape, "one for each row of x, or along a further dimension several");
    check_leading(ids.name, ids, 0);
  }

  void check(Results& results) {
    check_rows(x);
    ids ? check_experts() : check_for_each_column(smooth, x);
    Sizes shape = results.shape_of(x);
    if (has_slots()) shape.push_back(std::exchange(shape.back(), results.shape_of(ids).back()));
    define_codes(results, shape);
  }

  void launch(Launcher& launcher) const {
    RowCall call{.op = RowOp::quantize, .x = &x, .out = &codes, .notes = &scales, .group_size = group()};
    if (ids) return launch_for_experts(call, launcher);
    call.weight = smooth.optional_vector();
    launch_rows(call, launcher);
  }

  void launch_for_experts(RowCall call, Launcher& launcher) const {
    const ConstMatrix factors = matrix_in(smooth, 1, 0, smooth.shape[0], smooth.strides[0]);
    call.weight = ConstVector{factors.data, factors.type, factors.device, factors.cols, factors.col_stride};
    Tensor column = ids;
    column.shape.push_back(1);
    column.strides.push_back(1);
    std::array whole{as_one_matrix(x), as_one_matrix(codes), as_one_matrix(scales), as_one_matrix(column)};
    const auto launch_on = [&](Launcher& each, const std::array<Matrix, 4>& m, std::int64_t sharers) {
      launch_matrices(call, {m[0], {}, m[1], {}, m[2], factors, {}, m[3], static_cast<int>(sharers)}, each);
    };
    if (std::ranges::all_of(whole, [](const auto& each) { return each.has_value(); })) {
      const std::int64_t rows = std::exchange(whole[0]->rows, whole[1]->rows);
      return launch_on(launcher, {*whole[0], *whole[1], *whole[2], *whole[3]}, whole[1]->rows / rows);
    }
    Tensor repeated(x.data, x.type, x.device, codes.shape, x.strides);
    if (has_slots()) repeated.strides.push_back(std::exchange(repeated.strides.back(), 0));
    for_each_matrix<4>(launcher, {&repeated, &codes, &scales, &column},
                       [&](Launcher& each, const std::array<Matrix, 4>& m) { launch_on(each, m, 1); });
  }

  ExpectedRow reference(const Array& result, const Extents& index) const {
    ExpectedRow row = exactly(row_at(x, index.first(x.rank() - 1)));
    if (!smooth) return part_of(result, row);
    const auto id = static_cast<std::int64_t>(ids ? element_at(ids, index) : 0);
    if (ids && (id < 0 || id >= smooth.shape[0])) return part_of(result, ExpectedRow(row.size()));
    std::ranges::transform(
        row, row_at(smooth, ids ? Extents{id} : Extents{}), row.begin(),
        [](Expected each, double factor) { return Expected{rounded(each.value * factor, Type::fp32)}; });
    return part_of(result, row);
  }

  std::optional<double> sample_value(const Array& input, std::int64_t /*index*/, double uniform) const {
    return input.type == Type::int32 ? std::optional(std::floor(uniform * static_cast<double>(smooth.shape[0])))
                                     : std::nullopt;
  }

  static Quantize sample(Sampler& draw) {
    Quantize call{Quantizing::sample(draw)};
    const Extents leading = call.x.shape.first(call.x.rank() - 1);
    if (draw.one_in(2)) return call;
    if (draw.one_in(2)) call.ids = Sampler::array(Type::int32, leading, draw.one_in(2) ? Extents{2} : Extents{});
    call.smooth = Sampler::array(Type::fp32, call.ids ? Extents{draw.between(1, 8)} : Extents{}, {call.x.shape.back()});
    return call;
  }
};

struct AddRmsNormQuantize : Quantizing {
  Array residual = {};
  Array weight = {};
  float eps = 1e-5F;
  Array new_residual = {};

  static constexpr std::string_view kName = "add_rms_norm_quantize";

  static Parameters parameters() {
    using Self = AddRmsNormQuantize;
    return {input("x", &Self::x).by_rows(),
            input("residual", &Self::residual).by_rows(),
            input("weight", &Self::weight).optional(),
            value("format", &Self::format),
            value("group_size", &Self::group_size),
            value("eps", &Self::eps),
            result("codes", &Self::codes),
            result("scales", &Self::scales),
            result("new_residual", &Self::new_residual).in_place_of("residual")};
  }

  void check(Results& results) {
    check_rows(x);
    define_codes(results, results.shape_of(x));
    check_type(residual.name, residual.type, {x.type});
    check_shape(residual.name, residual, x.shape, "the shape of x");
    check_for_each_column(weight, x);
    check_epsilon(eps);
    results.define(new_residual, x.type, results.shape_of(x));
  }

  void launch(Launcher& launcher) const {
    launch_rows({.op = RowOp::add_norm_quantize,
                 .x = &x,
                 .residual = &residual,
                 .weight = weight.optional_vector(),
                 .out = &codes,
                 .new_residual = &new_residual,
                 .notes = &scales,
                 .group_size = group(),
                 .epsilon = eps},
                launcher);
  }

  ExpectedRow reference(const Array& result, const Extents& index) const {
    std::vector<double> sum = row_at(x, index);
    std::ranges::transform(sum, row_at(residual, index), sum.begin(),
                           [&](double a, double b) { return rounded(a + b, x.type); });
    if (&result == &new_residual) return exactly(sum);
    return part_of(result, expected_norm(false, sum, values_of(weight), {}, eps));
  }

  static AddRmsNormQuantize sample(Sampler& draw) {
    const Quantizing rest = Quantizing::sample(draw);
    return {rest, rest.x, Sampler::array(rest.x.type, {rest.x.shape.back()})};
  }
};

}  // namespace

Operators quantize_operators() { return operators_of<Quantize, AddRmsNormQuantize>(); }

}  // namespace kachel::detail::op

namespace kachel {

namespace op = detail::op;

void quantize(const ConstTensor& x, const Tensor& codes, const Tensor& scales, const QuantizeOptions& options) {
  op::run(op::Quantize{{x, op::format_of_codes(codes), options.group_size, codes, scales}, options.smooth, options.ids},
          options);
}

void add_rms_norm_quantize(const ConstTensor& x, const ConstTensor& residual, const Tensor& new_residual,
                           const Tensor& codes, const Tensor& scales, const AddRmsNormQuantizeOptions& options) {
  const op::Quantizing rest{x, op::format_of_codes(codes), options.group_size, codes, scales};
  op::run(op::AddRmsNormQuantize{rest, residual, options.weight, options.eps, new_residual}, options);
}

}  // namespace kachel
