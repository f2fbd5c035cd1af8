// The launches of attention's backward pass: the rows' statistics, dq, dk and dv, and then the gradients of the bias
// and the sinks. Each sum has one owner and a fixed order, so there are no atomics and no block waits for another.
#include <numbers>
#include <utility>

#include "kachel/ops/attention/backward/arguments.hpp"
#include "op/steps.hpp"
#include "ops/attention/arguments.hpp"
#include "ops/attention/entry.hpp"
#include "ops/elementwise/map.hpp"
#include "ops/kv_cache/heads.hpp"
#include "ops/row/reduce.hpp"

namespace kachel::detail::op {

KACHEL_FIELDS(StatisticsConfig, KACHEL_FACT(type), KACHEL_FACT(vector), KACHEL_FACT(threads))
KACHEL_FIELDS(SinkGradientConfig, KACHEL_FACT(threads))

namespace {

constexpr int kTmaAlignment = 16;

struct RowStatistics {
  using Config = StatisticsConfig;
  static constexpr std::string_view kName = "attention_statistics";
  static KernelSource source(const Config& config) {
    return kernel_source({kName, "ops/attention/backward/statistics.hpp", "RowStatisticsKernel<chosen()>"}, config);
  }
};

struct SinkGradient {
  using Config = SinkGradientConfig;
  static constexpr std::string_view kName = "attention_dsinks";
  static KernelSource source(const Config& config) {
    return kernel_source({kName, "ops/attention/backward/statistics.hpp", "SinkGradientKernel<chosen()>"}, config);
  }
};

/// Keys and queries change places, so each side of the window becomes the other.
void transpose_problem(AttentionArguments& a) {
  std::swap(a.query_ends, a.key_ends);
  std::swap(a.query_rows, a.key_rows);
  std::swap(a.left, a.right);
  std::swap(a.bias.inner_stride, a.bias.col_stride);
  std::swap(a.bias_rows, a.bias_cols);
}

class BackwardSteps {
 public:
  BackwardSteps(StepLauncher& steps, const AttentionBackward& call) : steps_(steps), call_(call) {}

  void run() {
    const bool has_scores = !has_no_elements({call_.sequences(), call_.heads(), call_.query_rows(), call_.key_rows()});
    if (has_scores) prepare_operands();
    find_statistics();
    if (has_scores) {
      launch_dq();
      launch_dk_and_dv();
    } else {
      for (const Array* each : {&call_.dq, &call_.dk, &call_.dv, &call_.dbias}) clear(*each);
    }
    if (call_.sink_gradient) launch_dsinks();
  }

 private:
  /// The kernels call these the rows' operands and the steps'.
  struct Operands {
    const Array& first;
    const Array& second;
    const Array& keys;
    const Array& values;
  };

  Tensor take(Type type, const Extents& shape) { return steps_.take(type, call_.q.device, shape); }

  /// A map needs an input, and this one's loads are compiled away.
  void clear(const Array& array) { map("0.0f", array, array); }

  void map(std::string_view expression, Array x, const Array& out) {
    x.name = "x";
    if (!has_no_elements(out.shape)) launch_expression(steps_.others, expression, std::array{x}, out);
  }

  /// Both types of q hold every value of fp8, so this is exact. The kernels apply the scales.
  void widen(Array& cache) {
    const Array wide = take(call_.q.type, cache.shape);
    map("x", std::exchange(cache, wide), wide);
  }

  /// Autograd often brings a dy with strides of 0. A copy costs far less than the kernels for any strides would.
  void prepare_operands() {
    if (call_.k.type != call_.q.type) {
      widen(call_.k);
      widen(call_.v);
    }
    problem_ = facts_of(call_);
    problem_.odd_scale |= call_.k_scale || call_.v_scale;
    problem_.aligned &= has_aligned_heads(call_.dq) && has_aligned_heads(call_.dk) && has_aligned_heads(call_.dv);
    if (problem_.aligned && !is_mappable(call_.dy, kTmaAlignment) && !has_no_elements(call_.dy.shape)) {
      const Array dense = take(call_.dy.type, call_.dy.shape);
      launch_copy(steps_.others, call_.dy, dense);
      call_.dy = dense;
    }
    const auto maps = [](const Array* each) { return is_mappable(*each, kTmaAlignment); };
    problem_.mappable = problem_.aligned && traits_of(steps_.main.hardware().arch).warpgroups &&
                        std::ranges::all_of(std::array{&call_.q, &call_.k, &call_.v}, maps);
  }

