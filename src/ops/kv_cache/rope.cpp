// rope: rotary position embedding.
#include "ops/kv_cache/heads.hpp"
#include "ops/kv_cache/reference.hpp"
#include "ops/table.hpp"

namespace kachel::detail::op {

KACHEL_FIELDS(RopeConfig, KACHEL_FACT(type), KACHEL_FACT(table), KACHEL_FACT(interleaved), KACHEL_FACT(vector),
              KACHEL_FACT(table_vector), KACHEL_CHOICE(heads), KACHEL_CHOICE(threads))

namespace {

struct RopeKernels {
  using Problem = RopeConfig;
  using Config = RopeConfig;
  static constexpr std::string_view kName = "rope";

  /// A thread has one run of each head if neighbours turn, and otherwise two.
  static std::vector<Config> candidates(Problem problem, const Hardware& /*hardware*/) {
    std::vector<Config> configs;
    for (const int runs : {4, 2, 8}) {
      for (const u16 threads : {128, 256}) {
        problem.heads = static_cast<u8>(problem.interleaved ? runs : runs / 2);
        problem.threads = threads;
        configs.push_back(problem);
      }
    }
    return configs;
  }

  static KernelSource source(const Config& config) {
    return kernel_source({kName, "ops/kv_cache/rope.hpp", "RopeKernel<chosen()>"}, config);
  }
};

struct Rope {
  using Config = RopeConfig;

  Array x;
  Array cos;
  Array sin;
  Array positions = {};
  bool interleaved = false;
  Array out = {};

  static constexpr std::string_view kName = "rope";

  static Parameters parameters() {
    return {input("x", &Rope::x),
            input("cos", &Rope::cos),
            input("sin", &Rope::sin),
            input("positions", &Rope::positions).optional(),
            value("interleaved", &Rope::interleaved),
            output("out", &Rope::out).in_place_of("x")};
  }

  Extents tokens() const { return x.shape.first(x.rank() - 2); }
  int half() const { return static_cast<int>(cos.shape[1]); }

  void check_positions() const {
    if (!positions) {
      if (tokens().back() <= cos.shape[0]) return;
      throw BadCall(fmt::format("cos has shape {}, but x has sequences of {} tokens. Give a row for each position",
                                shape_text(cos.shape), tokens().back()));
    }
    check_type(positions.name, positions.type, {Type::int32});
    const Extents all = tokens();
    bool broadcasts = positions.rank() <= all.size();
    for (std::size_t dim = 0; broadcasts && dim < positions.rank(); ++dim) {
      broadcasts = positions.shape[dim] == 1 || positions.shape[dim] == all[all.size() - positions.rank() + dim];
    }
    if (broadcasts) return;
    throw BadCall(fmt::format("positions has shape {}, but it must broadcast to {}, the tokens of x",
                              shape_text(positions.shape), shape_text(all)));
  }

  void check(Results& results) {
    check_float(x.name, x.type);
    check_heads(x.name, x);
    check_float(cos.name, cos.type);
    check_rank(cos.name, cos, 2);
    check_type(sin.name, sin.type, {cos.type});
    check_shape(sin.name, sin, cos.shape, "the shape of cos");
    if (2 * cos.shape[1] > x.shape.back()) {
      throw BadCall(fmt::format("cos has shape {}, but the heads of x have {} values. Give one column for every two",
                                shape_text(cos.shape), x.shape.back()));
    }
    check_positions();
    results.define(out, x.type, results.shape_of(x));
  }

  RopeConfig problem() const {
    RopeConfig config{.type = x.type, .table = cos.type, .interleaved = interleaved};
    config.vector = std::min(vector_of(x), vector_of(out));
    while ((interleaved ? 2 : 1) * half() % config.vector != 0) config.vector /= 2;
    config.table_vector = std::min({vector_of(cos), vector_of(sin), u8(interleaved ? kHeadRun / 2 : kHeadRun)});
    return config;
  }

  StridedArray positions_as_matrix() const {
    if (!positions) return {};
    const Extents shape = with_batch(x.shape, 1);
    const Extents strides = broadcast_strides(positions, positions.rank(), 2);
    return {positions.data, static_cast<int>(shape[0]), static_cast<int>(shape[1]), strides[0], strides[1]};
  }

  void launch(Launcher& launcher) const {
    const auto& plan = launcher.plan<RopeKernels>(problem());
    const auto table = [](const Array& array) { return strided(*as_one_matrix(array)); };
    const auto heads = static_cast<int>(x.shape[x.rank() - 2]);
    const auto cols = static_cast<int>(x.shape.back());
    const int in_thread = interleaved ? kHeadRun : 2 * kHeadRun;
    const int turning = ceil_div(2 * half(), in_thread);
    const int copying = out.data == x.data ? 0 : ceil_div(cols - 2 * half(), in_thread);
    if (turning + copying == 0) return;
    RopeArguments arguments{{},    head_array(x), head_array(out), table(cos), table(sin), positions_as_matrix(),
                            heads, cols,          turning};
    launch_over_tokens(launcher, plan, arguments, x.shape, ceil_div<int>(heads, plan.config().heads),
                       turning + copying);
  }

  ExpectedRow reference(const Array& /*result*/, const Extents& index) const {
    const Extents token = index.first(index.size() - 1);
    const auto position =
        positions ? static_cast<std::int64_t>(element_at(positions, broadcast_index(positions.shape, token)))
                  : token.back();
    return turned(exactly(row_at(x, index)), cos, sin, position, interleaved);
  }

  std::optional<double> sample_value(const Array& input, std::int64_t /*index*/, double uniform) const {
    if (input.type != Type::int32) return std::nullopt;
    return std::floor(uniform * static_cast<double>(cos.shape[0]));
  }

  static Rope sample(Sampler& draw) {
    const Type type = draw.float_type();
    const Extents heads = draw_tokens_and_heads(draw);
    const Extents tokens = heads.first(heads.size() - 1);
    const std::int64_t cols = draw.extent({150, 64, 256, 64});
    // A very wide head turns only in part, which keeps its tables small.
    const std::int64_t half = std::min<std::int64_t>(cols / draw.pick({2, 2, 4}), 512);
    const bool has_positions = !draw.one_in(3);
    const Array table = Sampler::array(draw.one_in(2) ? type : Type::fp32, {tokens.back() + draw.between(1, 9), half});
    return {Sampler::array(type, heads, {cols}), table, table,
            has_positions ? Sampler::array(Type::int32, tokens) : Array(), draw.one_in(2)};
  }
};

}  // namespace

Operators rope_operators() { return operators_of<Rope>(); }

}  // namespace kachel::detail::op

void kachel::rope(const ConstTensor& x, const ConstTensor& cos, const ConstTensor& sin, const Tensor& out,
                  const RopeOptions& options) {
  detail::op::run(detail::op::Rope{x, cos, sin, options.positions, options.interleaved, out}, options);
}
