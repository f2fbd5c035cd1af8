#include "ops/kv_cache/stacked_parts.hpp"

namespace kachel::detail::op {
namespace {

/// A caller's config is for attention's own kernel, so this family has no choices.
struct StackedMergeKernels {
  using Config = MergeConfig;

  static KernelSource source(const Config& config) { return merge_source(config); }
};

MergeConfig config_for_stacked(const Tensor& out) {
  return {.type = Type::fp32, .out = out.type, .vector = vector_of(out), .in_flight = 8};
}

}  // namespace

std::optional<StackedParts> StackedParts::in_scratch(Launcher& launcher, int count, const Tensor& out) {
  const Extents lse_shape = as_in_lse(out.shape);
  const auto out_step = round_up<std::int64_t>(count_elements(out.shape), kHeadRun);
  const std::int64_t lse_step = count_elements(lse_shape);
  // One more array of log-sum-exps takes the merged ones, where the caller wants none.
  void* const memory = launcher.scratch((count * out_step + (count + 1) * lse_step) * sizeof(float));
  if (memory == nullptr) return std::nullopt;
  return StackedParts{{memory, Type::fp32, out.device, out.shape},
                      {advanced(memory, count * out_step, Type::fp32), Type::fp32, out.device, lse_shape},
                      out_step,
                      lse_step,
                      count};
}

KernelSource StackedParts::kernel(const Tensor& out) { return merge_source(config_for_stacked(out)); }

void StackedParts::merge(Launcher& launcher, const Tensor& out, const Tensor* lse) const {
  Tensor spare = first_lse;
  spare.data = advanced(spare.data, count * lse_step, Type::fp32);
  MergeArguments<1> arguments{.grid = {},
                              .cols = static_cast<int>(out.shape.back()),
                              .count = count,
                              .out_step = out_step,
                              .lse_step = lse_step,
                              .merged = {head_array(out), lse_array(lse != nullptr ? *lse : spare)},
                              .parts = {{head_array(first_out), lse_array(first_lse)}}};
  launch_merge(launcher, launcher.plan<StackedMergeKernels>(config_for_stacked(out)), arguments, out.shape);
}

}  // namespace kachel::detail::op
