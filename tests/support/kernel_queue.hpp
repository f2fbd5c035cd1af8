// Lets test programs that run at the same time compile their kernels together.
#pragma once

#include "runtime/target.hpp"

namespace kachel::detail::test {

/// With KACHEL_TEST_QUEUE, a number, only so many compilers run at once among all processes. A kernel waits for its
/// turn in a folder, and the process whose turn it is compiles all waiting kernels of its kind as one unit. So the more
/// tests run at once, the less each kernel costs. When this returns the kernel is in the cache, unless its unit failed
/// to compile.
void compile_in_queue(const KernelSource& source, Arch arch);

/// With KACHEL_TEST_SOURCES, a folder, writes each of the library's own kernels to <architecture>/<name>/<hash> there.
void record_source(const KernelSource& source, Arch arch);

}  // namespace kachel::detail::test
