// transpose: chooses between vectors and single elements, and launches a batch of matrices.
#include "kachel/ops/transpose_arguments.hpp"
#include "op/entry.hpp"
#include "ops/table.hpp"

namespace kachel::detail::op {

KACHEL_FIELDS(TransposeConfig, KACHEL_FACT(type), KACHEL_CHOICE(run), KACHEL_CHOICE(ragged_x),
              KACHEL_CHOICE(ragged_out), KACHEL_CHOICE(side), KACHEL_CHOICE(threads))

namespace {

struct TransposeKernels {
  /// It is the config that suits the arrays' alignment.
  using Problem = TransposeConfig;
  using Config = TransposeConfig;
  static constexpr std::string_view kName = "transpose";

  static Config by_elements(Type type) { return {.type = type, .run = 1, .side = 64, .threads = 256}; }

  static Problem problem_of(const Matrices& x, const Matrices& out) {
    const int bytes = bytes_of(x.type);
    const Type type = type_of_size(bytes);
    if (x.col_stride != 1 || out.col_stride != 1) return by_elements(type);
    // Each thread moves one square of run x run.
    Config config{.type = type, .run = bytes == 4 ? 4 : 8, .side = bytes == 4 ? 64 : 128, .threads = 256};
    config.ragged_x = widest_access(as_batch(x)) < config.run * bytes;
    // Rows that cross many squares are worth writing in whole sectors.
    config.ragged_out = widest_access(as_batch(out)) < (x.rows > 8 * config.side ? kSectorBytes : config.run * bytes);
    return config;
  }

  static std::vector<Config> candidates(const Problem& problem, const Hardware& /*hardware*/) {
    if (problem.run == 1) return {problem};
    return {problem, by_elements(problem.type)};
  }

  static KernelSource source(const Config& config) {
    return kernel_source({kName, "ops/transpose.hpp", "TransposeKernel<chosen()>"}, config);
  }
};

template <class Shape>
Shape with_last_two_exchanged(Shape shape) {
  std::swap(shape[shape.size() - 2], shape.back());
  return shape;
}

struct Transpose {
  Array x;
  Array out = {};

  static constexpr std::string_view kName = "transpose";

  static Parameters parameters() { return {input("x", &Transpose::x), output("out", &Transpose::out)}; }

  void check(Results& results) {
    check_leading(x.name, x, 2);
    results.define(out, x.type, with_last_two_exchanged(results.shape_of(x)));
  }

  void launch(Launcher& launcher) const {
    const std::size_t row = x.rank() - 2;
    Walks walks = merge_dimensions(x.shape.first(row), std::array{x.strides, out.strides});
    const Walk batch = take_longest(walks);
    launch_each_step(launcher, walks, [&](Launcher& each, const Steps& offsets) {
      const Matrix from = matrix_in(x, row + 1, offsets[0], x.shape[row], x.strides[row]);
      const Matrix to = matrix_in(out, row + 1, offsets[1], out.shape[row], out.strides[row]);
      const auto& plan = each.plan<TransposeKernels>(
          TransposeKernels::problem_of({from, batch.extent, batch.strides[0]}, {to, batch.extent, batch.strides[1]}));
      const TransposeConfig& config = plan.config();
      const std::int64_t blocks = count_elements({ceil_div<std::int64_t>(from.rows, config.own_rows()),
                                                  ceil_div<std::int64_t>(from.cols, config.side), batch.extent});
      each.launch(plan,
                  {.blocks = blocks, .threads = config.threads, .shared_bytes = config.shared_bytes(), .overlap = true},
                  TransposeArguments{strided(from), strided(to), batch.strides[0], batch.strides[1]});
    });
  }

  ExpectedRow reference(const Array& /*result*/, const Extents& index) const {
    const ConstTensor turned(x.data, x.type, x.device, out.shape, with_last_two_exchanged(x.strides));
    return exactly(row_at(turned, index));
  }

  static Transpose sample(Sampler& draw) {
    const Type type = draw.pick({Type::bf16, Type::bf16, Type::fp32, Type::int8});
    return {.x = Sampler::array(type, draw.leading({3, 1, 4}),
                                {draw.extent({150, 1024, 8192}), draw.extent({150, 1024, 8192})})};
  }
};

}  // namespace

Operators transpose_operators() { return operators_of<Transpose>(); }

}  // namespace kachel::detail::op

void kachel::transpose(const ConstMatrix& x, const Matrix& out, const TransposeOptions& options) {
  detail::op::run(detail::op::Transpose{detail::as_batch(x, options.count, options.x_stride),
                                        detail::as_batch(out, options.count, options.out_stride)},
                  options);
}
