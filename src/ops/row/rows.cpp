#include "ops/row/rows.hpp"

#include <bit>

#include "ops/row/tuning.hpp"

namespace kachel::detail::op {
namespace {

struct RowProblem {
  RowConfig facts;  ///< Its choices are left at their defaults.
  int length = 0;   ///< So many columns are reduced together.
  bool few_rows = false;
  bool large_k = false;
  bool has_tail = false;  ///< Shifted rows are no whole number of vectors.
};

struct RowChoice {
  RowConfig kernel;
  int warps = 1;   ///< A team has so many warps in each of its blocks.
  int blocks = 1;  ///< The blocks of a team are a cluster.
};

}  // namespace

KACHEL_VALUE_NAMES(RowOp, "quantize", "sum", "mean", "max", "min", "softmax", "topk_softmax", "topk", "layer_norm",
                   "rms_norm", "add_norm_quantize")
KACHEL_VALUE_NAMES(RowFit, "aligned", "ragged", "strided", "shifted")
KACHEL_FIELDS(RowConfig, KACHEL_FACT(op), KACHEL_FACT(x), KACHEL_FACT(out), KACHEL_FACT(weight), KACHEL_FACT(bias),
              KACHEL_FACT(weighted), KACHEL_FACT(biased), KACHEL_FACT(by_ids), KACHEL_CHOICE(fit), KACHEL_CHOICE(lanes),
              KACHEL_CHOICE(run), KACHEL_CHOICE(elements), KACHEL_CHOICE(streamed), KACHEL_FACT(top_in_batches),
              KACHEL_FACT(writing_fit), KACHEL_FACT(group))
KACHEL_FIELDS(RowProblem, KACHEL_FACT(facts), KACHEL_FACT(length), KACHEL_FACT(few_rows), KACHEL_FACT(large_k),
              KACHEL_FACT(has_tail))
KACHEL_FIELDS(RowChoice, KACHEL_CHOICE(kernel), KACHEL_LAUNCH_CHOICE(warps), KACHEL_LAUNCH_CHOICE(blocks))

namespace {

constexpr int kFewestLanes = 4;
/// The longest group that lies across one warp's lanes in every type and on every target.
constexpr int kLongestGroupInLanes = 128;

int power_of_two_from(std::int64_t value) { return static_cast<int>(std::bit_ceil(static_cast<std::uint64_t>(value))); }

ConstMatrix row_or_none(const std::optional<ConstVector>& vector) { return vector ? as_row(*vector) : ConstMatrix{}; }

bool has_whole_vectors(const ConstMatrix& matrix, int run) {
  if (matrix.rows == 0) return true;
  const int bytes = bytes_of(matrix.type);
  const auto start = reinterpret_cast<std::uintptr_t>(matrix.data) | (matrix.rows > 1 ? matrix.row_stride * bytes : 0);
  return matrix.col_stride == 1 && (matrix.cols & (run - 1)) == 0 &&
         (start & (std::min(run * bytes, kRowVectorBytes) - 1)) == 0;
}

/// Whether each row of both reaches a whole vector at the same column.
bool in_step(const ConstMatrix& x, const ConstMatrix& other, int run) {
  if (other.rows == 0) return true;
  const auto first_element = [](const ConstMatrix& matrix) {
    return static_cast<std::int64_t>(reinterpret_cast<std::uintptr_t>(matrix.data) / bytes_of(matrix.type));
  };
  return (first_element(x) - first_element(other)) % run == 0 &&
         (x.rows == 1 || x.row_stride % run == other.row_stride % run);
}

bool is_reduction(RowOp op) { return op >= RowOp::sum && op <= RowOp::min; }
bool writes_rows(RowOp op) { return !is_reduction(op) && !selects(op); }

int group_of(const RowCall& call, std::int64_t cols) {
  if (call.group_size == kWholeRow || call.group_size >= cols) return 0;
  if (call.group_size <= kLongestGroupInLanes && is_power_of_two(call.group_size)) {
    return static_cast<int>(call.group_size);
  }
  return call.op <= RowOp::min ? 0 : kGroupsInTurn;  // Each group is then a segment of its own.
}

RowFit fit_of(RowOp op, const RowMatrices& m, int group) {
  const int run = kRowVectorBytes / bytes_of(m.x.type);
  const ConstMatrix& out = writes_rows(op) ? m.out : m.x;
  const std::array arrays{&m.x, &out, &m.residual, &m.new_residual, &m.weight, &m.bias};
  if (std::ranges::all_of(arrays, [&](const auto* each) { return has_whole_vectors(*each, run); })) {
    return RowFit::aligned;
  }
  // Groups that lie across lanes are tied to the columns, and cannot follow each row's own alignment.
  const bool is_ragged =
      group <= 0 && m.ids.rows == 0 &&
      std::ranges::all_of(arrays, [](const auto* each) { return each->rows == 0 || each->col_stride == 1; }) &&
      in_step(m.x, out, run) && in_step(m.x, m.residual, run) && in_step(m.x, m.new_residual, run);
  return is_ragged ? RowFit::ragged : RowFit::strided;
}

/// The columns that share a scale, or all of them.
int group_length(const RowCall& call, std::int64_t cols) {
  return static_cast<int>(call.group_size == kWholeRow ? cols : std::min(call.group_size, cols));
}

/// The others take maxima, which are the same in any order.
bool has_sums(RowOp op) { return op != RowOp::quantize && op != RowOp::max && op != RowOp::min && op != RowOp::topk; }

/// Returns the blocks that hold a row to select from, with so many vectors a thread.
int blocks_to_select(const RowProblem& problem, int vectors) {
  const int each = kRowMaxThreads * vectors * kRowVectorBytes / bytes_of(problem.facts.x);
  return power_of_two_from(ceil_div(problem.length, each));
}

/// Whether it would with kLongSelectionVectors. Other kernels have no registers for so many.
bool may_select_in_fewer_blocks(const RowProblem& problem, const ArchTraits& arch) {
  return problem.facts.op == RowOp::topk && problem.large_k && problem.facts.fit == RowFit::aligned &&
         arch.max_cluster > 1 && blocks_to_select(problem, RowTuning{}.vectors) > 1 &&
         blocks_to_select(problem, kLongSelectionVectors) <= arch.max_cluster;
}

/// Whether the rows would leave most SMs idle, or for a selection whether all its blocks run at once. The other
/// operators keep their split, as it decides their sums' order.
bool has_few_rows(const RowProblem& problem, std::int64_t teams, const Hardware& hardware) {
  const ArchTraits arch = traits_of(hardware.arch);
  if (may_select_in_fewer_blocks(problem, arch)) {
    const int blocks = blocks_to_select(problem, RowTuning{}.vectors);
    return blocks <= arch.max_cluster && teams * blocks <= hardware.slots(blocks, 1);
  }
  return problem.facts.op == RowOp::quantize && problem.facts.group == 0 && teams * 4 <= hardware.sm_count;
}

RowProblem problem_of(const RowCall& call, const RowMatrices& m, const Launcher& launcher) {
  const int group = group_of(call, m.x.cols);
  const std::int64_t length = group > 0 ? m.x.cols : group_length(call, m.x.cols);
  // Past one step, every choice changes only at its multiples. So rows that grow from call to call share few plans.
  constexpr std::int64_t kStep = 128;
  const RowFit fit = fit_of(call.op, m, group);
  const bool shifts = fit != RowFit::aligned && has_sums(call.op) && launcher.batch_invariant();
  RowProblem problem{
      .facts = {.op = call.op,
                .x = m.x.type,
                .out = m.out.type,
                .weight = call.weight ? call.weight->type : m.x.type,
                .bias = call.bias ? call.bias->type : m.x.type,
                .weighted = call.weight.has_value(),
                .biased = call.bias.has_value(),
                .by_ids = m.ids.rows > 0,
                .fit = shifts ? RowFit::shifted : fit,
                .writing_fit = shifts && writes_rows(call.op) ? fit : RowFit::aligned,
                .group = group},
      .length = static_cast<int>(length <= kStep ? length : std::min(round_up(length, kStep), kLargestDimension)),
      .large_k = selects(call.op) && m.out.cols >= kLeastTopInBatches,
      .has_tail = shifts && m.x.cols * bytes_of(m.x.type) % kRowVectorBytes != 0};
  problem.few_rows = length > 0 && has_few_rows(problem, m.x.rows * ceil_div(m.x.cols, length), launcher.hardware());
  return problem;
}

/// It is halved where the weights would not fit in the registers beside x.
int usual_vectors(const RowProblem& problem, int lanes, std::int64_t vectors, const ArchTraits& arch) {
  const RowConfig& c = problem.facts;
  const RowTuning tuning = row_tuning(c.op == RowOp::quantize && c.weighted ? RowOp::add_norm_quantize : c.op, c.x,
                                      problem.large_k && vectors > lanes * RowTuning{}.vectors);
  // A reduction of two half-empty warps is over sooner than the GPU can start blocks.
  if (is_reduction(c.op) && vectors > tuning.vectors * lanes && vectors <= 6 * lanes) return 6;
  if (!problem.few_rows && may_select_in_fewer_blocks(problem, arch)) return kLongSelectionVectors;
  const bool wider = (c.weighted && bits_of(c.weight) > bits_of(c.x)) || (c.biased && bits_of(c.bias) > bits_of(c.x));
  const int usual = c.fit == RowFit::ragged ? tuning.ragged_vectors : tuning.vectors;
  if (wider) return std::max(usual / 2, 1);
  const std::int64_t threads = arch.max_cluster * kWarpsOfOneBlock * lanes;
  const bool is_long = vectors > threads * usual && vectors <= 2 * threads * tuning.long_vectors;
  return is_long && c.fit != RowFit::ragged ? tuning.long_vectors : usual;
}

/// Sets lanes, run and elements. Short spans get few lanes, with two vectors each to keep enough bytes in flight.
/// Shifted rows of whole vectors are shared out exactly as aligned ones.
RowConfig shared_out(const RowProblem& problem, std::optional<int> most_vectors, const ArchTraits& arch) {
  RowConfig c = problem.facts;
  c.top_in_batches = problem.large_k;
  c.run = kRowVectorBytes / bytes_of(c.x);
  const std::int64_t vectors = ceil_div<std::int64_t>(problem.length, c.run);
  const auto lanes_for = [&](int wanted) {
    return c.group != 0 ? arch.lanes : std::clamp(wanted, kFewestLanes, arch.lanes);
  };
  if (c.fit == RowFit::strided) {
    c.lanes = lanes_for(power_of_two_from(problem.length) / kStridedElements);
    return c.strided();
  }
  c.lanes = c.fit == RowFit::ragged || problem.has_tail ? arch.lanes : lanes_for(power_of_two_from(vectors) / 2);
  c.elements = c.run * std::min(power_of_two_from(ceil_div<std::int64_t>(vectors, c.lanes)),
                                most_vectors.value_or(usual_vectors(problem, c.lanes, vectors, arch)));
  if (c.writing_fit == RowFit::ragged && c.lanes < arch.lanes) c.writing_fit = RowFit::strided;
  return c;
}

/// The groups of quantize are independent of each other, so each warp takes a segment of the row on its own.
bool has_a_segment_for_each_warp(const RowConfig& c) { return c.op == RowOp::quantize && c.group > 0; }

/// Gives a team the warps that hold `length` columns, or else as many as it can have, to stream them.
RowChoice with_team(RowConfig c, std::int64_t length, int warps_of_one_block, const ArchTraits& arch) {
  const auto warps = static_cast<int>(
      has_a_segment_for_each_warp(c) ? 1
                                     : std::max<std::int64_t>(ceil_div<std::int64_t>(length, c.lanes * c.elements), 1));
  const int most_warps = kRowMaxThreads / arch.lanes;
  const int wanted = warps <= warps_of_one_block
                         ? 1
                         : power_of_two_from(ceil_div(warps, c.top_in_batches ? warps_of_one_block : kWarpsInACluster));
  const int blocks = std::min(wanted, arch.max_cluster);
  c.top_in_batches = c.top_in_batches && warps > 1;
  if (warps > blocks * most_warps || c.group == kGroupsInTurn) c = c.streaming();
  return {c, std::min(ceil_div(warps, blocks), most_warps), blocks};
}

struct RowKernels {
  using Problem = RowProblem;
  using Config = RowChoice;
  static constexpr std::string_view kName = "row";

