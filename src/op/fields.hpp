// One list of a struct's fields yields its source text, its printed text, its constraints and its key in a cache.
//
//   KACHEL_FIELDS(TransposeConfig, KACHEL_FACT(type), KACHEL_CHOICE(side), KACHEL_CHOICE(threads))
//
// The list stands directly in namespace kachel::detail::op. It fails to compile unless it names every member.
#pragma once

#include <array>
#include <cstddef>
#include <cstring>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/once.hpp"
#include "kachel/core/activation.hpp"
#include "kachel/core/number.hpp"
#include "runtime/target.hpp"

#define KACHEL_FIELDS(Struct, ...)                    \
  template <>                                         \
  FieldList describe_fields<Struct>() {               \
    using Described = Struct;                         \
    return list_fields<Struct>(#Struct, __VA_ARGS__); \
  }

#define KACHEL_FIELD(member, role) \
  FieldOf<decltype(Described{}.member)> { #member, offsetof(Described, member), FieldRole::role }

#define KACHEL_FACT(member) KACHEL_FIELD(member, fact)
#define KACHEL_CHOICE(member) KACHEL_FIELD(member, choice)
#define KACHEL_LAUNCH_CHOICE(member) KACHEL_FIELD(member, launch_choice)
#define KACHEL_TUPLE_CHOICE(member) KACHEL_FIELD(member, tuple_choice)

/// Names the values of an enumeration, which must count from 0.
#define KACHEL_VALUE_NAMES(Enum, ...)                \
  template <>                                        \
  ValueNames value_names<Enum>() {                   \
    static constexpr std::array kNames{__VA_ARGS__}; \
    return kNames;                                   \
  }

namespace kachel::detail::op {

using ValueNames = std::span<const char* const>;

template <class Enum>
ValueNames value_names();
template <>
ValueNames value_names<Type>();
template <>
ValueNames value_names<Activation>();
template <>
ValueNames value_names<Arch>();

enum class FieldRole : std::uint8_t {
  fact,           ///< The problem settles it. It is compiled in, and is neither printed nor open to constraints.
  choice,         ///< The planner chooses it, a caller may pin it, and it is compiled in.
  launch_choice,  ///< It is a choice that the kernel learns at run time, so all its values share one kernel.
  tuple_choice,   ///< It is a struct of choices that are written together, as in tile=16x128x256.
};

/// One integer, flag or enumeration. A member that is a struct or an array has a Field for each of its own.
struct Field {
  std::string name;
  std::size_t offset = 0;
  FieldRole role = FieldRole::fact;
  int bytes = 0;
  bool is_flag = false;
  bool is_signed = false;
  ValueNames names = {};
  std::string tuple = {};  ///< This names the tuple_choice that it is a part of, if any.

  std::int64_t get(const void* object) const;
  void set(void* object, std::int64_t value) const;
  /// Gives a value as a user writes it.
  std::string text_of(std::int64_t value) const;
};

struct FieldList {
  std::string_view struct_name;
  std::vector<Field> fields = {};
  std::vector<std::uint64_t> mask = {};  ///< It has the fields' bits set, and those of the padding clear.

  const Field* find(std::string_view name) const;
  void add(Field field);
  void add_nested(const std::string& name, std::size_t offset, FieldRole role, const FieldList& nested);
};

/// KACHEL_FIELDS defines this.
template <class Struct>
FieldList describe_fields();

template <class Struct>
const FieldList& fields_of() {
  static Once<FieldList> list;
  return list.get(describe_fields<Struct>);
}

template <class Member>
struct FieldOf {
  std::string name;
  std::size_t offset;
  FieldRole role;

  void add_to(FieldList& list) const {
    if constexpr (std::is_array_v<Member>) {
      using Element = std::remove_extent_t<Member>;
      for (std::size_t i = 0; i < std::extent_v<Member>; ++i) {
        FieldOf<Element>{name + "[" + std::to_string(i) + "]", offset + i * sizeof(Element), role}.add_to(list);
      }
    } else if constexpr (std::is_class_v<Member>) {
      list.add_nested(name, offset, role, fields_of<Member>());
    } else if constexpr (std::is_enum_v<Member>) {
      list.add({name, offset, role, sizeof(Member), false, false, value_names<Member>()});
    } else {
      static_assert(std::is_integral_v<Member>, "a field is an integer, a flag or an enumeration");
      list.add({name, offset, role, sizeof(Member), std::is_same_v<Member, bool>, std::is_signed_v<Member>});
    }
  }
};

struct AnyScalar {
  template <class Scalar>
    requires std::is_scalar_v<Scalar>
  operator Scalar() const;  // NOLINT(google-explicit-constructor): it only counts initialisers
};

/// Counts the scalars in an aggregate, as the most initialisers that it takes when inner braces are left out.
template <class Value, class... Initialisers>
consteval std::size_t count_scalars() {
  if constexpr (requires { Value{Initialisers{}..., AnyScalar{}}; }) {
    return count_scalars<Value, Initialisers..., AnyScalar>();
  } else {
    return sizeof...(Initialisers);
  }
}

template <class Struct, class... Members>
FieldList list_fields(std::string_view name, const FieldOf<Members>&... fields) {
  static_assert((count_scalars<Members>() + ...) == count_scalars<Struct>(), "KACHEL_FIELDS must name every member");
  FieldList list{.struct_name = name, .mask = std::vector<std::uint64_t>((sizeof(Struct) + 7) / 8)};
  (fields.add_to(list), ...);
  return list;
}

/// It is equal for two values exactly if all their fields are.
template <class Struct>
using FieldKey = std::array<std::uint64_t, (sizeof(Struct) + 7) / 8>;

template <class Struct>
FieldKey<Struct> key_of(const Struct& value) {
  FieldKey<Struct> key = {};
  std::memcpy(key.data(), &value, sizeof(value));
  const std::vector<std::uint64_t>& mask = fields_of<Struct>().mask;
  for (std::size_t i = 0; i < key.size(); ++i) key[i] &= mask[i];
  return key;
}

std::string choices_text(const FieldList& list, const void* config);

/// Gives every choice in the form that Constraints reads, such as "tile=16x128x256,stages=3".
template <class Config>
std::string choices_text(const Config& config) {
  return choices_text(fields_of<Config>(), &config);
}

std::string facts_text(const FieldList& list, const void* problem, const void* usual, std::size_t always);

/// Gives the first `always` fields, and the others where they differ from their defaults. A field that is added later
/// then leaves the text of earlier problems as it was, and with it the names of their tuned choices.
template <class Problem>
std::string facts_text(const Problem& problem, std::size_t always = 0) {
  const Problem usual{};
  return facts_text(fields_of<Problem>(), &problem, &usual, always);
}

/// Says how a config becomes a kernel. Its texts may use the names of kachel and kachel::detail unqualified.
struct KernelTemplate {
  std::string_view name;              ///< The kernel is exported as "kachel_" and this.
  std::string_view header;            ///< It is relative to kachel/, such as "ops/transpose.hpp".
  std::string_view instance;          ///< This is the kernel's class, in which `chosen()` is the config.
  std::string_view definitions = {};  ///< This source precedes the instance.
};

KernelSource kernel_source(const KernelTemplate& kernel, const FieldList& list, const void* config);

template <class Config>
KernelSource kernel_source(const KernelTemplate& kernel, const Config& config) {
  return kernel_source(kernel, fields_of<Config>(), &config);
}

}  // namespace kachel::detail::op