  void find_statistics() {
    const Extents shape = with_batch(call_.q.shape, 1);
    const Tensor planes = take(Type::fp32, {kStatisticPlanes, shape[0], shape[2], shape[1]});
    arrays_.statistics = {planes.data, shape[0] > 1 ? planes.strides[1] : 0, 1, planes.strides[2], planes.strides[0]};
    if (has_no_elements(planes.shape)) return;
    StatisticsArguments arguments{.grid = {},
                                  .y = head_array(call_.y),
                                  .dy = head_array(call_.dy),
                                  .lse = lse_array(call_.lse),
                                  .dlse = call_.dlse ? lse_array(call_.dlse) : HeadArray{},
                                  .statistics = arrays_.statistics,
                                  .heads = static_cast<int>(call_.heads()),
                                  .cols = static_cast<int>(call_.y.shape.back()),
                                  .unit = with_facts({}, problem_).scales_first() ? 1 : std::numbers::log2e_v<float>};
    const auto& plan =
        steps_.others.plan<RowStatistics>({call_.q.type, std::min(vector_of(call_.y), vector_of(call_.dy))});
    launch_over_tokens(steps_.others, plan, arguments, shape, arguments.heads, StatisticsConfig::kLanesInRow);
  }

  const Plan<AttentionKernels>& plan_for(AttentionPass pass) {
    AttentionProblem problem = problem_;
    problem.pass = pass;
    problem.has_bias_gradient = call_.bias_gradient && (pass == AttentionPass::dk || pass == AttentionPass::dkv);
    return steps_.main.plan<AttentionKernels>(problem);
  }

  void launch_pass(const Plan<AttentionKernels>& plan, AttentionArguments a, const Operands& operands,
                   int chunk_heads) {
    const AttentionConfig& config = plan.config();
    const std::int64_t jobs = set_tiles(a, call_.kv_heads(), config.rows, chunk_heads, false);
    const std::int64_t keys = config.is_transposed() ? call_.mean_queries() : call_.mean_keys();
    const LaunchShape shape = shape_for_jobs(steps_.main, config, a, jobs, keys);
    a.q = heads_in(operands.first);
    a.k = heads_in(operands.keys);
    a.v = heads_in(operands.values);
    arrays_.second = heads_in(operands.second);
    if (!config.specialised) return steps_.main.launch(plan, shape, GradientArguments{a, arrays_});
    const auto mapped_as = [&](const Array& array, bool of_steps) {
      return map_of(steps_.main, array, of_steps ? config.keys : config.rows, config.swizzle_bytes, of_steps);
    };
    const MappedAttentionArguments mapped{mapped_as(operands.first, false), mapped_as(operands.keys, true),
                                          mapped_as(operands.values, true), a};
    steps_.main.launch(plan, shape, MappedGradientArguments{mapped, mapped_as(operands.second, false), arrays_});
  }

  void launch_dq() {
    arrays_.of_first = heads_in(call_.dq);
    launch_pass(plan_for(AttentionPass::dq), arguments_of(call_), {call_.q, call_.dy, call_.k, call_.v}, 1);
  }

  void launch_dk_and_dv() {
    const bool is_fused = fuses_dk_and_dv(problem_, steps_.main.hardware());
    const auto& plan = plan_for(is_fused ? AttentionPass::dkv : AttentionPass::dk);
    AttentionArguments a = arguments_of(call_);
    transpose_problem(a);
    const int chunk_heads = heads_in_job(plan.config(), steps_.main.hardware(), workload(a, plan.config()));
    const int parts = ceil_div(a.group, chunk_heads);
    const Tensor dk = parts > 1 ? take_parts(call_.dk, parts) : call_.dk;
    const Tensor dv = parts > 1 ? take_parts(call_.dv, parts) : call_.dv;
    const Tensor of_scores = call_.bias_gradient ? take_score_gradients() : Tensor{};
    arrays_.of_first = heads_in(dk);
    arrays_.dv = heads_in(dv);
    arrays_.in_parts = parts > 1;
    const Operands operands{call_.k, call_.v, call_.q, call_.dy};
    launch_pass(plan, a, operands, chunk_heads);
    if (!is_fused) launch_pass(plan_for(AttentionPass::dv), a, operands, chunk_heads);
    if (parts > 1) {
      sum_parts(dk, call_.dk, parts);
      sum_parts(dv, call_.dv, parts);
    }
    if (call_.bias_gradient) sum_to_dbias(of_scores);
  }