  static constexpr bool kKeepsBatchInvariance = true;

  static std::vector<Config> candidates(const Problem& problem, const Hardware& hardware) {
    const ArchTraits arch = traits_of(hardware.arch);
    std::vector<Config> configs;
    if (problem.facts.fit == RowFit::ragged && problem.length <= kLongestOddRowInLanes && problem.facts.group == 0) {
      Problem one_by_one = problem;
      one_by_one.facts.fit = RowFit::strided;
      configs = candidates(one_by_one, hardware);
    }
    // Each block of a selection has the same costs, however short its share of the row.
    const int usual_warps = problem.large_k    ? kRowMaxThreads / arch.lanes
                            : problem.few_rows ? kWarpsInACluster
                                               : kWarpsOfOneBlock;
    for (const std::optional<int> vectors : std::initializer_list<std::optional<int>>{std::nullopt, 4, 2, 8}) {
      const RowConfig kernel = shared_out(problem, vectors, arch);
      for (const int warps : {usual_warps, kWarpsInACluster, kWarpsOfOneBlock, 2 * kWarpsOfOneBlock}) {
        const Config config = with_team(kernel, problem.length, warps, arch);
        if (std::ranges::count(configs, key_of(config), key_of<Config>) == 0) configs.push_back(config);
      }
    }
    return configs;
  }

