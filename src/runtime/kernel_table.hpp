// The kernels that a target has loaded.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <tuple>

#include "base/once.hpp"
#include "runtime/target.hpp"

namespace kachel::detail {

class KernelTable {
 public:
  /// Calls `load` unless the kernel is there. Threads that want the same kernel wait for the first, and others do
  /// not. If `load` throws, the next caller tries again. Kernels stay for as long as the process lives.
  const Kernel& find_or_load(const KernelSource& source, const std::function<std::unique_ptr<Kernel>()>& load) {
    return *kernels_.get(std::tie(source.name, source.text), load);
  }

 private:
  Memo<std::tuple<std::string, std::string>, std::unique_ptr<Kernel>> kernels_;
};

}  // namespace kachel::detail
