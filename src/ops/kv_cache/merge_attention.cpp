// merge_attention: makes the result over all keys from the results over parts of them.
#include <bit>

#include "ops/kv_cache/heads.hpp"
#include "ops/table.hpp"

namespace kachel::detail::op {

KACHEL_FIELDS(MergeConfig, KACHEL_FACT(type), KACHEL_FACT(out), KACHEL_FACT(vector), KACHEL_FACT(arrays),
              KACHEL_CHOICE(in_flight), KACHEL_CHOICE(threads))

namespace {

struct MergeKernels {
  using Problem = MergeConfig;
  using Config = MergeConfig;
  static constexpr std::string_view kName = "merge_attention";

  static std::vector<Config> candidates(Problem problem, const Hardware& /*hardware*/) {
    std::vector<Config> configs;
    for (const u16 in_flight : problem.arrays == 2 ? std::vector<u16>{2} : std::vector<u16>{4, 2, 8}) {
      for (const u16 threads : {128, 256}) {
        problem.in_flight = in_flight;
        problem.threads = threads;
        configs.push_back(problem);
      }
    }
    return configs;
  }

  static KernelSource source(const Config& config) { return merge_source(config); }
};

AttentionPart part_of(const ConstTensor& out, const ConstTensor& lse) { return {head_array(out), lse_array(lse)}; }

template <class Values>
Values without_first(const Values& values) {
  return Values::of(values.begin() + 1, values.size() - 1);
}

struct MergeAttention {
  using Config = MergeConfig;

  ArrayList outs;
  ArrayList lses;
  bool stacked = false;
  Array out = {};
  std::optional<Type> out_dtype = {};
  Array lse = {};

  static constexpr std::string_view kName = "merge_attention";

  static Parameters parameters() {
    using Self = MergeAttention;
    return {input("outs", &Self::outs),           input("lses", &Self::lses),
            value("stacked", &Self::stacked),     output("out", &Self::out).in_place_of("outs"),
            value("out_dtype", &Self::out_dtype), result("lse", &Self::lse)};
  }

  std::int64_t count() const { return stacked ? outs[0].shape[0] : std::ssize(outs); }

  ConstTensor part(const ArrayList& list, std::int64_t index) const {
    if (!stacked) return list[index];
    const Array& all = list[0];
    return {index == 0 ? all.data : advanced(all.data, index * all.strides[0], all.type), all.type, all.device,
            without_first(all.shape), without_first(all.strides)};
  }

  void check_lists() const {
    if (outs.empty() || outs.size() > (stacked ? 1 : kMostMergedParts)) {
      throw BadCall(
          fmt::format("outs has {} arrays. Give a list of 1 to {} parts, or one array with all of them stacked",
                      outs.size(), kMostMergedParts));
    }
    if (lses.size() != outs.size()) {
      throw BadCall(fmt::format("lses has {} arrays, and outs has {}. Give one for each", lses.size(), outs.size()));
    }
    if (stacked && outs[0].rank() != 4 && outs[0].rank() != 5) {
      throw BadCall(fmt::format("outs has shape {}, but stacked it must be [parts, B, Sq, H, D] or [parts, T, H, D]",
                                shape_text(outs[0].shape)));
    }
  }

  void check(Results& results) {
    check_lists();
    const Array& first = outs[0];
    check_float(first.name, first.type);
    check_heads(first.name, part(outs, 0));
    Extents lse_shape = stacked ? Extents{count()} : Extents{};
    for (const std::int64_t extent : as_in_lse(part(outs, 0).shape)) lse_shape.push_back(extent);
    for (std::size_t i = 0; i < outs.size(); ++i) {
      check_type(outs[i].name, outs[i].type, {first.type});
      check_shape(outs[i].name, outs[i], first.shape, "the shape of the first part");
      check_type(lses[i].name, lses[i].type, {Type::fp32});
      check_shape(lses[i].name, lses[i], lse_shape, "with the heads before the queries");
    }
    const Sizes shape = stacked ? without_first(results.shape_of(first)) : results.shape_of(first);
    const Type type = result_type(out, out_dtype, first.type);
    check_float(out ? "out" : "out_dtype", type);
    results.define(out, type, shape);
    results.define(lse, Type::fp32, as_in_lse(shape));
  }

