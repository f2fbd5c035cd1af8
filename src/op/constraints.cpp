#include "op/constraints.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <optional>

namespace kachel::detail::op {
namespace {

constexpr std::string_view kUnstable = "unstable.";

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kBlank = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(kBlank), text.size()));
  return text.substr(0, text.find_last_not_of(kBlank) + 1);
}

std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> pieces;
  for (std::size_t start = 0; start <= text.size();) {
    const std::size_t end = std::min(text.find(separator, start), text.size());
    pieces.push_back(trimmed(text.substr(start, end - start)));
    start = end + 1;
  }
  return pieces;
}

[[noreturn]] void refuse_unknown(const FieldList& list, std::string_view name) {
  std::vector<std::string_view> known;
  for (const Field& field : list.fields) {
    if (field.role == FieldRole::fact || field.name.starts_with(kUnstable)) continue;
    if (!field.tuple.empty() && std::ranges::find(known, field.tuple) == known.end()) known.emplace_back(field.tuple);
    known.emplace_back(field.name);
  }
  known.push_back(kBatchInvariant);
  throw BadCall(fmt::format("config has the unknown field '{}'. Use one of: {}", name, fmt::join(known, ", ")));
}

std::int64_t parse_value(const Field& field, std::string_view text) {
  const auto refusal = [&](std::string_view wanted) {
    return BadCall(fmt::format("config has {}='{}'. Give {}", field.name, text, wanted));
  };
  if (!field.names.empty()) {
    const auto found = std::ranges::find(field.names, text);
    if (found == field.names.end()) throw refusal(fmt::format("{}", fmt::join(field.names, " or ")));
    return found - field.names.begin();
  }
  if (field.is_flag) {
    if (text == "1" || text == "true") return 1;
    if (text == "0" || text == "false") return 0;
    throw refusal("0 or 1");
  }
  const int largest = field.bytes >= 4 ? 1 << 16 : (1 << (8 * field.bytes - (field.is_signed ? 1 : 0))) - 1;
  int value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc{} || end != text.data() + text.size() || value < 0 || value > largest) {
    throw refusal(fmt::format("a whole number from 0 to {}", largest));
  }
  return value;
}

[[noreturn]] void refuse_repeated(std::string_view name) {
  throw BadCall(fmt::format("config sets {} twice. Keep one", name));
}

}  // namespace

bool asks_for_batch_invariance(std::string_view text) {
  if (text.find(kBatchInvariant) == std::string_view::npos) return false;
  std::optional<bool> asks;
  for (const std::string_view item : split(text, ',')) {
    const auto sides = split(item, '=');
    if (sides.size() != 2 || sides[0] != kBatchInvariant) continue;
    if (asks) refuse_repeated(kBatchInvariant);
    asks = parse_value({.name = std::string(kBatchInvariant), .is_flag = true}, sides[1]) != 0;
  }
  return asks.value_or(false);
}

bool names_field(std::string_view text, std::string_view field) {
  return std::ranges::any_of(split(text, ','), [&](std::string_view item) { return split(item, '=')[0] == field; });
}

Pins::Pins(const FieldList& list, std::string_view text)
    : list_(&list), batch_invariant_(asks_for_batch_invariance(text)) {
  if (text.empty()) return;
  for (const std::string_view item : split(text, ',')) {
    if (item.empty()) continue;
    const auto sides = split(item, '=');
    if (sides.size() != 2) throw BadCall(fmt::format("config has '{}'. Write each as field=value", item));
    if (sides[0] != kBatchInvariant) add(sides[0], sides[1]);
  }
}

void Pins::add(std::string_view name, std::string_view value) {
  if (const Field* field = list_->find(name); field != nullptr && field->role != FieldRole::fact) {
    add(*field, value);
    return;
  }
  std::vector<const Field*> parts;
  std::vector<std::string_view> part_names;
  for (const Field& field : list_->fields) {
    if (name.empty() || field.tuple != name) continue;
    parts.push_back(&field);
    part_names.emplace_back(field.name);
  }
  if (parts.empty()) refuse_unknown(*list_, name);
  const auto values = split(value, 'x');
  if (values.size() != parts.size()) {
    throw BadCall(
        fmt::format("config has {}='{}'. Give {}, with an x between them", name, value, fmt::join(part_names, ", ")));
  }
  for (std::size_t i = 0; i < parts.size(); ++i) add(*parts[i], values[i]);
}

void Pins::add(const Field& field, std::string_view value) {
  if (pins(field.name)) refuse_repeated(field.name);
  pinned_.push_back({&field, parse_value(field, value)});
}

bool Pins::is_pinned(std::string_view field) const {
  return std::ranges::any_of(pinned_, [field](const Pin& pin) { return pin.field->name == field; });
}

void Pins::exchange(std::string_view one, std::string_view other) {
  for (Pin& pin : pinned_) {
    if (pin.field->name == one || pin.field->name == other) {
      pin.field = list_->find(pin.field->name == one ? other : one);
    }
  }
}

void Pins::negate(std::string_view flag) {
  for (Pin& pin : pinned_) {
    if (pin.field->name == flag) pin.value = 1 - pin.value;
  }
}

void Pins::set_in(void* config) const {
  for (const Pin& pin : pinned_) pin.field->set(config, pin.value);
}

bool Pins::hold_in(const void* config) const {
  return std::ranges::all_of(pinned_, [config](const Pin& pin) { return pin.field->get(config) == pin.value; });
}

std::string without_retired_fields(const FieldList& list, std::string_view text) {
  std::vector<std::string_view> items = split(text, ',');
  std::erase_if(items, [&](std::string_view item) {
    return item.starts_with(kUnstable) && list.find(item.substr(0, item.find('='))) == nullptr;
  });
  return fmt::format("{}", fmt::join(items, ","));
}

}  // namespace kachel::detail::op
