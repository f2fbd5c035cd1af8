// Lets Python's signal handlers run during a long call, so that Ctrl-C raises KeyboardInterrupt there.
#pragma once

#include <nanobind/nanobind.h>

#include "base/interrupt.hpp"

namespace kachel::detail::python {

inline void handle_signals_during_calls() {
  set_interrupt_hook([] {
    const nanobind::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) throw nanobind::python_error();
  });
}

}  // namespace kachel::detail::python
