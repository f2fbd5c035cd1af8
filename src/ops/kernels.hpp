// From an operator's config to its kernel.
#pragma once

#include <mutex>
#include <shared_mutex>
#include <vector>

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
  struct Known {
    std::shared_mutex mutex;
    std::vector<Entry> entries;
  };
  static auto& known = *new Known;  // never destroyed, as other threads may outlive main
  {
    const std::shared_lock lock(known.mutex);
    for (const Entry& entry : known.entries) {
      if (entry.target == &target && entry.config == config) return *entry.kernel;
    }
  }
  const Kernel& kernel = target.kernel(source_of(config));
  const std::unique_lock lock(known.mutex);
  known.entries.push_back({&target, config, &kernel});
  return kernel;
}

}  // namespace kachel::detail
