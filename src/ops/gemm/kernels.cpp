#include "ops/gemm/kernels.hpp"

#include "kachel/gemm/resources.hpp"

namespace kachel::detail {

GemmKernels::Geometry::Geometry(const Config& config)
    : threads(threads_of(config).all), shared_bytes(shared_plan_of(config).bytes), boxes(packed_boxes(config)) {}

KernelSource GemmKernels::source(const Config& config, std::string_view fusion) {
  // Each new size of matmul has a plan of its own, and writing the source out again would take longer than planning.
  static Memo<op::FieldKey<Config>, KernelSource> known;
  if (!fusion.empty()) return gemm_source(config, fusion);
  return known.get(op::key_of(config), [&] { return gemm_source(config); });
}

Config config_for(const Problem& problem, const Hardware& hardware, const Constraints& constraints) {
  return GemmPlan(constraints.pins("pad_m") ? problem : as_planned(problem), hardware, constraints).config();
}

}  // namespace kachel::detail
