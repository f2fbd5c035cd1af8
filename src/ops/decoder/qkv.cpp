// linear_qkv: the QKV product, the norms of Q and K, RoPE, and the write to a paged cache.
#include "ops/decoder/product.hpp"
#include "ops/kv_cache/heads.hpp"
#include "ops/kv_cache/reference.hpp"
#include "ops/table.hpp"

namespace kachel::detail::op {
namespace {

struct LinearQkv : DecoderProduct {
  Array cos = {};
  Array sin = {};
  Array positions = {};
  Array k_cache = {};
  Array v_cache = {};
  Array slots = {};
  Array q_norm = {};
  Array k_norm = {};
  float eps = 1e-5F;

  static constexpr std::string_view kName = "linear_qkv";

  static Parameters parameters() {
    using Self = LinearQkv;
    return parameters_with({input("cos", &Self::cos), input("sin", &Self::sin), input("positions", &Self::positions),
                            updated("k_cache", &Self::k_cache), updated("v_cache", &Self::v_cache),
                            input("slots", &Self::slots), input("q_norm", &Self::q_norm).optional(),
                            input("k_norm", &Self::k_norm).optional(), value("eps", &Self::eps),
                            output("out", &Self::out)});
  }

  std::int64_t head_size() const { return k_cache.shape[3]; }
  std::int64_t kv_heads() const { return k_cache.shape[2]; }
  std::int64_t heads() const { return w.info.n / head_size() - 2 * kv_heads(); }

  void check_heads_and_caches() const {
    check_type(k_cache.name, k_cache.type, {Type::bf16, Type::fp16});
    check_type(v_cache.name, v_cache.type, {k_cache.type});
    check_rank(k_cache.name, k_cache, 4);
    check_shape(v_cache.name, v_cache, k_cache.shape, "the shape of k_cache");
    if (head_size() < 16 || head_size() > 128 || !is_power_of_two(static_cast<int>(head_size()))) {
      throw BadCall(
          fmt::format("k_cache has shape {}. Use heads of 16, 32, 64 or 128 values, or else linear, rope and append_kv",
                      shape_text(k_cache.shape)));
    }
    if (w.info.gated || w.info.n % head_size() != 0 || heads() < 0) {
      throw BadCall(fmt::format(
          "w has shape {}{}: it must be plain, with whole heads of Q and then {} each of K and V, of {} rows",
          shape_text(w.shape()), w.info.gated ? " and is gated" : "", kv_heads(), head_size()));
    }
  }

  void check_norms() const {
    if (static_cast<bool>(q_norm) != static_cast<bool>(k_norm)) {
      throw BadCall(fmt::format("{} is missing. Give both norms or neither", q_norm ? "k_norm" : "q_norm"));
    }
    if (eps < 0) throw BadCall(fmt::format("eps is {}. Use 0 or more", eps));
    for (const Array* norm : {&q_norm, &k_norm}) {
      if (!*norm) continue;
      check_float(norm->name, norm->type);
      check_shape(norm->name, *norm, {head_size()}, "one for each value of a head");
    }
  }

  void check(Results& results) {
    check_heads_and_caches();
    check_product(k_cache.type);
    check_norms();
    check_float(cos.name, cos.type);
    check_rank(cos.name, cos, 2);
    check_shape(cos.name, cos, {cos.shape[0], head_size() / 2}, "with a column for every two values of a head");
    check_type(sin.name, sin.type, {cos.type});
    check_shape(sin.name, sin, cos.shape, "the shape of cos");
    for (const Array* indices : {&positions, &slots}) {
      check_type(indices->name, indices->type, {Type::int32});
      check_shape(indices->name, *indices, {x.shape[0]}, "one for each row of x");
    }
    results.define(out, k_cache.type, {results.shape_of(x)[0], heads(), head_size()});
  }

  QkvArguments arguments_for(std::int64_t first, std::int64_t rows) const {
    const auto table = [](const Array& array) {
      return FloatArray{strided(transposed(Matrices(ConstMatrix(matrix_of(array))))), array.type};
    };
    const auto indices = [&](const Array& array) {
      return StridedArray{advanced(array.data, first * array.strides[0], array.type), 1, static_cast<int>(rows), 0,
                          array.strides[0]};
    };
    const HeadArray q{heads() > 0 ? advanced(out.data, first * out.strides[0], out.type) : nullptr, out.strides[0], 0,
                      out.strides[1], out.strides[2]};
    return {.arrays = {q, head_array(k_cache), head_array(v_cache)},
            .norms = {float_column(q_norm), float_column(k_norm)},
            .cos = table(cos),
            .sin = table(sin),
            .positions = indices(positions),
            .slots = indices(slots),
            .page_size = Divisor::of(static_cast<int>(std::max<std::int64_t>(k_cache.shape[1], 1))),
            .pages = k_cache.shape[1] > 0 ? static_cast<int>(k_cache.shape[0]) : 0,
            .heads = static_cast<int>(heads()),
            .kv_heads = static_cast<int>(kv_heads()),
            .eps = eps};
  }

