// The entry of einsum.
#include "op/axes.hpp"
#include "ops/elementwise/map.hpp"
#include "ops/gemm/contraction.hpp"
#include "ops/gemm/matmul_entry.hpp"
#include "ops/gemm/reference.hpp"
#include "ops/table.hpp"

namespace kachel::detail::op {
namespace {

struct Einsum : MatmulSettings {
  std::string equation;
  Array a;
  Array b;
  Array out = {};
  Equation labels = {};  ///< check() works them out.

  static constexpr std::string_view kName = "einsum";

  static Parameters parameters() {
    return {value("equation", &Einsum::equation),
            input("a", &Einsum::a),
            input("b", &Einsum::b),
            output("out", &Einsum::out),
            value("out_dtype", &Einsum::out_dtype),
            value("fast_math", &Einsum::fast_math)};
  }

  void check(Results& results) {
    labels = Equation(equation, a, b);
    const Type type = checked_type(a, b, {}, out, labels.terms(a, b));
    results.define(out, type, labels.result_shape(results.shape_of(a), results.shape_of(b)));
  }

  /// Without a sum, each tile of the GEMM might have a single element.
  void launch_elementwise(Launcher& launcher) const {
    std::array<Array, 2> operands{a, b};
    for (const std::size_t which : {kA, kB}) {
      operands.at(which).shape = out.shape;
      operands.at(which).strides = {};
      for (const auto& index : labels.kept(a, b, out)) operands.at(which).strides.push_back(index.strides.at(which));
    }
    launch_expression(launcher, "a * b", operands, out);
  }

  void launch(Launcher& launcher) const {
    if (labels.terms(a, b) == 1 && out.type != Type::int32 && !is_fnuz(a.type) && launcher.constraints().empty()) {
      return launch_elementwise(launcher);
    }
    const Contraction axes(labels.kept(a, b, out), labels.summed(a, b));
    for (const Walks* axis : {&axes.batch, &axes.m, &axes.n, &axes.k}) {
      if (count_steps(*axis) <= kLargestDimension) continue;
      throw BadCall(fmt::format("a has shape {} and b has shape {}, so the batch, M, N or K has 2^31 or more. Split it",
                                shape_text(a.shape), shape_text(b.shape)));
    }
    launch_contraction(launcher, axes, {a, b, out}, fast_math);
  }

  ExpectedRow reference(const Array& /*result*/, const Extents& index) const {
    const std::vector<Equation::Index> kept = labels.kept(a, b, out);
    const auto terms_of = [&, summed = labels.summed(a, b)](const Array& operand, std::size_t which,
                                                            const Extents& place) {
      ConstTensor terms(operand.data, operand.type, operand.device, {});
      for (std::size_t dim = 0; dim < place.size(); ++dim) {
        terms.data = advanced(terms.data, place[dim] * kept[dim].strides.at(which), terms.type);
      }
      for (const Equation::Index& each : summed) {
        terms.shape.push_back(each.extent);
        terms.strides.push_back(each.strides.at(which));
      }
      return elements_of(terms);
    };
    const ProductPrecision precision = precision_of(a, b, out, labels.terms(a, b));
    return row_by_element(out, index, [&](const Extents& place) {
      const Expected sum = expected_dot(terms_of(a, kA, place), terms_of(b, kB, place), precision);
      return out.type == Type::int32 ? sum : expected_epilogue(sum, 1, 0, Activation::none);
    });
  }

  double operations() const {
    return 2 * static_cast<double>(count_elements(out.shape)) * static_cast<double>(labels.terms(a, b));
  }

  static Einsum sample(Sampler& draw) {
    constexpr std::string_view kLetters = "mnkghl";
    const std::array extents{draw.extent({70, 256, 1024, 8}), draw.extent({70, 256, 1024, 8}),
                             draw.extent({100, 64, 256, 64}), draw.extent({3, 4, 16}),
                             draw.extent({3, 4, 16}),         draw.extent({3, 4, 16})};
    const Type type = draw.is_large() ? Type::bf16 : draw.pick({draw.float_type(), draw.float_type(), Type::int8});
    const auto [of_a, of_b, of_out] = draw.pick<std::array<std::string_view, 3>>({{"gmk", "gnk", "gmn"},
                                                                                  {"gmhk", "gnhk", "ghmn"},
                                                                                  {"ghmk", "gkhn", "gmhn"},
                                                                                  {"glmk", "lnk", "gmn"},
                                                                                  {"gkm", "hnk", "hgmn"}});
    const auto operand = [&](std::string_view term) {
      Extents shape;
      for (const char letter : term) shape.push_back(extents.at(kLetters.find(letter)));
      return Sampler::array(type, shape);
    };
    return {{}, fmt::format("{},{}->{}", of_a, of_b, of_out), operand(of_a), operand(of_b)};
  }
};

Einsum call_of(std::string_view equation, const ConstTensor& a, const ConstTensor& b, const Tensor& out,
               const EinsumOptions& options) {
  return {{.fast_math = options.fast_math}, std::string(equation), a, b, out};
}

}  // namespace

Operators einsum_operators() { return operators_of<Einsum>(); }

}  // namespace kachel::detail::op

void kachel::einsum(std::string_view equation, const ConstTensor& a, const ConstTensor& b, const Tensor& out,
                    const EinsumOptions& options) {
  detail::op::run(detail::op::call_of(equation, a, b, out, options), options);
}

std::size_t kachel::einsum_workspace_bytes(std::string_view equation, const ConstTensor& a, const ConstTensor& b,
                                           const Tensor& out, const EinsumOptions& options) {
  return detail::op::workspace_bytes(detail::op::call_of(equation, a, b, out, options), options);
}
