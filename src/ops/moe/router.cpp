#include "ops/moe/router.hpp"

#include <bit>

#include "kachel/ops/moe/router_arguments.hpp"
#include "ops/row/reference.hpp"

namespace kachel::detail::op {

KACHEL_VALUE_NAMES(Scoring, "softmax", "sigmoid")
KACHEL_FIELDS(RouterConfig, KACHEL_FACT(x), KACHEL_FACT(bias), KACHEL_FACT(biased), KACHEL_FACT(sigmoid),
              KACHEL_FACT(lanes), KACHEL_FACT(elements), KACHEL_CHOICE(threads))

namespace {

constexpr std::int64_t kMostExperts = 1024;
constexpr std::int64_t kTeam = RouterConfig::kTeam;

struct RouterKernels {
  using Problem = RouterConfig;
  using Config = RouterConfig;
  static constexpr std::string_view kName = "router";
  static constexpr bool kKeepsBatchInvariance = true;

  static std::vector<Config> candidates(const Problem& problem, const Hardware& /*hardware*/) {
    std::vector<Config> configs;
    for (const u16 threads : {128, 64, 256}) configs.emplace_back(problem).threads = threads;
    return configs;
  }

  static KernelSource source(const Config& config) {
    return kernel_source({kName, "ops/moe/router.hpp", "RouterKernel<chosen()>"}, config);
  }
};

ExpectedRow expected_sigmoid(const std::vector<double>& logits) {
  ExpectedRow row;
  for (const double logit : logits) {
    const double value = 1 / (1 + std::exp(-logit));
    row.push_back({value, std::isinf(logit) ? 0 : 0x1p-22 * (2 + std::abs(logit)) * value + 0x1p-126});
  }
  return row;
}

/// Something that competes for a place: an expert or a group.
struct Rival {
  std::int64_t number = 0;
  Expected merit = {};
  std::vector<double> made_of = {};  ///< Rivals that are made of the same numbers tie in any arithmetic.
};

/// Keeps the best, in falling order. Returns false if right arithmetic could also choose or order them otherwise.
bool keep_best(std::vector<Rival>& rivals, std::int64_t count) {
  std::ranges::sort(rivals, std::greater{}, [](const Rival& each) {
    return std::tuple(std::isnan(each.merit.value), std::isnan(each.merit.value) ? 0 : each.merit.value, -each.number);
  });
  bool is_certain = true;
  for (std::int64_t i = 0; i < count; ++i) {
    const auto is_close = [&](const Rival& other) {
      const double slack = rivals[i].merit.slack + other.merit.slack;
      return slack > 0 && rivals[i].merit.value - other.merit.value <= slack && rivals[i].made_of != other.made_of;
    };
    is_certain = is_certain && std::none_of(rivals.begin() + i + 1, rivals.end(), is_close);
  }
  rivals.resize(count);
  return is_certain;
}

Expected sum_of(const Expected& a, const Expected& b) {
  const double sum = a.value + b.value;
  return {sum, std::isfinite(sum) ? a.slack + b.slack + 0x1p-24 * std::abs(sum) : 0};
}

/// Leaves the experts of the best groups. Returns false as keep_best does.
bool keep_top_groups(std::vector<Rival>& experts, const Router& call) {
  const std::int64_t size = std::ssize(experts) / call.groups;
  std::vector<Rival> groups;
  for (std::int64_t group = 0; group < call.groups; ++group) {
    std::vector<Rival> best(experts.begin() + group * size, experts.begin() + (group + 1) * size);
    keep_best(best, std::min<std::int64_t>(call.bias ? 2 : 1, size));
    Rival& whole = groups.emplace_back(Rival{group, best[0].merit, best[0].made_of});
    if (best.size() == 1) continue;
    whole.merit = sum_of(whole.merit, best[1].merit);
    whole.made_of.insert(whole.made_of.end(), best[1].made_of.begin(), best[1].made_of.end());
  }
  const bool is_certain = keep_best(groups, call.top_groups);
  std::erase_if(experts,
                [&](const Rival& each) { return std::ranges::count(groups, each.number / size, &Rival::number) == 0; });
  return is_certain;
}

}  // namespace

void Router::check_router() const {
  const std::int64_t experts = x.shape.back();
  if (groups < 1 || groups > kTeam || experts % groups != 0) {
    throw BadCall(
        fmt::format("groups is {}, but it must be from 1 to {}, and divide the {} experts", groups, kTeam, experts));
  }
  if (top_groups < 1 || top_groups > groups) {
    throw BadCall(fmt::format("top_groups is {}, but it must be from 1 to groups, which is {}", top_groups, groups));
  }
  if (experts > kMostExperts) {
    throw BadCall(
        fmt::format("x has rows of {}. With scoring, bias or groups, use at most {} experts", experts, kMostExperts));
  }
  if (const std::int64_t left = experts / groups * top_groups; k > std::min(left, kTeam)) {
    throw BadCall(fmt::format(
        "k is {}. With scoring, bias or groups, use at most {}, and at most the {} experts of the top groups", k, kTeam,
        left));
  }
  if (!bias) return;
  check_float(bias.name, bias.type);
  check_shape(bias.name, bias, {experts}, "one for each expert");
}

void Router::launch_router(Launcher& launcher) const {
  const std::int64_t size = x.shape.back() / groups;
  const auto lanes = kTeam / static_cast<std::int64_t>(std::bit_ceil(static_cast<std::uint64_t>(groups)));
  const auto elements = std::bit_ceil(static_cast<std::uint64_t>(ceil_div(size, lanes)));
  const RouterConfig problem{x.type,
                             bias ? bias.type : Type::fp32,
                             static_cast<bool>(bias),
                             scoring == Scoring::sigmoid,
                             static_cast<u8>(lanes),
                             static_cast<u8>(elements)};
  for_each_matrix<3>(launcher, {&x, &values, &indices}, [&](Launcher& each, const auto& matrices) {
    const auto& plan = each.plan<RouterKernels>(problem);
    const int threads = plan.config().threads;
    const RouterArguments arguments{strided(matrices[0]),     bias ? strided(as_row(as_vector(bias))) : StridedArray{},
                                    strided(matrices[1]),     strided(matrices[2]),
                                    static_cast<int>(groups), static_cast<int>(top_groups),
                                    static_cast<int>(size),   renormalize};
    each.launch(plan, {.blocks = ceil_div(matrices[0].rows, threads / kTeam), .threads = threads, .overlap = true},
                arguments);
  });
}

ExpectedRow Router::router_reference(const Array& result, const Extents& index) const {
  const std::vector<double> logits = row_at(x, index);
  const std::vector<double> biases = values_of(bias);
  const ExpectedRow scores = scoring == Scoring::sigmoid ? expected_sigmoid(logits) : expected_softmax(logits);
  std::vector<Rival> experts;
  experts.reserve(logits.size());
  for (std::int64_t e = 0; e < std::ssize(logits); ++e) {
    experts.push_back(bias ? Rival{e, sum_of(scores[e], {biases[e]}), {logits[e], biases[e]}} : Rival{e, {logits[e]}});
  }
  const bool has_certain_groups = keep_top_groups(experts, *this);
  const bool is_certain = keep_best(experts, k) && has_certain_groups;
  Expected sum{1e-20};
  for (const Rival& each : experts) sum = sum_of(sum, scores[each.number]);
  ExpectedRow row;
  for (const Rival& each : experts) {
    Expected value = scores[each.number];
    if (renormalize) value = {value.value / sum.value, (value.slack + sum.slack * value.value / sum.value) / sum.value};
    row.push_back(&result == &indices ? Expected{static_cast<double>(each.number)} : value);
    // The few rows with a near tie may hold any experts.
    if (!is_certain) row.back().slack = &result == &indices ? static_cast<double>(logits.size()) : 1;
  }
  return row;
}

void Router::draw_options(Sampler& draw) {
  const std::int64_t experts = x.shape.back();
  const bool is_router = draw.one_in(2);
  const bool is_sigmoid = !draw.one_in(3);
  const bool has_bias = !draw.one_in(3);
  const std::int64_t wanted_groups = draw.pick({1, 2, 3, 4, 8, 8});
  const std::int64_t wanted_top = draw.between(1, 4);
  if (!is_router || experts > kMostExperts || experts == 0 || k > kTeam) return;
  scoring = is_sigmoid ? Scoring::sigmoid : Scoring::softmax;
  if (has_bias) bias = Sampler::array(Type::fp32, {experts});
  groups = experts % wanted_groups == 0 ? wanted_groups : 1;
  top_groups = std::clamp(wanted_top, ceil_div(k, experts / groups), groups);
}

}  // namespace kachel::detail::op
