// moe_sort: lists a router's choices by expert.
#include "ops/moe/sort.hpp"

#include <bit>
#include <numeric>
#include <utility>

#include "kachel/host/moe.hpp"
#include "kachel/ops/moe/sort_arguments.hpp"
#include "op/entry.hpp"
#include "ops/table.hpp"

namespace kachel::detail {

/// It has the number of bits that each size takes, less one for a power of two.
struct MoeSortProblem {
  int id_bits = 0;
  int expert_bits = 0;
};

struct MoeSortConfig {
  bool radix = false;
};

namespace op {

KACHEL_FIELDS(MoeSortProblem, KACHEL_FACT(id_bits), KACHEL_FACT(expert_bits))
KACHEL_FIELDS(MoeSortConfig, KACHEL_LAUNCH_CHOICE(radix))

namespace {

using Arguments = MoeSortArguments;
using Phase = Arguments::Phase;

constexpr std::int64_t kMostExperts = 1 << 30;

int bits_for(std::int64_t count) { return count <= 1 ? 0 : std::bit_width(static_cast<std::uint64_t>(count - 1)); }

int passes_for(std::int64_t experts) { return std::max(ceil_div(bits_for(experts), int{Arguments::kDigitBits}), 1); }

struct MoeSortKernels {
  using Problem = MoeSortProblem;
  using Config = MoeSortConfig;
  static constexpr std::string_view kName = "moe_sort";

  /// One launch beats three while each expert's block is soon through the ids, and all blocks run at about one time.
  static std::vector<Config> candidates(const Problem& problem, const Hardware& /*hardware*/) {
    const bool radix = problem.id_bits > 12 || problem.id_bits + problem.expert_bits > 21;
    return {{radix}, {!radix}};
  }

  static KernelSource source(const Config& /*config*/) {
    return {"kachel_moe_sort", R"(#include "kachel/ops/moe/sort.hpp"
KACHEL_EXPORT_KERNEL(kachel_moe_sort, kachel::detail::MoeSortKernel)
)"};
  }
};

StridedArray as_one_row(const Array& vector) { return strided(as_row(as_vector(vector))); }

/// Makes the launches of one call.
class Sorter {
 public:
  Sorter(Launcher& launcher, const AnyPlan& plan, const Arguments& arguments)
      : launcher_(launcher), plan_(plan), call_(arguments), warps_(Arguments::kThreads / lanes()) {}

  void sort_directly() const {
    Arguments arguments = call_;
    const int steps = ceil_div(call_.count, lanes() * Arguments::kRun);
    arguments.team_bits = bits_for(std::min(steps, warps_));
    arguments.steps = ceil_div(steps, 1 << arguments.team_bits);
    launch(arguments, Phase::direct, ceil_div(call_.experts + 1, warps_ >> arguments.team_bits));
  }

  /// Returns false if there is too little scratch.
  bool sort_by_radix() const {
    const int passes = passes_for(call_.experts);
    const int tiles = ceil_div(call_.count, int{Arguments::kTile});
    const int bins = std::min(call_.experts, int{Arguments::kBins});
    auto* next = static_cast<std::int32_t*>(launcher_.scratch(sort_scratch_bytes(call_.count, call_.experts)));
    if (next == nullptr) return false;
    const auto take = [&next](int rows, int cols) {
      return StridedArray{std::exchange(next, next + std::int64_t{rows} * cols), rows, cols, cols};
    };
    Arguments arguments = call_;
    arguments.bins = bins;
    arguments.ranks = take(1, call_.count);
    arguments.totals = take(1, bins);
    arguments.counts = take(bins, tiles);
    arguments.offsets = passes > 1 ? StridedArray{} : call_.offsets;
    const StridedArray spare = take(passes > 1 ? 1 : 0, call_.count);
    for (int pass = 0; pass < passes; ++pass) {
      arguments.shift = pass * Arguments::kDigitBits;
      arguments.order = (passes - pass) % 2 == 1 ? call_.order : spare;
      arguments.inverse = pass + 1 == passes ? call_.inverse : StridedArray{};
      launch(arguments, Phase::rank, tiles);
      launch(arguments, Phase::scan, ceil_div(bins, warps_));
      launch(arguments, Phase::scatter, tiles);
      arguments.from = arguments.order;
    }
    if (passes > 1) launch(call_, Phase::search, ceil_div(call_.experts, int{Arguments::kThreads}));
    return true;
  }

 private:
  int lanes() const { return traits_of(launcher_.hardware().arch).lanes; }

  void launch(Arguments arguments, Phase phase, int blocks) const {
    arguments.phase = phase;
    const int table_bytes = warps_ * Arguments::kBins * static_cast<int>(sizeof(std::int32_t));
    launcher_.launch(plan_,
                     {.blocks = blocks, .threads = Arguments::kThreads, .shared_bytes = table_bytes, .overlap = true},
                     arguments);
  }

