#include "ops/gemm/function.hpp"

#include <fmt/format.h>

#include "kachel/gemm/arguments.hpp"
#include "op/merge.hpp"

namespace kachel::detail {
namespace {

/// `turned` says that the kernel sees the inputs transposed. `any_row` says that its tiles can start at any row.
std::string definition(std::string_view name, const Function& function, bool turned, bool any_row = false) {
  if (function.source.empty()) return fmt::format("using {} = detail::Unfused;\n", name);
  std::string inputs;
  for (std::size_t i = 0; i < function.inputs.size(); ++i) {
    const Contiguity lie = contiguity_of(function.inputs[i]);
    inputs += fmt::format(", detail::Input{{{}, Type::{}, Axis::{}, {}}}", i, name_of(function.inputs[i].type),
                          lie.along_rows != turned ? "col" : "row", any_row && !lie.along_rows ? 0 : lie.vector_bytes);
  }
  return fmt::format(R"(struct Call{0} {{
  template <class... Floats>
  KACHEL_DEVICE float operator()(Floats... values) const {{ return ({1})(values...); }}
}};
using {0} = detail::Fused<Call{0}{2}>;
)",
                     name, function.source, inputs);
}

}  // namespace

op::ArrayList inputs_of(std::string_view name, const Elementwise& given, std::int64_t batches) {
  if (!given.batch_strides.empty() && given.batch_strides.size() != given.inputs.size()) {
    throw BadCall(fmt::format("{} has {} batch_strides for {} inputs. Give one for each, or none", name,
                              given.batch_strides.size(), given.inputs.size()));
  }
  op::ArrayList inputs;
  for (std::size_t i = 0; i < given.inputs.size(); ++i) {
    const std::int64_t stride = given.batch_strides.empty() ? 0 : given.batch_strides[i];
    inputs.emplace_back(batches == 1 ? ConstTensor(given.inputs[i]) : as_batch(given.inputs[i], batches, stride));
  }
  return inputs;
}

void check_function(std::string_view name, const ElementFunction& function, const op::ArrayList& inputs,
                    const op::Array& like) {
  if (function.source().empty() && inputs.empty()) return;
  if (function.arguments() != inputs.size() + 1 || inputs.size() > FusedArguments::kMost) {
    throw BadCall(
        fmt::format("{} has {} inputs and a function of {} arguments. Give up to {} inputs, and one more argument",
                    name, inputs.size(), function.arguments(), FusedArguments::kMost));
  }
  for (const op::Array& input : inputs) {
    check_type(input.name, input.type,
               {Type::fp32, Type::fp16, Type::bf16, Type::fp8, Type::bf8, Type::int8, Type::uint8});
    check_shape(input.name, input, like.shape, "like the matrix that it goes with. Strides of 0 broadcast");
  }
}

Function function_of(const ElementFunction& function, const op::ArrayList& inputs) {
  Function result{function.source(), {}};
  for (const op::Array& input : inputs) {
    const std::size_t row = input.rank() - 2;
    const ConstMatrix first = op::matrix_in(input, row + 1, 0, input.shape[row], input.strides[row]);
    result.inputs.emplace_back(first, row == 0 ? 1 : input.shape[0], row == 0 ? 0 : input.strides[0]);
  }
  return result;
}

std::string fusion_source(const Call& call, bool transpose_c) {
  if (call.of_a.source.empty() && call.of_b.source.empty() && call.of_c.source.empty()) return {};
  return definition("OfA", transpose_c ? call.of_a : call.of_b, false) +
         definition("OfB", transpose_c ? call.of_b : call.of_a, false) +
         definition("OfC", call.of_c, transpose_c, call.offsets.has_value()) +
         "using Functions = detail::Fusion<OfA, OfB, OfC>;\n";
}

}  // namespace kachel::detail
