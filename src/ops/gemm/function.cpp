#include "ops/gemm/function.hpp"

#include <fmt/format.h>

#include "kachel/gemm/arguments.hpp"

namespace kachel::detail {
namespace {

/// `turned` says that the kernel sees the inputs transposed, and `any_row` that its tiles can start at any of their
/// rows.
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

Function checked_function(std::string_view name, const Elementwise& given, const ConstMatrix& like,
                          std::int64_t batches) {
  const std::size_t count = given.inputs.size();
  if (given.function.source().empty() && count == 0) return {};
  if (given.function.arguments() != count + 1 || count > FusedArguments::kMost) {
    throw BadCall(
        fmt::format("{} has {} inputs and a function of {} arguments. Give up to {} inputs, and one more argument",
                    name, count, given.function.arguments(), FusedArguments::kMost));
  }
  if (!given.batch_strides.empty() && given.batch_strides.size() != count) {
    throw BadCall(fmt::format("{} has {} batch_strides for {} inputs. Give one for each, or none", name,
                              given.batch_strides.size(), count));
  }
  Function function{given.function.source(), {}};
  for (std::size_t i = 0; i < count; ++i) {
    const ConstMatrix& input = given.inputs[i];
    const std::string own_name = fmt::format("{}.inputs[{}]", name, i);
    const std::int64_t stride = given.batch_strides.empty() ? 0 : given.batch_strides[i];
    check_type(own_name, input.type,
               {Type::fp32, Type::fp16, Type::bf16, Type::fp8, Type::bf8, Type::int8, Type::uint8});
    check_array(own_name, input, like.device, "the matrix that it goes with");
    check_shape(own_name, input, like.rows, like.cols, "like the matrix that it goes with. Strides of 0 broadcast");
    check_batch_stride(stride, batches);
    function.inputs.emplace_back(input, batches, stride);
  }
  return function;
}

std::string fusion_source(const Call& call, bool transpose_c) {
  if (call.of_a.source.empty() && call.of_b.source.empty() && call.of_c.source.empty()) return {};
  return definition("OfA", transpose_c ? call.of_a : call.of_b, false) +
         definition("OfB", transpose_c ? call.of_b : call.of_a, false) +
         definition("OfC", call.of_c, transpose_c, call.offsets.has_value()) +
         "using Functions = detail::Fusion<OfA, OfB, OfC>;\n";
}

}  // namespace kachel::detail
