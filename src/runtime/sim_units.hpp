// Compiles many of the simulator's kernels as one translation unit. They then share the headers, the templates that
// they have in common and the link, which saves about a third of the time.
//
// A unit is an entry of the cache like any kernel. Each kernel in it gets a small entry that names the unit.
#pragma once

#include <cstddef>
#include <span>
#include <string>

#include "runtime/target.hpp"

namespace kachel::detail {

/// Where to find a kernel: in the library that `unit` compiles to, under this symbol.
struct KernelPlace {
  KernelSource unit;
  std::string symbol;
};

/// The kernel is its own unit, unless compile_as_unit has put it into a larger one.
KernelPlace place_of(const KernelSource& source, Arch arch);

/// Whether the disk cache has the kernel, alone or in a unit.
bool is_compiled(const KernelSource& source, Arch arch);

/// Kernels can share a unit if this is the same for them, and not empty.
std::string kind_of_unit(const KernelSource& source);

/// The kernels must be of one kind. If the unit does not compile, nothing happens: each kernel is then compiled alone
/// when it is needed, and reports its own error.
void compile_as_unit(std::span<const KernelSource> sources, Arch arch);

/// Compiles those that the cache lacks, on all cores, in as few units as keeps those busy.
void compile_in_units(std::span<const KernelSource> sources, Arch arch);

/// Past this, a larger unit saves no more.
inline constexpr std::size_t kMostKernelsInAUnit = 24;

}  // namespace kachel::detail
