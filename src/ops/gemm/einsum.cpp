// The entry of einsum. Its dimensions fall into a batch, M, N and K, and an array in which one of those is not evenly
// spaced goes to the GEMM as a view.
#include "op/axes.hpp"
#include "ops/elementwise/map.hpp"
#include "ops/gemm/equation.hpp"
#include "ops/gemm/matmul_entry.hpp"
#include "ops/gemm/reference.hpp"
#include "ops/table.hpp"

namespace kachel::detail::op {
namespace {

constexpr std::size_t kA = 0;
constexpr std::size_t kB = 1;
constexpr std::size_t kOut = 2;

/// Each axis has its fastest walk first.
struct Contraction {
  Contraction(const std::vector<Equation::Index>& kept, const std::vector<Equation::Index>& summed) {
    const auto walk_of = [](const Equation::Index& index) {
      return Walk{index.extent, {index.strides[kA], index.strides[kB], index.strides[kOut]}};
    };
    for (const auto& index : kept) {
      add_merged(index.strides[kB] == 0 ? m : index.strides[kA] == 0 ? n : batch, walk_of(index));
    }
    for (const auto& index : summed) add_merged(k, walk_of(index));
    if (count_steps(k) == 0) k = {Walk{.extent = 0}};
    // An axis follows the operand that is contiguous along it, as loads count for more than stores.
    std::ranges::sort(m, {}, by_strides_of(is_contiguous(m, kA) ? kA : kOut));
    std::ranges::sort(n, {}, by_strides_of(is_contiguous(n, kB) ? kB : kOut));
    std::ranges::sort(k, {}, by_strides_of(is_contiguous(k, kA) ? kA : kB));
    std::ranges::sort(batch, {}, by_strides_of(kOut));
  }

  static bool is_contiguous(const Walks& walks, std::size_t array) {
    return std::ranges::any_of(walks, [array](const Walk& walk) { return walk.strides[array] == 1; });
  }

  /// Leaves one walk to each axis, if the others make a few large products. TMA can load those, unlike a view.
  Walks take_loops() {
    constexpr std::int64_t kMostLoops = 8;
    constexpr std::int64_t kLongSide = 256;
    constexpr double kLargeProduct = 0x1p32;
    if (k.size() > 1) return {};
    Contraction plain = *this;
    Walks loops;
    for (Walks* axis : {&plain.m, &plain.n}) {
      for (; axis->size() > 1; axis->pop_back()) plain.batch.push_back(axis->back());
    }
    const Walk longest = take_longest(plain.batch);
    std::swap(loops, plain.batch);
    plain.batch = {longest};
    const auto steps = [](const Walks& walks) { return static_cast<double>(count_steps(walks)); };
    const bool fills_tiles = count_steps(plain.m) >= std::min(count_steps(m), kLongSide) &&
                             count_steps(plain.n) >= std::min(count_steps(n), kLongSide);
    const bool is_large = count_steps(loops) <= kMostLoops &&
                          steps(plain.m) * steps(plain.n) * steps(k) * steps(plain.batch) >= kLargeProduct;
    if (!fills_tiles || !(loops.empty() || is_large)) return {};
    *this = plain;
    return loops;
  }

  Walks batch;
  Walks m;
  Walks n;
  Walks k;
};

/// Gives an array as a batch of matrices. If it needs a view, that is made, and the matrices have only their shape.
Matrices matrices_of(const ConstTensor& array, std::size_t which, const Walks& rows, const Walks& cols,
                     const Walks& batch, std::optional<TensorDescriptor>& view) {
  const auto is_even = [which](const Walks& walks) {
    const auto breaks = [which](const Walk& fast, const Walk& slow) {
      return slow.strides[which] != fast.strides[which] * fast.extent;
    };
    return std::ranges::adjacent_find(walks, breaks) == walks.end();
  };
  if (!is_even(rows) || !is_even(cols) || !is_even(batch)) view = describe_axes(array, which, rows, cols, batch);
  const auto stride = [&](const Walks& walks) { return view || walks.empty() ? 0 : walks[0].strides[which]; };
  const Tensor line(const_cast<void*>(array.data), array.type, array.device, {count_steps(cols)}, {stride(cols)});
  return {ConstMatrix(matrix_in(line, 0, 0, count_steps(rows), stride(rows))), count_steps(batch), stride(batch)};
}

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
    Contraction axes(labels.kept(a, b, out), labels.summed(a, b));
    for (const Walks* axis : {&axes.batch, &axes.m, &axes.n, &axes.k}) {
      if (count_steps(*axis) <= kLargestDimension) continue;
      throw BadCall(fmt::format("a has shape {} and b has shape {}, so the batch, M, N or K has 2^31 or more. Split it",
                                shape_text(a.shape), shape_text(b.shape)));
    }
    const Walks loops = axes.take_loops();
    std::array<std::optional<TensorDescriptor>, 3> views;
    Call call{.a = matrices_of(a, kA, axes.m, axes.k, axes.batch, views[kA]),
              .b = matrices_of(b, kB, axes.n, axes.k, axes.batch, views[kB]),
              .c = matrices_of(out, kOut, axes.m, axes.n, axes.batch, views[kOut]),
              .k = count_steps(axes.k),
              .batches = count_steps(axes.batch),
              .fast_math = fast_math};
    const auto address = [](const auto& view) { return view ? &*view : nullptr; };
    call.views = {address(views[kA]), address(views[kB]), address(views[kOut])};
    launch_each_step(launcher, loops, [&](Launcher& each, const Steps& offsets) {
      call.a.data = advanced(a.data, offsets[kA], a.type);
      call.b.data = advanced(b.data, offsets[kB], b.type);
      call.c.data = advanced(out.data, offsets[kOut], out.type);
      launch_gemm(each, call);
    });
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
