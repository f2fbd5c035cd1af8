// The operators' part of kachel._native.
#pragma once

#include <nanobind/nanobind.h>

namespace kachel::detail::python {

void bind_ops(nanobind::module_& module);

}  // namespace kachel::detail::python