  static KernelSource source(const Config& config) {
    const std::string_view name = value_names<RowOp>()[static_cast<std::size_t>(config.kernel.op)];
    return kernel_source({name, "ops/row_kernel.hpp", "RowKernel<chosen()>"}, config.kernel);
  }
};

int rows_to_prefetch(const RowMatrices& m, const Hardware& hardware) {
  const std::int64_t row_bytes = m.x.cols * bytes_of(m.x.type) * (m.residual.rows > 0 ? 2 : 1);
  const auto bytes = static_cast<std::int64_t>(kPrefetchedSeconds * hardware.bytes_per_second);
  return static_cast<int>(ceil_div(bytes, std::max<std::int64_t>(row_bytes, 1)));
}

RowArguments arguments_of(const RowCall& call, const RowMatrices& m, const RowChoice& choice,
                          const Hardware& hardware) {
  const auto for_every_row = [](const ConstMatrix& row) {
    StridedArray array = strided(row);
    array.row_stride = 0;
    return array;
  };
  const RowConfig& c = choice.kernel;
  const auto cols = static_cast<int>(m.x.cols);
  const int group_size = group_length(call, cols);
  const int segment_cols = has_a_segment_for_each_warp(c) ? c.lanes * c.elements
                           : c.op <= RowOp::min           ? group_size
                                                          : cols;
  const int warps_in_block = choice.warps * choice.blocks == 1 ? kWarpsOfShortRows : choice.warps;
  return {.x = strided(m.x),
          .residual = strided(m.residual),
          .weight = c.by_ids ? strided(m.weight) : for_every_row(m.weight),
          .bias = for_every_row(m.bias),
          .out = strided(m.out),
          .new_residual = strided(m.new_residual),
          .notes = strided(m.notes),
          .ids = strided(m.ids),
          .sharers = m.sharers,
          .segment_cols = segment_cols,
          .segments = cols == 0 ? 1 : ceil_div(cols, segment_cols),
          .threads = warps_in_block * traits_of(hardware.arch).lanes,
          .warps = choice.warps,
          .blocks = choice.blocks,
          .rows_ahead = choice.blocks > 1 ? rows_to_prefetch(m, hardware) : 0,
          .group_size = group_size,
          .epsilon = call.epsilon,
          .renormalize = call.renormalize};
}

}  // namespace

void launch_matrices(const RowCall& call, const RowMatrices& m, Launcher& launcher) {
  const auto& plan = launcher.plan<RowKernels>(problem_of(call, m, launcher));
  const RowArguments arguments = arguments_of(call, m, plan.config(), launcher.hardware());
  const std::int64_t teams = m.x.rows * arguments.segments;
  if (teams > kLargestDimension) {
    throw BadCall(fmt::format("x has shape {}, which is too much for one launch. Split its rows over several calls",
                              shape_text(call.x->shape)));
  }
  const int teams_in_block = arguments.threads / (arguments.warps * plan.config().kernel.lanes);
  launcher.launch(plan,
                  {.blocks = ceil_div<std::int64_t>(teams, teams_in_block) * arguments.blocks,
                   .threads = arguments.threads,
                   .cluster = arguments.blocks,
                   .shared_bytes = plan.config().kernel.top_in_batches ? kTopSharedBytes : kRowSharedBytes,
                   .overlap = true},
                  arguments);
}

void launch_rows(const RowCall& call, Launcher& launcher) {
  const std::array tensors{call.x, call.residual, call.out, call.new_residual, call.notes};
  for_each_matrix(launcher, tensors, [&](Launcher& each, const std::array<Matrix, 5>& m) {
    launch_matrices(call, {m[0], m[1], m[2], m[3], m[4], row_or_none(call.weight), row_or_none(call.bias)}, each);
  });
}

void check_rows(const Array& x) {
  check_float(x.name, x.type);
  check_leading(x.name, x, 1);
}

void check_for_each_column(const Array& vector, const Array& x) {
  if (!vector) return;
  check_float(vector.name, vector.type);
  check_shape(vector.name, vector, {x.shape.back()}, "one for each column of x");
}

void check_epsilon(float epsilon) {
  if (epsilon < 0) throw BadCall(fmt::format("eps is {}. Use a number that is not negative, such as 1e-5", epsilon));
}

Array sample_rows(Sampler& draw) {
  const Type type = draw.float_type();
  const std::int64_t cols = draw.extent({1100, 1024, 65536, draw.one_in(4) ? 1 : 128});
  const std::int64_t fewest_rows = (1 << 24) / std::max<std::int64_t>(cols, 1);
  return Sampler::array(type, draw.leading({9, fewest_rows, 8 * fewest_rows}), {cols});
}

}  // namespace kachel::detail::op