  Launcher& launcher_;
  const AnyPlan& plan_;
  Arguments call_;
  int warps_;
};

struct MoeSort {
  using Config = MoeSortConfig;

  Array ids;
  std::int64_t experts = 0;
  Array order = {};
  Array offsets = {};

  static constexpr std::string_view kName = "moe_sort";

  static Parameters parameters() {
    return {input("ids", &MoeSort::ids).by_rows(), value("experts", &MoeSort::experts),
            result("order", &MoeSort::order), result("offsets", &MoeSort::offsets)};
  }

  void check(Results& results) {
    check_type(ids.name, ids.type, {Type::int32});
    check_leading(ids.name, ids, 1);
    if (count_elements(ids.shape) > kMostIds) {
      throw BadCall(fmt::format("ids has shape {}, which is over {} ids. Split it", shape_text(ids.shape), kMostIds));
    }
    if (experts < 0 || experts > kMostExperts) {
      throw BadCall(fmt::format("experts is {}, but it must be from 0 to 2^30", experts));
    }
    Size count = 1;
    for (const Size& extent : results.shape_of(ids)) count = count * extent;
    results.define(order, Type::int32, {count});
    results.define(offsets, Type::int32, {experts});
  }

  void launch(Launcher& launcher) const {
    const std::optional<Matrix> matrix = as_one_matrix(ids);
    if (!matrix) {
      throw BadCall(fmt::format("ids has strides {}, and no one stride walks through its tokens. Make it contiguous",
                                shape_text(ids.strides)));
    }
    launch_sort(launcher, *matrix, {as_one_row(order), as_one_row(offsets)});
  }

  ExpectedRow reference(const Array& result, const Extents& /*index*/) const {
    std::vector<std::pair<double, double>> kept;
    std::vector<double> ends(experts);
    for (std::int64_t place = 0; place < order.shape[0]; ++place) {
      const double id = element_at(ids, index_at(ids.shape, place));
      if (id < 0 || id >= static_cast<double>(experts)) continue;
      kept.emplace_back(id, place);
      ++ends[static_cast<std::size_t>(id)];
    }
    std::partial_sum(ends.begin(), ends.end(), ends.begin());
    if (&result == &offsets) return exactly(ends);
    std::ranges::sort(kept);
    std::vector<double> places(order.shape[0], -1);
    std::ranges::transform(kept, places.begin(), [](const auto& each) { return each.second; });
    return exactly(places);
  }

  /// The low ids are the most frequent, as some experts are in a model.
  std::optional<double> sample_value(const Array& /*input*/, std::int64_t /*index*/, double uniform) const {
    return std::floor(uniform * uniform * static_cast<double>(experts));
  }

  static MoeSort sample(Sampler& draw) {
    return {Sampler::array(Type::int32, {draw.extent({300, 1024, 65536}), draw.extent({9, 2, 8})}),
            draw.extent({40, 8, 512})};
  }
};

}  // namespace

std::size_t sort_scratch_bytes(std::int64_t ids, std::int64_t experts) {
  const std::int64_t tiles = ceil_div<std::int64_t>(ids, Arguments::kTile);
  const std::int64_t bins = std::min<std::int64_t>(experts, Arguments::kBins);
  return sizeof(std::int32_t) * (ids * (passes_for(experts) > 1 ? 2 : 1) + bins * (tiles + 1));
}

void launch_sort(Launcher& launcher, const ConstMatrix& ids, const SortedIds& sorted) {
  Arguments arguments{};
  arguments.experts = sorted.offsets.cols;
  arguments.count = sorted.order.cols;
  arguments.ids = strided(ids);
  arguments.slots = Divisor::of(std::max(arguments.ids.cols, 1));
  arguments.order = sorted.order;
  arguments.inverse = sorted.inverse;
  arguments.offsets = sorted.offsets;
  const auto& plan = launcher.plan<MoeSortKernels>({bits_for(arguments.count), bits_for(arguments.experts)});
  const Sorter sorter(launcher, plan, arguments);
  const bool is_empty = arguments.count == 0 || arguments.experts == 0;
  if (!plan.config().radix || is_empty || !sorter.sort_by_radix()) sorter.sort_directly();
}

Operators moe_sort_operators() { return operators_of<MoeSort>(); }

}  // namespace op
}  // namespace kachel::detail

void kachel::moe_sort(const ConstTensor& ids, std::int64_t experts, const Tensor& order, const Tensor& offsets,
                      const MoeSortOptions& options) {
  detail::op::run(detail::op::MoeSort{ids, experts, order, offsets}, options);
}

std::size_t kachel::moe_sort_workspace_bytes(const ConstTensor& ids, std::int64_t experts, const Tensor& order,
                                             const Tensor& offsets, const MoeSortOptions& options) {
  detail::op::MoeSort call{ids, experts, order, offsets};
  return detail::op::rehearse(call, detail::op::run_options(options)).scratch_bytes;
}
