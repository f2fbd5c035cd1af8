// The kinds of argument that an operator takes, and how an entry lists its own.
#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "kachel/host/weight.hpp"
#include "op/check.hpp"
#include "op/fields.hpp"

namespace kachel::detail::op {

/// An input or a result of a call. It is false if the call has none.
struct Array : Tensor {
  enum class State : std::uint8_t {
    absent,
    given,  ///< It is the caller's.
    fresh,  ///< It is a result that Kachel allocates, so it overlaps nothing, and all of it must be written.
  };

  Array() = default;
  // NOLINTBEGIN(google-explicit-constructor): a public function passes on whichever view it was given
  Array(const ConstTensor& view)
      : Tensor(const_cast<void*>(view.data), view.type, view.device, view.shape, view.strides), state(State::given) {}
  template <std::convertible_to<ConstTensor> View>
  Array(const View& view) : Array(ConstTensor(view)) {}
  template <class View>
  Array(const std::optional<View>& view) : Array(view ? Array(*view) : Array()) {}
  // NOLINTEND(google-explicit-constructor)

  explicit operator bool() const { return state != State::absent; }
  bool is_fresh() const { return state == State::fresh; }
  const Tensor* or_null() const { return *this ? this : nullptr; }
  std::optional<ConstVector> optional_vector() const { return *this ? std::optional(as_vector(*this)) : std::nullopt; }

  State state = State::absent;
  std::optional<float> number;  ///< A named list may have this in an array's place. The array is then absent.
  ArgumentName name;            ///< It is filled in before the entry's check().
};

using ArrayList = std::vector<Array>;

struct WeightArgument {
  WeightInfo info = {};
  /// These two are null where the call is only described: in a sample, a rehearsal or PyTorch's fake mode.
  const PackedWeight* packed = nullptr;
  Target* target = nullptr;
  /// The reference reads these: fp32 [N, K] or [E, N, K] in host memory.
  ConstTensor values = {};

  Extents shape() const { return info.experts ? Extents{*info.experts, info.n, info.k} : Extents{info.n, info.k}; }
};

/// The options with which `pack` makes such a weight from floats.
PackOptions pack_options_for(const WeightInfo& info);

/// An enumeration of one byte. Python and the command line give it by name, and Python writes "none" as None.
struct Choice {
  std::uint8_t* value;
  ValueNames names;
};

/// Points at an argument, whatever its kind. Extents is a list of integers.
using Slot = std::variant<Array*, ArrayList*, WeightArgument*, std::int64_t*, std::optional<std::int64_t>*, Extents*,
                          float*, std::optional<float>*, bool*, std::string*, std::optional<Type>*, Choice>;

struct Parameter {
  enum class Role : std::uint8_t {
    value,  ///< It is no array.
    input,
    output,   ///< It is a result that a caller in Python may give, as `out`.
    result,   ///< It is a result that Python always allocates.
    updated,  ///< The caller must give it, the call writes parts of it in place, and Python does not return it.
  };

  /// The call may lack this input.
  Parameter optional() const { return with(&Parameter::is_optional, true); }
  /// The caller names each array of this list, as keywords do in Python.
  Parameter named() const { return with(&Parameter::is_named, true); }
  /// The kernel takes the array as one matrix. Where its leading dimensions do not merge, C++ loops over them, and
  /// Python, which can allocate, goes through a dense copy.
  Parameter by_rows() const { return with(&Parameter::is_by_rows, true); }
  /// This result may have the very same elements as that input, or as any array of that list.
  Parameter in_place_of(std::string_view input) const { return with(&Parameter::shares_with, input); }
  /// Python and the command line leave it at its default.
  Parameter cpp_only() const { return with(&Parameter::is_cpp_only, true); }

  bool is_returned() const { return role == Role::output || role == Role::result; }
  bool is_written() const { return is_returned() || role == Role::updated; }
  void* member_of(void* call) const { return static_cast<char*>(call) + offset; }
  Slot in(void* call) const { return slot_at(member_of(call)); }

  template <class Value>
  Parameter with(Value Parameter::* member, Value changed) const {
    Parameter copy = *this;
    copy.*member = changed;
    return copy;
  }

  std::string_view name;
  Role role = Role::value;
  std::ptrdiff_t offset = 0;
  Slot (*slot_at)(void* member) = nullptr;
  bool is_list = false;
  bool is_weight = false;
  bool is_optional = false;
  bool is_named = false;
  bool is_by_rows = false;
  bool is_cpp_only = false;
  std::string_view shares_with = {};
};

using Parameters = std::vector<Parameter>;

/// `Call` is the entry's struct, or its only base.
template <class Call, class Member>
Parameter parameter(std::string_view name, Member Call::* member, Parameter::Role role) {
  const Call call{};
  const auto slot_at = [](void* place) -> Slot {
    if constexpr (std::is_enum_v<Member>) {
      static_assert(sizeof(Member) == 1);
      return Choice{static_cast<std::uint8_t*>(place), value_names<Member>()};
    } else {
      return static_cast<Member*>(place);
    }
  };
  return {name,
          role,
          reinterpret_cast<const char*>(&(call.*member)) - reinterpret_cast<const char*>(&call),
          slot_at,
          std::is_same_v<Member, ArrayList>,
          std::is_same_v<Member, WeightArgument>};
}

template <class Member>
concept ArrayOrList = std::is_same_v<Member, Array> || std::is_same_v<Member, ArrayList>;

template <class Call, ArrayOrList Member>
Parameter input(std::string_view name, Member Call::* member) {
  return parameter(name, member, Parameter::Role::input);
}

template <class Call, ArrayOrList Member>
Parameter output(std::string_view name, Member Call::* member) {
  return parameter(name, member, Parameter::Role::output);
}

template <class Call, ArrayOrList Member>
Parameter result(std::string_view name, Member Call::* member) {
  return parameter(name, member, Parameter::Role::result);
}

template <class Call>
Parameter updated(std::string_view name, Array Call::* member) {
  return parameter(name, member, Parameter::Role::updated);
}

/// A number, a flag, a text, a type, an enumeration, a list of integers or a packed weight.
template <class Call, class Member>
  requires(!ArrayOrList<Member>)
Parameter value(std::string_view name, Member Call::* member) {
  return parameter(name, member, Parameter::Role::value);
}

}  // namespace kachel::detail::op
