// permute, and transpose, which is the permutation of the last two dimensions.
#include <numeric>

#include "op/entry.hpp"
#include "ops/elementwise/map.hpp"
#include "ops/permute/transpose.hpp"
#include "ops/table.hpp"

namespace kachel::detail::op {
namespace {

Extents in_order(std::size_t rank) {
  Extents dims;
  dims.resize(rank);
  std::iota(dims.begin(), dims.end(), 0);
  return dims;
}

template <class Values>
Values permuted(const Values& values, const Extents& dims) {
  Values result;
  for (const std::int64_t dim : dims) result.push_back(values[dim]);
  return result;
}

struct Permute {
  Array x = {};
  Extents dims = {};
  Array out = {};

  static constexpr std::string_view kName = "permute";

  static Parameters parameters() {
    return {input("x", &Permute::x), value("dims", &Permute::dims), output("out", &Permute::out)};
  }

  void check(Results& results) {
    const Extents given = dims;
    for (std::int64_t& dim : dims) dim += dim < 0 ? std::ssize(x.shape) : 0;
    if (!std::ranges::is_permutation(dims, in_order(x.rank()))) {
      throw BadCall(
          fmt::format("dims is {}, and x has {} dimensions. Name each of them once", shape_text(given), x.rank()));
    }
    results.define(out, x.type, permuted(results.shape_of(x), dims));
  }

  ConstTensor permuted_x() const { return {x.data, x.type, x.device, out.shape, permuted(x.strides, dims)}; }

  void launch(Launcher& launcher) const {
    const Array view = permuted_x();
    const Walks walks = merge_dimensions(out.shape, std::array{out.strides, view.strides});
    if (launcher.constraints().empty() && launch_if_transpose(launcher, walks, out, x)) return;
    launch_copy(launcher, view, out);
  }

  ExpectedRow reference(const Array& /*result*/, const Extents& index) const {
    return exactly(row_at(permuted_x(), index));
  }

  static Permute sample(Sampler& draw) {
    Permute call{.dims = in_order(draw.between(draw.is_large() ? 3 : 0, 5))};
    Extents shape;
    for (std::size_t dim = 0; dim < call.dims.size(); ++dim) {
      std::swap(call.dims[dim], call.dims[draw.between(0, static_cast<std::int64_t>(dim))]);
      // Large samples have about 2^25 elements, whatever their rank.
      const std::int64_t side = std::llround(std::exp2(25.0 / static_cast<double>(call.dims.size())));
      shape.push_back(draw.extent({dim == 1 ? 40 : 6, side / 2, side * 2, draw.pick({1, 8, 8})}));
    }
    call.x = Sampler::array(draw.pick({Type::bf16, Type::bf16, Type::fp32, Type::int8}), shape);
    return call;
  }
};

struct Transpose : Permute {
  static constexpr std::string_view kName = "transpose";

  static Parameters parameters() { return {input("x", &Permute::x), output("out", &Permute::out)}; }

  void check(Results& results) {
    check_leading(x.name, x, 2);
    dims = in_order(x.rank());
    std::swap(dims[x.rank() - 2], dims.back());
    Permute::check(results);
  }

  static Transpose sample(Sampler& draw) {
    const Type type = draw.pick({Type::bf16, Type::bf16, Type::fp32, Type::int8});
    return {{.x = Sampler::array(type, draw.leading({3, 1, 4}),
                                 {draw.extent({200, 1024, 8192}), draw.extent({200, 1024, 8192})}),
             .dims = {}}};
  }
};

}  // namespace

Operators permute_operators() { return operators_of<Permute, Transpose>(); }

}  // namespace kachel::detail::op

void kachel::permute(const ConstTensor& x, const Extents& dims, const Tensor& out, const MapOptions& options) {
  detail::op::run(detail::op::Permute{x, dims, out}, options);
}

void kachel::transpose(const ConstMatrix& x, const Matrix& out, const TransposeOptions& options) {
  detail::op::run(detail::op::Transpose{{detail::as_batch(x, options.count, options.x_stride),
                                         {},
                                         detail::as_batch(out, options.count, options.out_stride)}},
                  options);
}
