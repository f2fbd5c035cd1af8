#include "cli/values.hpp"

#include <fmt/format.h>

#include <charconv>
#include <cmath>
#include <optional>

namespace kachel::detail::cli {
namespace {

template <class Number>
std::optional<Number> whole_text_as(std::string_view text) {
  Number value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size()) return std::nullopt;
  return value;
}

}  // namespace

std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> items;
  for (std::size_t start = 0; start <= text.size(); start += items.back().size() + 1) {
    items.push_back(text.substr(start, text.find(separator, start) - start));
  }
  return items;
}

BadCall bad_value(std::string_view flag, std::string_view text, std::string_view fix) {
  return BadCall(fmt::format("{} is '{}'. {}", flag, text, fix));
}

std::int64_t parse_integer(std::string_view flag, std::string_view text, std::int64_t lowest, std::int64_t highest,
                           std::string_view fix) {
  const auto value = whole_text_as<std::int64_t>(text);
  if (!value || *value < lowest || *value > highest) throw bad_value(flag, text, fix);
  return *value;
}

std::int64_t parse_size(std::string_view flag, std::string_view text) {
  return parse_integer(flag, text, 0, kLargestSize, "Give a whole number from 0 to 2^31 - 1");
}

std::vector<std::int64_t> parse_sizes(std::string_view flag, std::string_view text) {
  std::vector<std::int64_t> sizes;
  for (const std::string_view item : split(text, ',')) {
    const std::int64_t size = whole_text_as<std::int64_t>(item).value_or(0);
    if (size < 1 || size > kLargestSize)
      throw bad_value(flag, text, "Give sizes from 1 to 2^31 - 1, such as 4096,14336");
    sizes.push_back(size);
  }
  return sizes;
}

std::vector<SizeRange> parse_ranges(std::string_view flag, std::string_view text) {
  std::vector<SizeRange> ranges;
  for (const std::string_view item : split(text, ',')) {
    const std::size_t dash = item.find('-');
    const SizeRange range{
        whole_text_as<std::int64_t>(item.substr(0, dash)).value_or(0),
        whole_text_as<std::int64_t>(dash == std::string_view::npos ? item : item.substr(dash + 1)).value_or(0)};
    if (range.first < 1 || range.last < range.first || range.last > kLargestSize) {
      throw bad_value(flag, text, "Give sizes or rising ranges from 1 to 2^31 - 1, such as 1-64,256");
    }
    ranges.push_back(range);
  }
  return ranges;
}

StrideOption parse_stride(std::string_view flag, std::string_view text) {
  return {parse_size(flag, text), std::string(flag)};
}

GroupOption parse_group(std::string_view flag, std::string_view text) {
  const auto side = [&](std::string_view digits) {
    const auto value = whole_text_as<std::int64_t>(digits);
    if (value && (*value == -1 || (*value > 0 && *value <= kLargestSize))) return *value;
    throw bad_value(flag, text, "Use a multiple of 16, -1 for one scale a row, or a block such as 128x128");
  };
  const std::size_t cross = text.find('x');
  if (cross == std::string_view::npos) return {side(text)};
  return {side(text.substr(cross + 1)), side(text.substr(0, cross))};
}

std::int64_t parse_a_group_size(std::string_view flag, std::string_view text) {
  constexpr std::string_view kFix = "Use a multiple of 32, or -1 for one scale a row";
  const std::int64_t size = parse_integer(flag, text, -1, kLargestSize, kFix);
  if (size == 0 || (size > 0 && size % 32 != 0)) throw bad_value(flag, text, kFix);
  return size;
}

float parse_factor(std::string_view flag, std::string_view text) {
  const auto value = whole_text_as<float>(text);
  if (!value || !std::isfinite(*value)) throw bad_value(flag, text, "Give a finite fp32 number, such as -0.5");
  return *value;
}

void check_scale_type(const ScaleTraits& scales, Format format) {
  const FormatTraits& traits = format_traits(format);
  if (!scales.type || (traits.group_size != 0 && !traits.scale)) return;
  throw BadCall(fmt::format("--scale-type is {}, but a {} weight has no scales of a type to choose. Leave it out",
                            name_of(*scales.type), traits.name));
}

}  // namespace kachel::detail::cli
