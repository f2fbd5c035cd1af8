// From an operator's config to its kernel.
#pragma once

#include <vector>

#include "base/once.hpp"
#include "kachel/ops/row_arguments.hpp"
#include "kachel/ops/transpose_arguments.hpp"
#include "runtime/target.hpp"

namespace kachel::detail {

KernelSource source_of(const RowConfig& config);
KernelSource source_of(const TransposeConfig& config);

/// Remembers the few kernels of a process, as writing out a source takes about as long as a launch.
template <class OpConfig>
const Kernel& kernel_for(Target& target, const OpConfig& config) {
  struct Entry {
    const Target* target;
    OpConfig config;
    const Kernel* kernel;
  };
  static std::vector<Entry>* known = nullptr;  // never destroyed, as other threads may outlive main
  {
    const ProcessLock lock;
    if (known == nullptr) known = new std::vector<Entry>;
    for (const Entry& entry : *known) {
      if (entry.target == &target && entry.config == config) return *entry.kernel;
    }
  }
  const Kernel& kernel = target.kernel(source_of(config));
  const ProcessLock lock;
  known->push_back({&target, config, &kernel});
  return kernel;
}

}  // namespace kachel::detail
