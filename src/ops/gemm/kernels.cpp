#include "ops/gemm/kernels.hpp"

#include "kachel/gemm/resources.hpp"

namespace kachel::detail {

GemmKernels::Geometry::Geometry(const Config& config)
    : threads(threads_of(config).all), shared_bytes(shared_plan_of(config).bytes), boxes(packed_boxes(config)) {}

Config config_for(const Problem& problem, const Hardware& hardware, const Constraints& constraints) {
  return GemmPlan(constraints.pins("pad_m") ? problem : as_planned(problem), hardware, constraints).config();
}

}  // namespace kachel::detail
