// Reads a flag's value. Each function throws BadCall with the flag, its text and the fix.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "cli/options.hpp"
#include "op/check.hpp"
#include "ops/weight/format.hpp"

namespace kachel::detail::cli {

inline constexpr std::int64_t kLargestSize = kLargestDimension;

BadCall bad_value(std::string_view flag, std::string_view text, std::string_view fix);

/// There is always one item more than there are separators.
std::vector<std::string_view> split(std::string_view text, char separator);

/// It always reads decimal, where CLI11's own conversion reads 010 as 8.
std::int64_t parse_integer(std::string_view flag, std::string_view text, std::int64_t lowest, std::int64_t highest,
                           std::string_view fix);
std::int64_t parse_size(std::string_view flag, std::string_view text);
/// Reads a text such as "4096,14336". No size is 0.
std::vector<std::int64_t> parse_sizes(std::string_view flag, std::string_view text);
/// Reads a text such as "1-64,256".
std::vector<SizeRange> parse_ranges(std::string_view flag, std::string_view text);
StrideOption parse_stride(std::string_view flag, std::string_view text);
GroupOption parse_group(std::string_view flag, std::string_view text);
std::int64_t parse_a_group_size(std::string_view flag, std::string_view text);
float parse_factor(std::string_view flag, std::string_view text);

/// Refuses a --scale-type for a format that has no scales, or that prescribes their type.
void check_scale_type(const ScaleTraits& scales, Format format);

/// These let words and formats be choices, beside the enumerations.
using detail::name_of;
inline const char* name_of(const char* word) { return word; }
inline const char* name_of(const FormatTraits& format) { return format.name; }

/// Gives a text such as "bf16|fp16".
template <class Choices>
std::string names_of(const Choices& choices) {
  std::string names;
  for (const auto& choice : choices) names.append(names.empty() ? "" : "|").append(name_of(choice));
  return names;
}

template <class Choices>
Choices::value_type parse_choice(std::string_view flag, std::string_view text, const Choices& choices) {
  for (const auto& choice : choices) {
    if (text == name_of(choice)) return choice;
  }
  throw bad_value(flag, text, "Use one of " + names_of(choices));
}

}  // namespace kachel::detail::cli
