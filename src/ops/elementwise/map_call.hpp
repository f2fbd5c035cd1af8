// What the planners of the map kernel and of the brick kernel share.
#pragma once

#include <span>

#include "kachel/ops/elementwise/operands.hpp"
#include "op/axes.hpp"
#include "op/launcher.hpp"
#include "op/parameter.hpp"

namespace kachel::detail::op {

using MapInputs = std::span<const Array* const>;

/// Each call spells its function anew, so the text is kept short, and becomes source only for a new kernel.
inline constexpr char kAfterArray = ',';
inline constexpr char kAfterNumber = ';';
inline constexpr char kBeforeExpression = ':';

struct MapCall {
  const Array* out = nullptr;
  MapInputs inputs = {};
  MapNumbers numbers = {};
  /// It has the operands' names and then the expression, as in "a,k;:a * k". Without one, the only input is copied.
  std::string_view function = {};
};

inline int widest_bytes(const Array& out, MapInputs inputs) {
  int widest = bytes_of(out.type);
  for (const Array* input : inputs) widest = std::max(widest, bytes_of(input->type));
  return widest;
}

/// `kernel.instance` is only the template's name.
KernelSource map_source(KernelTemplate kernel, const FieldList& list, const void* config, int inputs,
                        std::string_view function);

template <class Config>
KernelSource map_source(const KernelTemplate& kernel, const Config& config, std::string_view function) {
  return map_source(kernel, fields_of<Config>(), &config, config.input_count, function);
}

[[noreturn]] void refuse_expression(const CompileError& error);

/// Only a caller's function can fail to compile, and then the compiler's first error says why.
template <class Arguments>
void launch_with_function(Launcher& launcher, const AnyPlan& plan, const LaunchShape& shape, const Arguments& arguments,
                          std::string_view function) {
  try {
    launcher.launch(plan, shape, arguments, function);
  } catch (const CompileError& error) {
    if (function.empty()) throw;
    refuse_expression(error);
  }
}

}  // namespace kachel::detail::op
