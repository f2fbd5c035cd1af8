#include "ops/elementwise/map_call.hpp"

#include <fmt/ranges.h>

#include <ranges>

namespace kachel::detail::op {
namespace {

std::string definition_of(std::string_view function) {
  std::string parameters;
  std::string numbers;
  for (int count = 0; function.front() != kBeforeExpression;) {
    const std::string_view name = function.substr(0, std::min(function.find(kAfterArray), function.find(kAfterNumber)));
    if (function[name.size()] == kAfterArray) {
      parameters += fmt::format(", const float {}", name);
    } else {
      numbers += fmt::format("const float {} = kachel_numbers.at[{}]; ", name, count++);
    }
    function.remove_prefix(name.size() + 1);
  }
  // The expression has its own lines, as it may end in a comment.
  return fmt::format(R"(#include "kachel/ops/elementwise/functions.hpp"
namespace kachel::detail::expression {{
struct Function {{
  static KACHEL_DEVICE float of(const MapNumbers& kachel_numbers{}) {{ {}return (
{}
); }}
}};
}}
)",
                     parameters, numbers, function.substr(1));
}

}  // namespace

KernelSource map_source(KernelTemplate kernel, const FieldList& list, const void* config, int inputs,
                        std::string_view function) {
  const std::string instance =
      fmt::format("{}<chosen(), {}, {}>", kernel.instance, function.empty() ? "Unchanged" : "expression::Function",
                  fmt::join(std::views::iota(0, inputs), ", "));
  const std::string definition = function.empty() ? "" : definition_of(function);
  kernel.instance = instance;
  kernel.definitions = definition;
  return kernel_source(kernel, list, config);
}

void refuse_expression(const CompileError& error) {
  throw BadCall(fmt::format("expression does not compile: {}", error.first_error()));
}

}  // namespace kachel::detail::op
