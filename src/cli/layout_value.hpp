// Works out the distribution or the layout that an expression stands for, with the library's own functions.
#pragma once

#include <optional>
#include <variant>

#include "cli/layout_syntax.hpp"
#include "kachel/core/instruction.hpp"

namespace kachel::detail::cli {

struct TypedLayout {
  Layout layout;
  std::optional<Type> type = {};  ///< It is set where the expression names one.
};

/// The result has at most kLargestInLayout elements. A layout has two dimensions. Throws BadCall.
std::variant<Distribution, TypedLayout> evaluate(const Expression& expression);

/// Does what `lower` does, for a layout that is not a constant. It gives nothing in padding.
std::optional<int> offset_in(const Layout& layout, Coord where);

}  // namespace kachel::detail::cli