  GroupWorkload workload(AttentionArguments a, const AttentionConfig& config) const {
    const std::int64_t seen = std::min(call_.mean_queries(), std::int64_t{a.left} + a.right + config.rows);
    const std::int64_t tiles = set_tiles(a, call_.kv_heads(), config.rows, a.group, false);
    return {a.group, tiles, ceil_div<std::int64_t>(seen, config.keys), call_.causal && seen == call_.mean_queries()};
  }

  Tensor take_parts(const Array& whole, int parts) {
    Extents shape = whole.shape;
    shape[shape.size() - 2] *= parts;
    return take(Type::fp32, shape);
  }

  void sum_parts(const Tensor& stacked, const Array& whole, int parts) {
    if (has_no_elements(whole.shape)) return;
    Extents shape = whole.shape;
    shape.push_back(std::exchange(shape.back(), parts));
    launch_reduction(RowOp::sum, {stacked.data, stacked.type, stacked.device, shape}, DimSet().set(shape.size() - 2),
                     whole, steps_.others);
  }

  /// It is [B, H, Sq, Sk], and is cleared, as no job visits the scores outside its window.
  Tensor take_score_gradients() {
    Extents shape{call_.sequences(), call_.heads(), call_.query_rows(), call_.key_rows()};
    const Array& bias = call_.bias;
    for (std::size_t dim = 0; dim < bias.rank(); ++dim) {
      if (bias.shape[dim] != 1) shape[dim + 4 - bias.rank()] = bias.shape[dim];
    }
    if (count_elements(shape) / std::max<std::int64_t>(count_elements(bias.shape), 1) > kLargestDimension) {
      throw BadCall(fmt::format(
          "bias has shape {}, so each element's gradient would sum over 2^31 or more of the scores {}. Split the call",
          shape_text(bias.shape), shape_text(shape)));
    }
    Tensor all = take(Type::fp32, shape);
    clear(all);
    all.strides = strides_in_order(shape, {0, 1, 3, 2});
    arrays_.dbias = {all.data, all.strides[0], all.strides[3], all.strides[1], all.strides[2]};
    arrays_.dbias_rows = static_cast<int>(shape[3]);
    arrays_.dbias_cols = static_cast<int>(shape[2]);
    return all;
  }

  void sum_to_dbias(const Tensor& all) {
    const Array& dbias = call_.dbias;
    if (has_no_elements(dbias.shape)) return;
    DimSet broadcast;
    Tensor out(dbias.data, dbias.type, dbias.device, Extents{});
    for (std::size_t place = 0; place < 4; ++place) {
      const std::size_t dim = place + dbias.rank() - 4;
      broadcast[place] = place + dbias.rank() < 4 || dbias.shape[dim] == 1;
      if (broadcast[place]) continue;
      out.shape.push_back(dbias.shape[dim]);
      out.strides.push_back(dbias.strides[dim]);
    }
    if (broadcast.any()) return launch_reduction(RowOp::sum, all, broadcast, out, steps_.others);
    map("x", all, out);
  }

  void launch_dsinks() {
    const Extents shape = with_batch(call_.q.shape, 1);
    const SinkGradientArguments arguments{row_of(call_.sinks),
                                          row_of(call_.dsinks),
                                          lse_array(call_.lse),
                                          arrays_.statistics,
                                          Divisor::of(static_cast<int>(std::max<std::int64_t>(shape[1], 1))),
                                          static_cast<int>(shape[0] * shape[1])};
    const auto& plan = steps_.others.plan<SinkGradient>({});
    steps_.others.launch(plan, {call_.heads(), plan.config().threads, 1, SinkGradientConfig::kSharedBytes, true},
                         arguments);
  }

  StepLauncher& steps_;
  AttentionBackward call_;  ///< Its k, v and dy may be replaced by copies.
  AttentionProblem problem_;
  GradientArrays arrays_;
};

}  // namespace

void AttentionBackward::launch(Launcher& launcher) const {
  if (launcher.batch_invariant()) refuse_batch_invariance(kName);
  launch_steps(launcher, "attention_backward_workspace_bytes",
               [&](StepLauncher& steps) { BackwardSteps(steps, *this).run(); });
}

}  // namespace kachel::detail::op
