#include "ops/gemm/views.hpp"

#include <fmt/format.h>

#include <tuple>

namespace kachel::detail {
namespace {

/// Returns its form as source.
std::string describe(Descriptor& descriptor, const TensorDescriptor* view) {
  if (view == nullptr) return "{}";
  const DescriptorForm form = view->form();
  descriptor = view->for_kernel(form);
  return fmt::format("{{{}, {}, {}, {}, {}, Axis::{}}}", form.batch_digits, form.row_digits, form.col_digits,
                     form.guards, form.gathers, form.gathered_axis == Axis::row ? "row" : "col");
}

}  // namespace

std::string add_views(DescribedArguments& arguments, const Call& call, bool transpose_c, std::string functions) {
  const auto [a, b, c] = std::tie(call.views.a, call.views.b, call.views.c);
  if (call.views.patches != nullptr) arguments.patches = call.views.patches->geometry;
  if (a == nullptr && b == nullptr && c == nullptr) return functions;
  std::optional<TensorDescriptor> turned;
  if (c != nullptr && transpose_c) turned.emplace(*c).permute(c->rank() == 3 ? Extents{0, 2, 1} : Extents{1, 0});
  return fmt::format(
      "{}constexpr Forms kForms{{{}, {}, {}}};\n", functions.empty() ? "using Functions = Fusion<>;\n" : functions,
      describe(arguments.a_descriptor, transpose_c ? a : b), describe(arguments.b_descriptor, transpose_c ? b : a),
      describe(arguments.c_descriptor, turned ? &*turned : c));
}

}  // namespace kachel::detail