  void launch(Launcher& launcher) const {
    MergeConfig problem{.type = outs[0].type, .out = out.type, .vector = vector_of(out)};
    if (outs.size() > 1) problem.arrays = outs.size() <= 4 ? std::bit_ceil(outs.size()) : kMostMergedParts;
    MergeArguments<> arguments{.grid = {},
                               .cols = static_cast<int>(out.shape.back()),
                               .count = static_cast<int>(count()),
                               .out_step = stacked ? outs[0].strides[0] : 0,
                               .lse_step = stacked ? lses[0].strides[0] : 0,
                               .merged = part_of(out, lse),
                               .parts = {}};
    for (std::int64_t i = 0; i < std::ssize(outs); ++i) {
      problem.vector = std::min(problem.vector, vector_of(outs[i]));
      arguments.parts[i] = part_of(part(outs, i), part(lses, i));
    }
    launch_merge(launcher, launcher.plan<MergeKernels>(problem), arguments, out.shape);
  }

  /// `index` is one of the log-sum-exp's.
  Expected expected_lse(const Extents& index) const {
    double top = -std::numeric_limits<double>::infinity();
    for (std::int64_t i = 0; i < count(); ++i) top = std::max(top, element_at(part(lses, i), index));
    double total = 0;
    for (std::int64_t i = 0; i < count(); ++i) {
      const double own = element_at(part(lses, i), index);
      total += std::isinf(own) && own < 0 ? 0 : std::exp(own - top);
    }
    return {top + std::log(total), 0x1p-22 * (std::abs(top) + 4 + static_cast<double>(count()))};
  }

  ExpectedRow reference(const Array& result, const Extents& index) const {
    ExpectedRow row(result.shape.back());
    Extents whole = index;
    whole.push_back(0);
    if (&result == &lse) {
      for (std::size_t col = 0; col < row.size(); ++col, ++whole.back()) row[col] = expected_lse(whole);
      return row;
    }
    const double all = expected_lse(as_in_lse(whole)).value;
    for (std::int64_t i = 0; i < count(); ++i) {
      const double own = element_at(part(lses, i), as_in_lse(whole));
      if (std::isinf(own) && own < 0) continue;
      const std::vector<double> values = row_at(part(outs, i), index);
      const double error = 0x1p-22 * (all - own + 4 + static_cast<double>(count()));
      for (std::size_t col = 0; col < row.size(); ++col) {
        const double term = std::exp(own - all) * values[col];
        row[col] = {row[col].value + term, row[col].slack + error * std::abs(term)};
      }
    }
    return row;
  }

  /// Some parts have seen no key.
  std::optional<double> sample_value(const Array& input, std::int64_t /*index*/, double uniform) const {
    if (std::ranges::none_of(lses, [&](const Array& each) { return &each == &input; })) return std::nullopt;
    return uniform < 0.2 ? -std::numeric_limits<double>::infinity() : 10 * uniform - 5;
  }

  static MergeAttention sample(Sampler& draw) {
    const Type type = draw.float_type();
    Extents shape = draw_tokens_and_heads(draw);
    shape.push_back(draw.extent({150, 64, 256, 64}));
    const std::int64_t parts = draw.pick({1, 2, 2, 2, 3, 5});
    if (draw.one_in(3)) {
      return {{Sampler::array(type, {parts}, shape)}, {Sampler::array(Type::fp32, {parts}, as_in_lse(shape))}, true};
    }
    return {ArrayList(parts, Sampler::array(type, shape)),
            ArrayList(parts, Sampler::array(Type::fp32, as_in_lse(shape)))};
  }
};

}  // namespace

Operators merge_attention_operators() { return operators_of<MergeAttention>(); }

}  // namespace kachel::detail::op

void kachel::merge_attention(const std::vector<ConstTensor>& outs, const std::vector<ConstTensor>& lses,
                             const Tensor& out, const Tensor& lse, const MergeAttentionOptions& options) {
  detail::op::run(
      detail::op::MergeAttention{{outs.begin(), outs.end()}, {lses.begin(), lses.end()}, options.stacked, out, {}, lse},
      options);
}
