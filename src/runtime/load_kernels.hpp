// Gets many kernels ready at once, as warm_up does.
#pragma once

#include <span>

#include "base/parallel.hpp"
#include "runtime/sim_units.hpp"
#include "runtime/target.hpp"

namespace kachel::detail {

/// Does what Target::kernel does for each, on all cores. The simulator's are compiled several at a time.
inline void load_kernels(Target& target, std::span<const KernelSource> sources) {
  if (target.device() == Device::cpu()) compile_in_units(sources, target.hardware().arch);
  in_parallel(sources.size(), [&](std::size_t i) { target.kernel(sources[i]); });
}

}  // namespace kachel::detail
