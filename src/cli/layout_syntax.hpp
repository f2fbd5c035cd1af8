// Reads the C++ expressions that `kachel layout` takes. They are parsed here, and never given to a compiler.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "kachel/host/types.hpp"

namespace kachel::detail::cli {

/// No number may be larger. No product of two, nor a sum of two such, then overflows.
inline constexpr int kLargestInLayout = 1 << 15;

/// It is a number, a name or a call. `a.f(b)` is f with the receiver a. Braces count as a call, even without a name.
struct Expression {
  enum class Kind : std::uint8_t { number, name, call };

  Kind kind = Kind::number;
  int number = 0;
  std::string name = {};                  ///< It lacks what stands before ::.
  std::string field = {};                 ///< It is the `field` of `.field = value` in braces.
  std::vector<Expression> receiver = {};  ///< There is one or none.
  std::vector<Expression> arguments = {};
  std::string_view text = {};  ///< It is as typed, without the receiver.
};

/// The result points into `text`. Throws BadCall.
Expression parse_expression(std::string_view text);

/// The message reads "the expression has '<its text>': <fix>".
BadCall bad_expression(const Expression& expression, std::string_view fix);

}  // namespace kachel::detail::cli
