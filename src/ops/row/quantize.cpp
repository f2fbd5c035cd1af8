// The entries of quantize and add_rms_norm_quantize.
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

struct Quantize {
  Array x;
  CodeFormat format = CodeFormat::fp8;
  std::optional<std::int64_t> group_size = {};
  Array codes = {};
  Array scales = {};

  static constexpr std::string_view kName = "quantize";

  static Parameters parameters() {
    return {input("x", &Quantize::x).by_rows(), value("format", &Quantize::format),
            value("group_size", &Quantize::group_size), result("codes", &Quantize::codes),
            result("scales", &Quantize::scales)};
  }

  std::int64_t group() const { return group_size.value_or(kWholeRow); }

  void check(Results& results) {
    check_rows(x);
    check_group_size("group_size", group());
    Sizes shape = results.shape_of(x);
    results.define(codes, kCodeTypes.at(static_cast<std::size_t>(format)), shape);
    shape.back() = count_groups(shape.back(), group());
    // A product reads one group's scales for all rows at once, so the groups are the slowest dimension.
    Extents order;
    for (std::size_t dim = 0; dim < x.rank() && group() != kWholeRow; ++dim) {
      order.push_back(static_cast<std::int64_t>((dim + x.rank() - 1) % x.rank()));
    }
    results.define(scales, Type::fp32, shape, order);
  }

  void launch(Launcher& launcher) const {
    launch_rows({.op = RowOp::quantize, .x = &x, .out = &codes, .notes = &scales, .group_size = group()}, launcher);
  }

  ExpectedRow part_of(const Array& result, const ExpectedRow& values) const {
    ExpectedQuantized expected = expected_quantized(values, codes.type, group());
    return std::move(&result == &codes ? expected.codes : expected.scales);
  }

  ExpectedRow reference(const Array& result, const Extents& index) const {
    return part_of(result, exactly(row_at(x, index)));
  }

  static Quantize sample(Sampler& draw) {
    return {.x = sample_rows(draw),
            .format = draw.pick({CodeFormat::fp8, CodeFormat::fp8, CodeFormat::int8, CodeFormat::bf8}),
            .group_size = draw.pick<std::int64_t>({kWholeRow, 128, draw.is_large() ? 128 : 96})};
  }
};

struct AddRmsNormQuantize : Quantize {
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
    Quantize::check(results);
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
    const Quantize rest = Quantize::sample(draw);
    return {rest, rest.x, Sampler::array(rest.x.type, {rest.x.shape.back()})};
  }
};

}  // namespace

Operators quantize_operators() { return operators_of<Quantize, AddRmsNormQuantize>(); }

}  // namespace kachel::detail::op

namespace kachel {

namespace op = detail::op;

void quantize(const ConstTensor& x, const Tensor& codes, const Tensor& scales, const QuantizeOptions& options) {
  op::run(op::Quantize{x, op::format_of_codes(codes), options.group_size, codes, scales}, options);
}

void add_rms_norm_quantize(const ConstTensor& x, const ConstTensor& residual, const Tensor& new_residual,
                           const Tensor& codes, const Tensor& scales, const AddRmsNormQuantizeOptions& options) {
  const op::Quantize rest{x, op::format_of_codes(codes), options.group_size, codes, scales};
  op::run(op::AddRmsNormQuantize{rest, residual, options.weight, options.eps, new_residual}, options);
}

}  // namespace kachel
