// ck_shuffle and ck_unshuffle, which convert a weight to and from the (16, 16) shuffle of CK and AITER.
#include "kachel/ops/ck_shuffle_arguments.hpp"
#include "op/entry.hpp"
#include "ops/elementwise/map.hpp"
#include "ops/table.hpp"

namespace kachel::detail::op {

KACHEL_FIELDS(CkShuffleConfig, KACHEL_FACT(type))

namespace {

using Arguments = CkShuffleArguments;

struct CkShuffleKernels {
  using Config = CkShuffleConfig;

  static KernelSource source(const Config& config) {
    return kernel_source({"ck_shuffle", "ops/ck_shuffle.hpp", "CkShuffleKernel<chosen().type>"}, config);
  }
};

template <bool Shuffles>
struct CkShuffle {
  Array x;
  Array out = {};

  static constexpr std::string_view kName = Shuffles ? "ck_shuffle" : "ck_unshuffle";

  static Parameters parameters() { return {input("x", &CkShuffle::x).by_rows(), result("out", &CkShuffle::out)}; }

  std::int64_t rows() const { return x.shape[x.rank() - 2]; }
  std::int64_t run() const { return Arguments::kRunBytes / bytes_of(x.type); }

  void check(Results& results) {
    check_leading(x.name, x, 2);
    check_leading(x.name, x, 1);
    if (rows() % Arguments::kRows != 0 || x.shape.back() % run() != 0) {
      throw BadCall(
          fmt::format("x has matrices of {} rows and {} columns, but CK's shuffle is of blocks of {} by {}. "
                      "Pad them to whole blocks",
                      rows(), x.shape.back(), Arguments::kRows, run()));
    }
    results.define(out, x.type, results.shape_of(x));
  }

  /// Where the shuffled matrices are dense, the shuffle is a permutation of four dimensions.
  bool launch_as_permutation(Launcher& launcher) const {
    const Array& plain = Shuffles ? x : out;
    const Array& shuffled = Shuffles ? out : x;
    const std::size_t row = x.rank() - 2;
    const std::int64_t cols = x.shape.back();
    if (x.rank() + 2 > kMaxTensorRank || shuffled.strides[row] != cols * shuffled.strides.back()) return false;
    const auto in_blocks = [&](Array array, std::int64_t row_stride, std::int64_t run_stride) {
      const std::int64_t block_stride = Arguments::kRows * array.strides[row];
      const std::int64_t step = array.strides.back();
      array.shape.resize(row);
      array.strides.resize(row);
      for (const auto& [extent, stride] : {std::pair{rows() / Arguments::kRows, block_stride},
                                           {Arguments::kRows, row_stride},
                                           {cols / run(), run_stride * step},
                                           {run(), step}}) {
        array.shape.push_back(extent);
        array.strides.push_back(stride);
      }
      return array;
    };
    const Array of_plain = in_blocks(plain, plain.strides[row], run());
    const Array of_shuffled = in_blocks(shuffled, run() * shuffled.strides.back(), Arguments::kRows * run());
    launch_copy(launcher, Shuffles ? of_plain : of_shuffled, Shuffles ? of_shuffled : of_plain);
    return true;
  }

  void launch(Launcher& launcher) const {
    if (launch_as_permutation(launcher)) return;
    const auto& plan = launcher.plan<CkShuffleKernels>({type_of_size(bytes_of(x.type))});
    // The threads loop over what is left, and the simulator is quickest with one block.
    const std::int64_t enough = launcher.checks_accesses() ? 1 : std::int64_t{launcher.hardware().sm_count} * 16;
    const auto convert = [&](const Matrix& from, const Matrix& to) {
      const std::int64_t blocks = std::min(ceil_div<std::int64_t>(from.rows * from.cols, Arguments::kThreads), enough);
      launcher.launch(plan, {blocks, Arguments::kThreads}, Arguments{strided(from), strided(to), Shuffles});
    };
    // No block spans two matrices, so matrices that lie below each other are converted as one.
    if (const auto from = as_one_matrix(x), to = as_one_matrix(out); from && to) {
      convert(*from, *to);
      return;
    }
    const std::size_t row = x.rank() - 2;
    for_each_step(merge_dimensions(x.shape.first(row), std::array{x.strides, out.strides}), [&](const Steps& offsets) {
      convert(matrix_in(x, row + 1, offsets[0], rows(), x.strides[row]),
              matrix_in(out, row + 1, offsets[1], rows(), out.strides[row]));
    });
  }

  /// Sixteen rows are [16, runs, run] in plain order, and [runs, 16, run] in the shuffle.
  ExpectedRow reference(const Array& /*result*/, const Extents& index) const {
    const std::int64_t cols = x.shape.back();
    const std::int64_t inner = Shuffles ? Arguments::kRows : cols / run();
    const std::int64_t outer = Arguments::kRows * (cols / run()) / inner;
    ExpectedRow row;
    for (std::int64_t col = 0; col < cols; ++col) {
      const std::int64_t to_run = (index.back() % Arguments::kRows * cols + col) / run();
      const std::int64_t from = (to_run % inner * outer + to_run / inner) * run() + col % run();
      Extents source = index;
      source.back() += from / cols - index.back() % Arguments::kRows;
      source.push_back(from % cols);
      row.push_back({element_at(x, source)});
    }
    return row;
  }

  static CkShuffle sample(Sampler& draw) {
    const Type type = draw.pick({Type::bf16, Type::uint8});
    return {.x = Sampler::array(type, draw.leading({3, 1, 2}),
                                {16 * draw.extent({3, 64, 512}), 16 * draw.extent({5, 64, 512})})};
  }
};

}  // namespace

Operators ck_shuffle_operators() { return operators_of<CkShuffle<true>, CkShuffle<false>>(); }

}  // namespace kachel::detail::op

void kachel::ck_shuffle(const ConstTensor& x, const Tensor& out, const CkShuffleOptions& options) {
  detail::op::run(detail::op::CkShuffle<true>{x, out}, options);
}

void kachel::ck_unshuffle(const ConstTensor& x, const Tensor& out, const CkShuffleOptions& options) {
  detail::op::run(detail::op::CkShuffle<false>{x, out}, options);
}
