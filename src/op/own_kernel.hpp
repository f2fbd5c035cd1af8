// A user's kernel class as an operator, so that its calls are read, checked and launched like those of the table.
#pragma once

#include <string>
#include <vector>

#include "op/operator.hpp"

namespace kachel::detail::op {

class OwnKernel {
 public:
  /// The source exports the kernel and keeps its Declaration. `names` are those of the members of its Arguments.
  OwnKernel(KernelSource source, std::vector<std::string> names)
      : source_(std::move(source)), names_(std::move(names)) {}

  const KernelSource& source() const { return source_; }

  /// Compiles the kernel at the first call, since its Arguments may depend on the target. The operator's parameters are
  /// their members, and then blocks, cluster, shared_bytes, overlap and persistent. It lives as long as the process.
  const Operator& operator_on(const Target& target);

 private:
  KernelSource source_;
  std::vector<std::string> names_;
  Memo<const Target*, std::unique_ptr<Operator>> operators_;
};

}  // namespace kachel::detail::op
