#include "python/framework.hpp"

#include <nanobind/stl/string.h>

#include <map>

#include "python/bindings.hpp"

namespace kachel::detail::python {
namespace {

/// The GIL guards the maps of frameworks. They are never destroyed, since the interpreter may have ended by then.
std::map<PyObject*, Framework*>& frameworks_by_class() {
  static auto& by_class = *new std::map<PyObject*, Framework*>;
  return by_class;
}

}  // namespace

nb::object Framework::read(ArgumentName name, nb::handle array, Tensor& tensor) {
  const nb::object text = nb::cast(name.text());
  python_.attr("refuse_gradient")(text, array);
  nb::object view = python_.attr("view")(text, array);
  tensor = nb::cast<const View&>(view).tensor();
  return view;
}

nb::object Framework::allocate(Tensor& tensor) {
  const nb::object made = python_.attr("empty_result")(to_tuple(tensor.shape), to_tuple(tensor.strides), tensor.type,
                                                       index_of(tensor.device));
  const View& view = nb::cast<const View&>(made);
  tensor.data = view.tensor().data;
  tensor.strides = view.tensor().strides;
  return view.array();
}

Stream Framework::stream(Device device) {
  return stream_at(nb::cast<std::uintptr_t>(python_.attr("stream")(index_of(device))));
}

void Framework::finish(Device device) { python_.attr("finish")(index_of(device)); }

void Framework::refuse_read_only(nb::handle out) { python_.attr("refuse_read_only")(out); }

void Framework::mark_written(nb::handle out) { python_.attr("mark_written")(out); }

bool is_known_array(nb::handle object) { return frameworks_by_class().contains(object.type().ptr()); }

Framework& framework_of(ArgumentName name, nb::handle array) {
  auto& by_class = frameworks_by_class();
  static auto& by_python = *new std::map<PyObject*, std::unique_ptr<Framework>>;
  const nb::handle array_class = array.type();
  if (const auto found = by_class.find(array_class.ptr()); found != by_class.end()) return *found->second;

  const nb::object python = nb::module_::import_("kachel._frameworks").attr("framework_of")(name.text(), array);
  if (!by_python.contains(python.ptr())) {
    const bool has_shortcuts = !python.attr("shortcuts").is_none();
    auto made = has_shortcuts ? make_torch_framework(python) : std::make_unique<Framework>(python);
    by_python.try_emplace(python.ptr(), std::move(made));
  }
  // The reference keeps another class from taking this one's address.
  return *(by_class[array_class.inc_ref().ptr()] = by_python.at(python.ptr()).get());
}

}  // namespace kachel::detail::python
