// Reads Python's arguments into a call of the table.
#pragma once

#include <array>
#include <vector>

#include "op/call.hpp"
#include "python/framework.hpp"

namespace kachel::detail::python {

/// Whether Python passes an argument for this parameter.
inline bool is_passed(const op::Parameter& parameter) {
  return !parameter.is_cpp_only && parameter.role != op::Parameter::Role::result;
}

/// It checks only that each argument is of its parameter's kind. All else is the entry's to check.
///
/// An array may also come as a View, and a weight as a WeightInfo. Such a call is only described, and has no framework.
class ArgumentReader {
 public:
  /// `arguments` has one for each parameter that is_passed, and must outlive this.
  ArgumentReader(const op::CallRef& call, const nb::tuple& arguments);

  /// It is null for a call without arrays.
  Framework* framework() const { return framework_; }

  /// The object that an array of the call was read from.
  nb::handle source_of(const op::Array& array) const;

  /// Points the array at another object's memory. Its type stays, as the entry may have changed that.
  void read_again(op::Array& array, nb::object object);

 private:
  struct Source {
    const op::Array* array;
    PyObject* object;
  };

  void read(const op::Parameter& parameter, nb::handle object, op::Array& array);
  void read(const op::Parameter& parameter, nb::handle object, op::ArrayList& list);
  void read_named(const op::Parameter& parameter, nb::handle dict, op::ArrayList& list);
  void read_array(const op::Parameter& parameter, ArgumentName name, nb::handle object, op::Array& array);

  Framework* framework_ = nullptr;
  ArgumentName first_name_;
  /// Few calls have more arrays than this, and the others allocate nothing.
  std::array<Source, 12> first_sources_;
  std::size_t source_count_ = 0;
  std::vector<Source> further_sources_;
  std::vector<nb::object> kept_;
};

}  // namespace kachel::detail::python
