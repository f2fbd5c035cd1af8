#include "cli/layout_syntax.hpp"

#include <fmt/format.h>

#include <cctype>
#include <charconv>
#include <utility>

namespace kachel::detail::cli {
namespace {

/// It bounds the depth of the recursion too.
constexpr std::size_t kLongestText = 1000;

bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool is_in_name(char c) { return std::isalnum(static_cast<unsigned char>(c)) != 0 || c == '_'; }

class Parser {
 public:
  explicit Parser(std::string_view text) : text_(text) {}

  Expression whole() {
    Expression result = expression();
    if (!rest().empty()) throw expected("a dot or the end");
    return result;
  }

 private:
  Expression expression() {
    const std::string_view start = rest();
    if (!start.empty() && is_digit(start.front())) return {.number = product(), .text = since(start)};
    Expression result = term();
    while (accept(".")) {
      Expression call = term();
      if (call.kind != Expression::Kind::call) throw expected("(");
      call.receiver.push_back(std::move(result));
      result = std::move(call);
    }
    return result;
  }

  Expression term() {
    const std::string_view start = rest();
    Expression result{.kind = Expression::Kind::call};
    if (!start.starts_with('{')) result.name = name();
    if (accept("(")) {
      result.arguments = arguments_up_to(")");
    } else if (accept("{")) {
      result.arguments = arguments_up_to("}");
    } else {
      result.kind = Expression::Kind::name;
    }
    result.text = since(start);
    return result;
  }

  std::vector<Expression> arguments_up_to(std::string_view closing) {
    std::vector<Expression> arguments;
    while (!accept(closing)) {
      if (!arguments.empty() && !accept(",")) throw expected(fmt::format("a comma or {}", closing));
      std::string field;
      if (closing == "}" && accept(".")) {
        field = name();
        if (!accept("=")) throw expected("=");
      }
      arguments.push_back(expression());
      arguments.back().field = field;
    }
    return arguments;
  }

  std::string name() {
    const std::string_view start = rest();
    while (at_ < text_.size() && is_in_name(text_[at_])) ++at_;
    const std::string_view word = since(start);
    if (word.empty()) throw expected("a name or a number");
    return accept("::") ? name() : std::string(word);
  }

  int product() {
    std::int64_t result = 1;
    do {
      const std::string_view start = rest();
      int factor = 0;
      const auto [end, error] = std::from_chars(start.data(), start.data() + start.size(), factor);
      result *= factor;
      if (error != std::errc() || factor < 0 || result > kLargestInLayout) {
        throw expected(fmt::format("a number or a product from 0 to {}", kLargestInLayout));
      }
      at_ += end - start.data();
    } while (accept("*"));
    return static_cast<int>(result);
  }

  /// It starts at the next character that is no space.
  std::string_view rest() {
    while (at_ < text_.size() && std::isspace(static_cast<unsigned char>(text_[at_])) != 0) ++at_;
    return text_.substr(at_);
  }

  std::string_view since(std::string_view start) const { return start.substr(0, start.size() - (text_.size() - at_)); }

  bool accept(std::string_view token) {
    const bool found = rest().starts_with(token);
    if (found) at_ += token.size();
    return found;
  }

  BadCall expected(std::string_view what) {
    const std::string found = rest().empty() ? "ends" : fmt::format("has '{}'", rest());
    return BadCall{fmt::format("the expression {} where it needs {}. See kachel layout --help", found, what)};
  }

  std::string_view text_;
  std::size_t at_ = 0;
};

}  // namespace

Expression parse_expression(std::string_view text) {
  if (text.size() > kLongestText) {
    throw BadCall(fmt::format("the expression has {} characters. Use {} at most", text.size(), kLongestText));
  }
  return Parser(text).whole();
}

BadCall bad_expression(const Expression& expression, std::string_view fix) {
  return BadCall{fmt::format("the expression has '{}': {}", expression.text, fix)};
}

}  // namespace kachel::detail::cli
