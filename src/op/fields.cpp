#include "op/fields.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <bit>

namespace kachel::detail::op {
namespace {

static_assert(std::endian::native == std::endian::little, "a field's value is the first bytes of an int64");

template <class Enum, int Count>
consteval std::array<const char*, Count> names_by(const char* (*name)(Enum)) {
  std::array<const char*, Count> names = {};
  for (int value = 0; value < Count; ++value) names.at(value) = name(static_cast<Enum>(value));
  return names;
}

constexpr auto kTypeNames = names_by<Type, kTypeCount>(name_of);
constexpr auto kActivationNames = names_by<Activation, kActivationCount>(name_of);
constexpr auto kArchNames = names_by<Arch, std::size(kAllArchs)>([](Arch arch) { return traits_of(arch).name; });

/// An enumeration goes by its number, so that the kernel never depends on the names.
std::string assignment(const Field& field, std::int64_t value) {
  if (field.is_flag) return fmt::format("  c.{} = {};\n", field.name, value != 0);
  if (field.names.empty()) return fmt::format("  c.{} = {};\n", field.name, value);
  return fmt::format("  c.{0} = static_cast<decltype(c.{0})>({1});  // {2}\n", field.name, value, field.text_of(value));
}

}  // namespace

template <>
ValueNames value_names<Type>() {
  return kTypeNames;
}

template <>
ValueNames value_names<Activation>() {
  return kActivationNames;
}

template <>
ValueNames value_names<Arch>() {
  return kArchNames;
}

std::int64_t Field::get(const void* object) const {
  std::int64_t value = 0;
  std::memcpy(&value, static_cast<const char*>(object) + offset, bytes);
  const int unused_bits = 64 - 8 * bytes;
  return is_signed ? value << unused_bits >> unused_bits : value;
}

void Field::set(void* object, std::int64_t value) const {
  std::memcpy(static_cast<char*>(object) + offset, &value, bytes);
}

std::string Field::text_of(std::int64_t value) const {
  return value >= 0 && value < std::ssize(names) ? names[value] : std::to_string(value);
}

const Field* FieldList::find(std::string_view name) const {
  const auto found = std::ranges::find(fields, name, &Field::name);
  return found == fields.end() ? nullptr : &*found;
}

void FieldList::add(Field field) {
  field.set(mask.data(), -1);
  fields.push_back(std::move(field));
}

void FieldList::add_nested(const std::string& name, std::size_t offset, FieldRole role, const FieldList& nested) {
  for (Field field : nested.fields) {
    field.name = name + "." + field.name;
    field.offset += offset;
    if (role == FieldRole::fact) field.role = role;
    if (role == FieldRole::tuple_choice) {
      field.tuple = name;
    } else if (!field.tuple.empty()) {
      field.tuple = name + "." + field.tuple;
    }
    add(std::move(field));
  }
}

std::string choices_text(const FieldList& list, const void* config) {
  std::string text;
  std::string_view open_tuple;
  for (const Field& field : list.fields) {
    if (field.role == FieldRole::fact) continue;
    if (!field.tuple.empty() && field.tuple == open_tuple) {
      text += 'x';
    } else {
      text += fmt::format("{}{}=", text.empty() ? "" : ",", field.tuple.empty() ? field.name : field.tuple);
    }
    text += field.text_of(field.get(config));
    open_tuple = field.tuple;
  }
  return text;
}

std::string facts_text(const FieldList& list, const void* problem, const void* usual, std::size_t always) {
  std::string text;
  for (std::size_t i = 0; i < list.fields.size(); ++i) {
    const Field& field = list.fields[i];
    if (i >= always && field.get(problem) == field.get(usual)) continue;
    const std::string_view own_name = std::string_view(field.name).substr(field.name.rfind('.') + 1);
    text += fmt::format("{}{}={}", text.empty() ? "" : " ", own_name, field.text_of(field.get(problem)));
  }
  return text;
}

KernelSource kernel_source(const KernelTemplate& kernel, const FieldList& list, const void* config) {
  std::string assignments;
  for (const Field& field : list.fields) {
    if (field.role != FieldRole::launch_choice) assignments += assignment(field, field.get(config));
  }
  return {fmt::format("kachel_{}", kernel.name),
          fmt::format(R"(#include "kachel/{1}"
using namespace kachel;
using namespace kachel::detail;
KACHEL_CONSTEXPR {2} chosen() {{
  {2} c;
{3}  return c;
}}
{4}using Kernel = {5};
KACHEL_EXPORT_KERNEL(kachel_{0}, Kernel)
)",
                      kernel.name, kernel.header, list.struct_name, assignments, kernel.definitions, kernel.instance)};
}

}  // namespace kachel::detail::op
