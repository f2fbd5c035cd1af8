// The target that runs kernels on the CPU.
#pragma once

#include "runtime/target.hpp"
#include "sim/simulator.hpp"

namespace kachel::detail {

Target& sim_target(Arch arch);

/// Runs a kernel that was compiled with the program. It is checked, unless KACHEL_CHECK says otherwise.
void launch_on_simulator(Arch arch, sim::Entry entry, const Launch& launch);

/// The hook runs before a simulator first looks for a kernel in the cache. The tests use it to compile their kernels
/// together.
using SimLoadHook = void (*)(const KernelSource& source, Arch arch);
void set_sim_load_hook(SimLoadHook hook);

}  // namespace kachel::detail