  void launch(Launcher& launcher) const {
    const bool in_fours = std::min({vector_of(out), vector_of(k_cache), vector_of(v_cache)}) >= 4;
    for (std::int64_t first = 0; first < x.shape[0]; first += kMostRowsWithSlots) {
      const std::int64_t rows = std::min(x.shape[0] - first, kMostRowsWithSlots);
      // The tail writes in C's place, so C gives only the sizes and the type.
      const Matrix c{nullptr, out.type, out.device, rows, w.info.n};
      launch_rows(launcher, c,
                  {.tail = Tail::qkv,
                   .tail_span = static_cast<u8>(head_size()),
                   .in_fours = in_fours,
                   .parts = {.qkv = arguments_for(first, rows)}},
                  first);
    }
  }

  std::vector<KernelSource> kernels_for_other_sizes(const Hardware& hardware, std::string_view constraints) const {
    using Self = LinearQkv;
    return kernels_for_rows<Self>(*this, {&Self::positions, &Self::slots, &Self::out}, hardware, constraints);
  }

  void normalise(ExpectedRow& head, const Array& norm) const {
    double squares = 0;
    double errors = 0;
    for (const Expected& each : head) {
      squares += each.value * each.value;
      errors += each.slack * each.slack;
    }
    const auto size = static_cast<double>(head.size());
    const double factor = 1 / std::sqrt(squares / size + eps);
    const double drift = std::sqrt(errors / size) * factor + 1e-6;
    const std::vector<double> weights = values_of(norm);
    for (std::size_t i = 0; i < head.size(); ++i) {
      const double scale = factor * weights[i];
      head[i] = {head[i].value * scale, (head[i].slack + drift * std::abs(head[i].value)) * std::abs(scale)};
    }
  }

  ExpectedRow reference(const Array& result, const Extents& index) const {
    const bool is_q = &result == &out;
    const std::int64_t row = is_q ? index[0] : last_row_with(slots, index[0] * k_cache.shape[1] + index[1]);
    if (row < 0) return exactly(row_at(result, index));
    const std::int64_t number = index.back() + (is_q ? 0 : &result == &k_cache ? heads() : heads() + kv_heads());
    ExpectedRow head = expected_row(row, number * head_size(), head_size());
    if (&result == &v_cache) return head;
    if (q_norm) normalise(head, is_q ? q_norm : k_norm);
    return turned(head, cos, sin, static_cast<std::int64_t>(element_at(positions, {row})), false);
  }

  std::optional<double> sample_value(const Array& input, std::int64_t index, double uniform) const {
    if (&input == &positions) return std::floor(uniform * static_cast<double>(cos.shape[0]));
    if (&input == &slots) return std::floor(uniform * static_cast<double>(k_cache.shape[0] * k_cache.shape[1]));
    return DecoderProduct::sample_value(input, index, uniform);
  }

  static LinearQkv sample(Sampler& draw) {
    const std::int64_t size = draw.is_large() ? draw.pick({64, 128}) : draw.pick({16, 32, 64, 128});
    const std::int64_t kv = draw.is_large() ? draw.pick({4, 8}) : draw.between(1, 2);
    const std::int64_t all = kv * (2 + (draw.is_large() ? draw.between(2, 8) : draw.between(1, 2)));
    const WeightInfo info = sample_weight(draw, all * size, draw.extent({200, 2048, 8192, 128}));
    LinearQkv call{DecoderProduct::sample(draw, info, draw.one_in(2))};
    call.activation = Activation::none;
    call.cos = call.sin = Sampler::array(draw.float_type(), {draw.between(1, 40), size / 2});
    call.positions = call.slots = Sampler::array(Type::int32, {call.x.shape[0]});
    call.k_cache = call.v_cache = Sampler::array(Type::bf16, {draw.extent({4, 8, 8}), draw.between(1, 7), kv, size});
    if (draw.one_in(2)) call.q_norm = call.k_norm = Sampler::array(draw.float_type(), {size});
    return call;
  }
};

void run_qkv(const DecoderProduct& product, const QkvSteps& steps, const Tensor& q, const LinearOptions& options) {
  check_plain(options);
  LinearQkv call{product,       steps.cos,   steps.sin,    steps.positions, steps.k_cache,
                 steps.v_cache, steps.slots, steps.q_norm, steps.k_norm,    steps.eps};
  call.out = q;
  run(call, options);
}

}  // namespace

Operators linear_qkv_operators() { return operators_of<LinearQkv>(); }

}  // namespace kachel::detail::op

void kachel::linear_qkv(const ConstMatrix& x, const PackedWeight& weight, const QkvSteps& steps, const Tensor& q,
                        const LinearOptions& options) {
  detail::op::run_qkv(detail::op::DecoderProduct::of(x, weight, options), steps, q, options);
}

void kachel::linear_qkv(const Normalized& x, const PackedWeight& weight, const QkvSteps& steps, const Tensor& q,
                        const LinearOptions& options) {
  detail::op::run_qkv(detail::op::DecoderProduct::of(x, weight, options), steps, q, options);
}
