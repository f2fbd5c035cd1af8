#include "planned_kernels.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <numeric>
#include <random>
#include <set>

#include "kachel/gemm/config_error.hpp"
#include "matmul_harness.hpp"

namespace kachel::detail {
namespace {

std::vector<Config> values_of(const std::map<std::string, Config>& distinct) {
  std::vector<Config> configs;
  configs.reserve(distinct.size());
  for (const auto& [text, config] : distinct) configs.push_back(config);
  return configs;
}

/// Each of the problems with each of the values.
template <class Value, class Set>
void vary(std::vector<Problem>& problems, std::initializer_list<Value> values, const Set& set) {
  std::set<Problem> varied;
  for (const Problem& problem : problems) {
    for (const Value value : values) {
      Problem changed = problem;
      set(changed, value);
      varied.insert(changed);
    }
  }
  problems.assign(varied.begin(), varied.end());
}

/// From aligned and compact to the worst.
void vary_strides(std::vector<Problem>& problems) {
  vary(problems, {0, 1, 2}, [](Problem& p, int level) {
    p.vector_bytes = level == 0 ? 16 : std::min(bytes_of(p.a), p.packed ? 2 : bytes_of(p.b));
    p.inputs_fit_tma = p.c_fits_tma = p.traits.c_in_fours = level == 0;
    p.fits_buffers = level < 2;
  });
}

/// Those that pack refuses are left out.
std::vector<WeightPlan> every_kind_of_weight() {
  std::vector<PackOptions> packings{{}, {.sparse = true}};
  for (const Type scale : {Type::bf16, Type::fp32}) {
    for (const int group : {16, 32, 64, 128}) {
      const PackOptions groups{.group_size = group, .scales = ConstMatrix{.type = scale}};
      packings.insert(packings.end(), 4, groups);
      packings.end()[-1].zeros = ConstMatrix{};
      packings.end()[-2].group_rows = group;
      packings.end()[-3].sparse = true;
    }
  }
  for (const int group : {32, 128}) {
    for (const bool symmetric : {false, true})
      packings.push_back({.group_size = group, .symmetric = symmetric, .activations = Type::int8});
  }
  std::vector<WeightPlan> weights;
  for (const FormatTraits& format : all_formats()) {
    for (const PackOptions& packing : packings) {
      try {
        weights.push_back(plan_weight(format.format, 256, 256, packing));
      } catch (const BadCall&) {
        continue;
      }
    }
  }
  return weights;
}

/// Returns the same product as moe or a decoder poses it.
std::vector<Problem> in_a_model(const Problem& plain) {
  std::vector<Problem> problems{plain};
  if (plain.traits.experts) {
    vary(problems, {Routing::by_order, Routing::by_id}, [](Problem& p, Routing way) { p.traits.routing = way; });
    return problems;
  }
  const auto with_tail = [&](Tail tail, u8 span) {
    Problem problem = plain;
    problem.traits.a_has_squares = tail != Tail::add_norm && plain.a == Type::bf16;
    problem.traits.tail = tail;
    problem.traits.tail_span = span;
    return problem;
  };
  if (plain.traits.gated) return {with_tail(Tail::none, 0)};
  return {with_tail(Tail::add_norm, 16), with_tail(Tail::add_norm, 64), with_tail(Tail::qkv, 64),
          with_tail(Tail::qkv, 128)};
}

}  // namespace

std::vector<Problem> every_kind_of_layer() {
  std::vector<Problem> problems;
  for (const WeightPlan& weight : every_kind_of_weight()) {
    for (const Type x : {Type::bf16, Type::fp16, Type::fp8, Type::bf8, Type::int8}) {
      if (!can_multiply_packed(x, weight.packing.codes, weight.info.two_level) ||
          (x == Type::int8 && weight.packing.scale_group == 16))
        continue;
      problems.push_back(contiguous_problem(1, weight, x, Type::bf16));
    }
  }
  vary(problems, {-1, 32, 128}, [](Problem& p, int group) {
    if (!is_half(p.a)) describe_a_scales(p.traits, group);
  });
  vary(problems, {Scaling::early, Scaling::fine, Scaling::late}, [](Problem& p, Scaling way) {
    const bool exists = way != Scaling::fine || (p.a == Type::bf16 && p.traits.scale_group > 0);
    if (exists && is_half(p.a) && is_narrow(p.b)) p.earliest_scaling = way;
    if (way == Scaling::late && (p.traits.scale == Type::e8m0 || p.traits.scale == Type::uint8))
      p.earliest_scaling = way;
  });
  vary_strides(problems);
  return problems;
}

std::vector<Problem> every_kind_of_matmul() {
  std::vector<Problem> problems;
  for (const test::Types& types : test::all_types()) {
    problems.push_back({.m = 1,
                        .n = 1,
                        .k = 1,
                        .a = types.a,
                        .b = types.b,
                        .c = types.c,
                        .traits = {.fast_math = types.fast_math},
                        .packed = false});
  }
  vary(problems, {false, true}, [](Problem& p, bool k_major) { p.traits.a_k_major = k_major; });
  vary(problems, {false, true}, [](Problem& p, bool k_major) { p.traits.b_k_major = k_major; });
  vary(problems, {0, 2}, [](Problem& p, int inputs) {
    if (!is_narrow(p.a) && !is_narrow(p.b)) p.traits.a_inputs = p.traits.b_inputs = static_cast<u8>(inputs);
  });
  vary_strides(problems);
  return problems;
}

Problem layer(std::int64_t m, std::int64_t n, std::int64_t k, Type b, Type a) {
  const Format format = std::ranges::find(all_formats(), b, &FormatTraits::codes)->format;
  return contiguous_problem(m, plan_weight(format, n, k, {}), a, a);
}

std::vector<Config> sample_of(std::vector<Config> configs, std::size_t count) {
  std::ranges::shuffle(configs, std::mt19937(1 + test::test_seed()));
  if (!test::test_all()) configs.resize(std::min<std::size_t>(configs.size(), count));
  return configs;
}

std::vector<Config> planned_for(const std::vector<Problem>& layers, const Hardware& hardware,
                                std::string_view constraints) {
  std::map<std::string, Config> distinct;
  for (Problem problem : layers) {
    for (const std::int64_t m : all_planned_m()) {
      if (m != coarse_m(m) && !test::test_all() && (m / 16 + test::test_seed()) % 11 != 0) continue;
      if (m > 64 && (has_small_steps(problem.traits) || problem.traits.routing == Routing::by_id)) break;
      problem.m = m;
      const Config config = plan(problem, hardware, Constraints(constraints));
      distinct.emplace(gemm_source(config).text, config);
    }
  }
  return values_of(distinct);
}

std::vector<Problem> usual_layers() {
  std::vector<Problem> layers;
  for (const Type b : {Type::int4, Type::bf16}) {
    for (const auto& [n, k] : {std::pair{4096, 4096}, {28672, 4096}, {4096, 14336}, {10240, 8192}, {6144, 4096}}) {
      layers.push_back(layer(1, n, k, b));
    }
  }
  return layers;
}

std::vector<Problem> other_layers() {
  std::vector<Problem> layers;
  for (const auto& [n, k] : {std::pair{2880, 2880}, {50257, 768}, {4096, 3420}, {1001, 4099}}) {
    for (const Type a : {Type::bf16, Type::fp16}) {
      layers.push_back(layer(1, n, k, a, a));
      Problem problem = layer(1, n, k, Type::int4, a);
      layers.push_back(problem);
      problem.traits.scale = Type::fp16;
      problem.traits.scale_group = 32;
      layers.push_back(problem);
      problem.earliest_scaling = a == Type::bf16 ? Scaling::fine : Scaling::late;
      layers.push_back(problem);
    }
  }
  return layers;
}

std::vector<Problem> layers_of_all_formats() {
  struct Kind {
    Format format;
    Type x;
    PackOptions packing = {};
    std::int64_t x_group_size = -1;
    Scaling earliest_scaling = Scaling::early;
  };
  const PackOptions blocks{.group_size = 128, .group_rows = 128, .scales = ConstMatrix{}};
  const PackOptions gptq{.scales = ConstMatrix{.type = Type::fp16}, .zeros = ConstMatrix{}};
  const std::vector<Kind> kinds{{Format::fp8, Type::bf16},
                                {Format::int8, Type::fp16},
                                {Format::mxfp4, Type::bf16},
                                {Format::nvfp4, Type::bf16},
                                {Format::int4, Type::bf16, {.zeros = ConstMatrix{}}},
                                {Format::int4, Type::bf16, gptq, -1, Scaling::fine},
                                {Format::fp8, Type::bf16, blocks, -1, Scaling::fine},
                                {Format::int4, Type::fp8},
                                {Format::mxfp4, Type::fp8},
                                {Format::int4, Type::int8, {.activations = Type::int8}},
                                {Format::int4, Type::bf16, {.activations = Type::int8}},
                                {Format::fp8, Type::fp8},
                                {Format::fp8, Type::fp8, blocks, 128},
                                {Format::int8, Type::int8},
                                {Format::bf16, Type::bf16, {.sparse = true}},
                                {Format::fp8, Type::fp8, {.sparse = true}}};
  std::vector<Problem> layers;
  for (Kind kind : kinds) {
    for (const bool experts : {false, true}) {
      for (const bool gated : {false, true}) {
        if (experts) kind.packing.experts = 16;
        kind.packing.gated = gated;
        const WeightPlan weight =
            plan_weight(kind.format, experts ? 16 * 1536 : 6144, experts ? 2048 : 4096, kind.packing);
        const LinearOptions options{.activation = gated ? Activation::swiglu : Activation::none,
                                    .x_group_size = kind.x_group_size};
        layers.push_back(contiguous_problem(1, weight, kind.x, Type::bf16, options));
        layers.back().earliest_scaling = kind.earliest_scaling;
        std::ranges::copy(in_a_model(layers.back()), std::back_inserter(layers));
      }
    }
  }
  return layers;
}

std::vector<Config> planned_for_matmul(const Hardware& hardware) {
  std::map<std::string, Config> distinct;
  for (const test::Types& types : test::all_types()) {
    for (const Shape size : {Shape{16, 4096, 4096}, {1024, 1024, 1024}, {4096, 4096, 4096}, {333, 555, 777}}) {
      for (const int majors : {0, 1, 2, 3}) {
        const int vector_bytes = std::gcd(size.k * std::min(bits_of(types.a), bits_of(types.b)) / 8, 16);
        const Problem problem{.m = size.m,
                              .n = size.n,
                              .k = size.k,
                              .a = types.a,
                              .b = types.b,
                              .c = types.c,
                              .traits = {.a_k_major = majors % 2 == 0,
                                         .b_k_major = majors / 2 == 0,
                                         .c_in_fours = size.n % 4 == 0,
                                         .fast_math = types.fast_math,
                                         .grouped = majors == 2 && size.m == 1024},
                              .packed = false,
                              .vector_bytes = vector_bytes,
                              .inputs_fit_tma = vector_bytes == 16,
                              .c_fits_tma = is_half(types.c) && size.n % 8 == 0};
        const Config config = plan(problem, hardware, {});
        distinct.emplace(gemm_source(config).text, config);
      }
    }
  }
  return values_of(distinct);
}

std::vector<Config> planned_as_last_resort(const Hardware& hardware) {
  std::map<std::string, Config> distinct;
  for (const auto& kinds : {every_kind_of_layer(), every_kind_of_matmul()}) {
    for (Problem problem : kinds) {
      problem.n = problem.k = 1001;
      const Config config = plan(problem, hardware, Constraints("unstable.loop=warp"));
      const bool spills = config.arch == Arch::gfx1201 && config.unstable.may_spill && !config.unstable.buffers;
      if (config.stages == 1 && !spills) distinct.emplace(gemm_source(config).text, config);
    }
  }
  return values_of(distinct);
}

std::string describe(const Config& config) { return fmt::format("{}: {}", op::facts_text(config), to_string(config)); }

}  // namespace kachel::detail
