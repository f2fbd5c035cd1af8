#include "python/arguments.hpp"

#include <fmt/format.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <cfloat>
#include <cmath>

#include "ops/weight/weight.hpp"

namespace kachel::detail::python {
namespace {

[[noreturn]] void refuse(std::string_view name, nb::handle object, std::string_view fix) {
  throw BadCall(fmt::format("{} is {}: {}", name, nb::repr(object).c_str(), fix));
}

[[noreturn]] void refuse_class(std::string_view name, nb::handle object, std::string_view fix) {
  const auto class_name = nb::cast<std::string>(object.type().attr("__name__"));
  throw nb::type_error(fmt::format("{} is of type {}: {}", name, class_name, fix).c_str());
}

/// NumPy's scalars are such numbers. An array is not, as reading its value would wait for the GPU.
bool is_a(nb::handle object, const char* kind) {
  return nb::isinstance(object, nb::module_::import_("numbers").attr(kind));
}

bool is_sequence(nb::handle object) { return nb::isinstance<nb::list>(object) || nb::isinstance<nb::tuple>(object); }

bool try_integer(nb::handle object, std::int64_t& value) {
  return (nb::isinstance<nb::int_>(object) || is_a(object, "Integral")) && nb::try_cast(object, value);
}

void read_value(std::string_view name, nb::handle object, std::int64_t* value) {
  if (!try_integer(object, *value)) refuse(name, object, "use an integer that has at most 64 bits");
}

bool is_real(nb::handle object) {
  return nb::isinstance<nb::float_>(object) || nb::isinstance<nb::int_>(object) || is_a(object, "Real");
}

/// Unlike an operator's own numbers, it may be infinite or NaN.
float read_operand(std::string_view name, nb::handle object) {
  double number = 0;
  if (!nb::try_cast(object, number) || (std::isfinite(number) && std::abs(number) > FLT_MAX)) {
    refuse(name, object, "use a number within the range of float32");
  }
  return static_cast<float>(number);
}

void read_value(std::string_view name, nb::handle object, float* value) {
  double number = 0;
  if (!is_real(object) || !nb::try_cast(object, number) || !(std::abs(number) <= FLT_MAX)) {
    refuse(name, object, "use a plain number that is finite in float32");
  }
  *value = static_cast<float>(number);
}

void read_value(std::string_view /*name*/, nb::handle object, bool* value) {
  *value = static_cast<bool>(nb::bool_(object));
}

void read_value(std::string_view name, nb::handle object, std::string* value) {
  if (!nb::isinstance<nb::str>(object) || !nb::try_cast(object, *value)) refuse(name, object, "pass a string");
}

void read_value(std::string_view name, nb::handle object, Extents* values) {
  if (!is_sequence(object) || nb::len(object) > kMaxTensorRank) {
    refuse(name, object, fmt::format("pass a list or a tuple of up to {} integers", kMaxTensorRank));
  }
  values->resize(0);
  for (const nb::handle item : object) {
    values->push_back(0);
    if (!try_integer(item, values->back())) refuse(name, object, "pass a list or a tuple of integers");
  }
}

/// A program names its few types by the same objects again and again, so they are remembered by identity.
void read_value(std::string_view name, nb::handle object, Type* value) {
  constexpr std::size_t kMostRemembered = 32;
  static auto& known = *new std::vector<std::pair<nb::object, Type>>;  // The GIL guards it.
  const auto found = std::ranges::find_if(known, [&](const auto& each) { return each.first.is(object); });
  if (found != known.end()) {
    *value = found->second;
    return;
  }
  *value = nb::cast<Type>(nb::module_::import_("kachel._dtypes").attr("parse_dtype")(name, object));
  if (known.size() == kMostRemembered) known.erase(known.begin());
  known.emplace_back(nb::borrow(object), *value);
}

template <class Value>
void read_value(std::string_view name, nb::handle object, std::optional<Value>* value) {
  value->reset();
  if (!object.is_none()) read_value(name, object, &value->emplace());
}

void read_value(std::string_view name, nb::handle object, const op::Choice& choice) {
  constexpr std::string_view kNone = "none";
  std::string_view text = kNone;
  if (object.is_none() || (nb::isinstance<nb::str>(object) && nb::try_cast(object, text) && text != kNone)) {
    const auto found = std::ranges::find(choice.names, text);
    *choice.value = static_cast<std::uint8_t>(found - choice.names.begin());
    if (found != choice.names.end()) return;
  }
  std::string names;
  for (const std::string_view each : choice.names) {
    if (each != kNone) names += fmt::format("{}'{}'", names.empty() ? "" : ", ", each);
  }
  refuse(name, object, "use one of " + names + (std::ranges::count(choice.names, kNone) > 0 ? " or None" : ""));
}

void read_value(std::string_view name, nb::handle object, op::WeightArgument* weight) {
  static const nb::handle packed_name = PyUnicode_InternFromString("_packed");
  const nb::object native = nb::getattr(object, packed_name, object);
  if (nb::isinstance<PackedWeight>(native)) {
    // The object that the call was given keeps this one alive.
    const PackedWeight* packed = nb::inst_ptr<PackedWeight>(native);
    *weight = {packed->info(), packed, packed->internals().target};
  } else if (nb::isinstance<WeightInfo>(native)) {
    weight->info = nb::cast<const WeightInfo&>(native);
  } else {
    refuse_class(name, object, "pass the packed weight that kachel.pack returns for it");
  }
}

}  // namespace

ArgumentReader::ArgumentReader(const op::CallRef& call, const nb::tuple& arguments) {
  const auto count = static_cast<std::size_t>(std::ranges::count_if(call.entry().parameters(), is_passed));
  if (arguments.size() != count) {
    throw nb::type_error(
        fmt::format("{} takes {} arguments, and has {}", call.entry().name(), count, arguments.size()).c_str());
  }
  auto next = arguments.begin();
  for (const op::Parameter& parameter : call.entry().parameters()) {
    if (!is_passed(parameter)) continue;
    const nb::handle object = *next;
    ++next;
    const auto read_slot = [&]<class Slot>(const Slot& slot) {
      if constexpr (op::ArrayOrList<std::remove_pointer_t<Slot>>) {
        if (!object.is_none() || !(parameter.is_optional || parameter.is_returned())) read(parameter, object, *slot);
      } else {
        read_value(parameter.name, object, slot);
      }
    };
    std::visit(read_slot, call[parameter]);
  }
}

void ArgumentReader::read(const op::Parameter& parameter, nb::handle object, op::Array& array) {
  read_array(parameter, parameter.name, object, array);
}

void ArgumentReader::read(const op::Parameter& parameter, nb::handle object, op::ArrayList& list) {
  if (parameter.is_named ? !nb::isinstance<nb::dict>(object) : !is_sequence(object)) {
    refuse_class(parameter.name, object, parameter.is_named ? "pass a dict of arrays" : "pass a list of arrays");
  }
  if (parameter.is_named) {
    read_named(parameter, object, list);
    return;
  }
  // Another thread may change the caller's list during the call, so a copy keeps its arrays alive.
  const nb::tuple items(object);
  kept_.push_back(items);
  list.resize(items.size());
  for (std::size_t i = 0; i < list.size(); ++i) {
    list[i].name = {parameter.name, static_cast<int>(i)};
    read_array(parameter, list[i].name, items[i], list[i]);
  }
}

/// The dict holds a function's keywords, so no other thread can change it.
void ArgumentReader::read_named(const op::Parameter& parameter, nb::handle dict, op::ArrayList& list) {
  list.resize(PyDict_Size(dict.ptr()));
  PyObject* key = nullptr;
  PyObject* value = nullptr;
  Py_ssize_t position = 0;
  for (op::Array& array : list) {
    if (PyDict_Next(dict.ptr(), &position, &key, &value) == 0) break;
    array.name = nb::cast<std::string_view>(nb::handle(key));
    if (!is_known_array(value) && is_real(value)) {
      array.number = read_operand(array.name.base, value);
    } else {
      read_array(parameter, array.name, value, array);
    }
  }
}

void ArgumentReader::read_array(const op::Parameter& parameter, ArgumentName name, nb::handle object,
                                op::Array& array) {
  static const nb::handle view_class = nb::type<View>();
  array.state = op::Array::State::given;
  if (source_count_ < first_sources_.size()) {
    first_sources_[source_count_++] = {&array, object.ptr()};
  } else {
    further_sources_.push_back({&array, object.ptr()});
  }
  if (object.type().is(view_class)) {
    static_cast<Tensor&>(array) = nb::cast<const View&>(object).tensor();
    return;
  }
  Framework& own = framework_of(name, object);
  if (framework_ == nullptr) {
    framework_ = &own;
    first_name_ = name;
  } else if (framework_ != &own) {
    nb::module_::import_("kachel._frameworks")
        .attr("refuse_other_framework")(name.text(), object, first_name_.text(), framework_->python());
  }
  if (nb::object holder = own.read(name, object, array)) kept_.push_back(std::move(holder));
  if (parameter.is_written()) own.refuse_read_only(object);
}

nb::handle ArgumentReader::source_of(const op::Array& array) const {
  for (const std::span<const Source> sources :
       {std::span<const Source>(first_sources_).first(source_count_), std::span<const Source>(further_sources_)}) {
    const auto found = std::ranges::find(sources, &array, &Source::array);
    if (found != sources.end()) return found->object;
  }
  return {};
}

void ArgumentReader::read_again(op::Array& array, nb::object object) {
  const Type type = array.type;
  kept_.push_back(framework_->read(array.name, object, array));
  kept_.push_back(std::move(object));
  array.type = type;
}

}  // namespace kachel::detail::python
