// Runs kernels that were compiled for the host, lane by lane, as a GPU would.
#pragma once

#include "gpu/hardware.hpp"
#include "gpu/launch.hpp"
#include "gpu/tensor_map_spec.hpp"
#include "kachel/core/hardware.hpp"
#include "sim/check/sites.hpp"
#include "sim/finding.hpp"

namespace kachel::detail::sim {

class Machine;

/// What KACHEL_EXPORT_KERNEL defines. The second parameter points to the kernel's arguments.
using Entry = void (*)(Machine*, const void*);

/// Returns when the last block has ended. Throws Error for a launch that the hardware would refuse, and Finding for the
/// first fault of the kernel. Safe to call from several threads at once.
///
/// The launch is checked if detail::set_sim_checking or KACHEL_CHECK says so, or a Tally lives on this thread. For
/// source lines the kernel needs frame pointers and no sibling calls, and debug information in its own binary or from
/// `debug_build`.
void run(Entry entry, const Launch& launch, const Hardware& hardware, Completion completion,
         const DebugBuild& debug_build = {});

/// Throws Error for a spec that the CUDA driver would refuse.
TensorMap make_tensor_map(const TensorMapSpec& spec);

/// Makes every wait_loads of the process leave so many more loads unfinished, to show that a count has none to spare.
void leave_more_loads_in_flight(int count);

}  // namespace kachel::detail::sim

namespace kachel::detail {

/// For the simulated launches of the whole process. The start value is KACHEL_CHECK. Returns whether it was on.
bool set_sim_checking(bool on);

}  // namespace kachel::detail
