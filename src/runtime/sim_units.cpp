#include "runtime/sim_units.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <sstream>
#include <vector>

#include "base/parallel.hpp"
#include "base/sha256.hpp"
#include "runtime/cache.hpp"
#include "runtime/host_compiler.hpp"

namespace kachel::detail {
namespace {

constexpr const char* kUnitName = "unit";

/// That entry's binary is the unit's source, and its log is the kernel's symbol there.
std::string key_of_place(const std::string& kernel_key) { return sha256(kernel_key + " in a unit"); }

/// Nothing if the source has any other directive, such as a macro in a caller's epilogue, which would reach the next
/// kernel.
std::string include_lines(const KernelSource& source) {
  std::string includes;
  std::istringstream lines(source.text);
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with("#include \"kachel/")) {
      includes += line + "\n";
    } else if (line.find('#') != std::string::npos) {
      return {};
    }
  }
  return includes;
}

std::string symbol_of(const KernelSource& source, std::size_t index) {
  return fmt::format("{}_{}", source.name, index);
}

/// Each kernel lies in a namespace of its own, where its #include lines do nothing, and keeps its line numbers.
KernelSource unit_of(std::span<const KernelSource> sources) {
  std::string text = include_lines(sources.front());
  for (std::size_t i = 0; i < sources.size(); ++i) {
    text += fmt::format("namespace kernel_{} {{\n#define {} {}\n#line 1\n{}\n#undef {}\n}}\n", i, sources[i].name,
                        symbol_of(sources[i], i), sources[i].text, sources[i].name);
  }
  return {kUnitName, text};
}

}  // namespace

KernelPlace place_of(const KernelSource& source, Arch arch) {
  const auto place = load_entry(key_of_place(simulator_cache_key(source, arch)));
  return place ? KernelPlace{{kUnitName, place->binary}, place->log} : KernelPlace{source, source.name};
}

bool is_compiled(const KernelSource& source, Arch arch) {
  const std::string key = simulator_cache_key(source, arch);
  return load_entry(key_of_place(key)) || load_entry(key);
}

/// With the same headers, a unit's entry goes out of date only together with those of all its kernels.
std::string kind_of_unit(const KernelSource& source) { return include_lines(source); }

void compile_as_unit(std::span<const KernelSource> sources, Arch arch) {
  try {
    if (sources.size() == 1) compile_for_simulator(sources.front(), arch);
    if (sources.size() <= 1) return;
    const KernelSource unit = unit_of(sources);
    compile_for_simulator(unit, arch);
    for (std::size_t i = 0; i < sources.size(); ++i) {
      store_entry(key_of_place(simulator_cache_key(sources[i], arch)),
                  {.binary = unit.text, .log = symbol_of(sources[i], i)});
    }
  } catch (const Error&) {
    return;
  }
}

void compile_in_units(std::span<const KernelSource> sources, Arch arch) {
  std::map<std::string, std::vector<KernelSource>> by_kind;
  for (const KernelSource& source : sources) {
    const std::string kind = kind_of_unit(source);
    if (!kind.empty() && !is_compiled(source, arch)) by_kind[kind].push_back(source);
  }
  std::vector<std::span<const KernelSource>> units;
  for (const auto& [kind, alike] : by_kind) {
    const std::size_t size = std::min(ceil_div(alike.size(), parallel_workers()), kMostKernelsInAUnit);
    for (std::size_t first = 0; size > 1 && first < alike.size(); first += size) {
      units.push_back(std::span(alike).subspan(first, std::min(size, alike.size() - first)));
    }
  }
  in_parallel(units.size(), [&](std::size_t i) { compile_as_unit(units[i], arch); });
}

}  // namespace kachel::detail
