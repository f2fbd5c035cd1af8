// append_kv: writes new keys and values into a paged cache.
#include "ops/kv_cache/heads.hpp"
#include "ops/kv_cache/reference.hpp"
#include "ops/table.hpp"

namespace kachel::detail::op {

KACHEL_FIELDS(AppendKvConfig, KACHEL_FACT(type), KACHEL_FACT(cache), KACHEL_FACT(vector), KACHEL_FACT(dense_slots),
              KACHEL_CHOICE(heads))

namespace {

struct AppendKvKernels {
  /// It is the config that suits the heads.
  using Problem = AppendKvConfig;
  using Config = AppendKvConfig;
  static constexpr std::string_view kName = "append_kv";

  static std::vector<Config> candidates(const Problem& problem, const Hardware& /*hardware*/) {
    std::vector<Config> configs{problem};
    for (const u8 heads : {1, 2, 4}) {
      if (heads != problem.heads) configs.emplace_back(problem).heads = heads;
    }
    return configs;
  }

  static KernelSource source(const Config& config) {
    return kernel_source({kName, "ops/kv_cache/append_kv.hpp", "AppendKvKernel<chosen()>"}, config);
  }
};

struct AppendKv {
  using Config = AppendKvConfig;

  Array k;
  Array v;
  Array k_cache;
  Array v_cache;
  Array slots;
  Array k_scale = {};
  Array v_scale = {};

  static constexpr std::string_view kName = "append_kv";

  static Parameters parameters() {
    return {input("k", &AppendKv::k),
            input("v", &AppendKv::v),
            updated("k_cache", &AppendKv::k_cache),
            updated("v_cache", &AppendKv::v_cache),
            input("slots", &AppendKv::slots),
            input("k_scale", &AppendKv::k_scale).optional(),
            input("v_scale", &AppendKv::v_scale).optional()};
  }

  std::int64_t heads() const { return k.shape[1]; }

  void check_scale(const Array& scale) const {
    if (!scale) return;
    if (k_cache.type != Type::fp8) {
      throw BadCall(fmt::format("{} is given, but the caches have type {}. Leave it out, as only fp8 has scales",
                                scale.name.text(), name_of(k_cache.type)));
    }
    check_type(scale.name, scale.type, {Type::fp32});
    if (scale.rank() > 1 || count_elements(scale.shape) != 1) {
      check_shape(scale.name, scale, {heads()}, "a scale for each head, or else a single one");
    }
  }

  void check(Results& /*results*/) const {
    check_type(k.name, k.type, {Type::bf16, Type::fp16});
    check_type(v.name, v.type, {k.type});
    check_type(k_cache.name, k_cache.type, {k.type, Type::fp8});
    check_type(v_cache.name, v_cache.type, {k_cache.type});
    check_type(slots.name, slots.type, {Type::int32});
    for (const Array* rows : {&k, &v}) {
      check_rank(rows->name, *rows, 3);
      check_heads(rows->name, *rows);
    }
    check_shape(v.name, v, {k.shape[0], heads(), v.shape[2]}, "with the rows and heads of k");
    check_rank(k_cache.name, k_cache, 4);
    check_shape(k_cache.name, k_cache, {k_cache.shape[0], k_cache.shape[1], heads(), k.shape[2]},
                "with the heads of k");
    check_shape(v_cache.name, v_cache, {k_cache.shape[0], k_cache.shape[1], heads(), v.shape[2]},
                "with the pages of k_cache and the heads of v");
    check_shape(slots.name, slots, {k.shape[0]}, "a slot for each row of k");
    check_scale(k_scale);
    check_scale(v_scale);
  }

  static std::int64_t scale_stride(const Array& scale) {
    return count_elements(scale.shape) > 1 ? scale.strides[0] : 0;
  }

  AppendedRows side_of(const Array& rows, const Array& cache, const Array& scale, std::int64_t first) const {
    const auto cols = static_cast<int>(rows.shape[2]);
    AppendedRows side{head_array(rows), head_array(cache), {}, cols};
    if (cols > 0) side.rows.data = advanced(rows.data, first * rows.strides[0], rows.type);
    if (scale) side.scales = {scale.data, static_cast<int>(heads()), 1, scale_stride(scale)};
    return side;
  }

