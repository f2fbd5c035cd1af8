// What the files of the extension share.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <optional>
#include <string_view>

#include "python/view.hpp"

namespace kachel::detail::python {

using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

inline void* pointer_at(std::uintptr_t address) {
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr): frameworks give it as an integer
}

inline Stream stream_at(std::uintptr_t address) { return pointer_at(address); }

/// Python's None arrives as a null pointer.
inline std::optional<ConstVector> optional_vector(std::string_view name, const View* view) {
  if (view == nullptr) return std::nullopt;
  return view->as_vector(name);
}

void bind_weight(nb::module_& module);
void bind_weight_forms(nb::module_& module);
void bind_table(nb::module_& module);
void bind_call(nb::module_& module);
void bind_own_kernel(nb::module_& module);

}  // namespace kachel::detail::python