  void launch(Launcher& launcher) const {
    const u8 vector = std::min({vector_of(k), vector_of(v), vector_of(k_cache), vector_of(v_cache)});
    const auto runs = static_cast<int>(ceil_div<std::int64_t>(std::max(k.shape[2], v.shape[2]), kHeadRun));
    const u8 in_thread = heads() > 1 && heads() * runs > Config::kThreadsInRow ? 2 : 1;
    const auto& plan =
        launcher.plan<AppendKvKernels>({k.type, k_cache.type, vector, as_vector(slots).stride == 1, in_thread});
    const std::int64_t groups = ceil_div<std::int64_t>(heads(), plan.config().heads);
    const std::int64_t pieces = ceil_div<std::int64_t>(groups * runs, Config::kThreadsInRow);
    for (std::int64_t first = 0; first < k.shape[0]; first += kMostRowsWithSlots) {
      const auto rows = static_cast<int>(std::min(k.shape[0] - first, kMostRowsWithSlots));
      const AppendKvArguments arguments{
          .k = side_of(k, k_cache, k_scale, first),
          .v = side_of(v, v_cache, v_scale, first),
          .slots = {advanced(slots.data, first * slots.strides[0], slots.type), 1, rows, 0, slots.strides[0]},
          .page_size = Divisor::of(static_cast<int>(k_cache.shape[1])),
          .runs = Divisor::of(runs),
          .pieces = Divisor::of(static_cast<int>(pieces)),
          .pages = static_cast<int>(k_cache.shape[0]),
          .heads = static_cast<int>(heads())};
      launcher.launch(plan,
                      {.blocks = ceil_div(rows, Config::kRows) * pieces,
                       .threads = Config::kThreads,
                       .shared_bytes = Config::kSharedBytes,
                       .overlap = true},
                      arguments);
    }
  }

  ExpectedRow reference(const Array& cache, const Extents& index) const {
    const std::int64_t row = last_row_with(slots, index[0] * cache.shape[1] + index[1]);
    if (row < 0) return exactly(row_at(cache, index));
    const bool is_k = &cache == &k_cache;
    const Array& scale = is_k ? k_scale : v_scale;
    ExpectedRow values = exactly(row_at(is_k ? k : v, {row, index[2]}));
    const double divisor = scale ? element_at(scale, broadcast_index(scale.shape, {index[2]})) : 1;
    for (Expected& each : values) each = {each.value / divisor, scale ? 0x1p-22 * std::abs(each.value / divisor) : 0};
    return values;
  }

  /// Slots are scattered, and repeat only where there are more rows than slots. The smallest scales saturate.
  std::optional<double> sample_value(const Array& input, std::int64_t index, double uniform) const {
    constexpr std::int64_t kPrime = 1000003;
    if (input.type == Type::fp32) return std::exp2(-11 * uniform);
    if (input.type != Type::int32) return std::nullopt;
    return static_cast<double>(index * kPrime % std::max<std::int64_t>(k_cache.shape[0] * k_cache.shape[1], 1));
  }

  static AppendKv sample(Sampler& draw) {
    const Type type = draw.pick({Type::bf16, Type::bf16, Type::fp16});
    const Type cache = draw.one_in(3) ? Type::fp8 : type;
    const std::int64_t rows = draw.extent({40, 2048, 16384});
    const std::int64_t heads = draw.extent({5, 4, 16});
    const std::int64_t cols = draw.extent({150, 64, 256, 64});
    const std::int64_t v_cols = draw.one_in(4) ? ceil_div<std::int64_t>(cols, 2) : cols;
    // All of a large sample's cache is written, so that the call moves as many bytes as its arrays have.
    const std::int64_t page_size = draw.is_large() ? 16 : draw.between(1, 7);
    const std::int64_t pages = draw.is_large() ? ceil_div(rows, page_size) : draw.extent({9, 1, 1});
    const auto scale = [&] {
      return cache == Type::fp8 && !draw.one_in(4) ? Sampler::array(Type::fp32, {heads}) : Array();
    };
    return {Sampler::array(type, {rows, heads, cols}),
            Sampler::array(type, {rows, heads, v_cols}),
            Sampler::array(cache, {pages, page_size, heads, cols}),
            Sampler::array(cache, {pages, page_size, heads, v_cols}),
            Sampler::array(Type::int32, {rows}),
            scale(),
            scale()};
  }
};

}  // namespace

Operators append_kv_operators() { return operators_of<AppendKv>(); }

}  // namespace kachel::detail::op

void kachel::append_kv(const ConstTensor& k, const ConstTensor& v, const Tensor& k_cache, const Tensor& v_cache,
                       const ConstTensor& slots, const AppendKvOptions& options) {
  detail::op::run(detail::op::AppendKv{k, v, k_cache, v_cache, slots, options.k_scale, options.v_scale}, options);
}
