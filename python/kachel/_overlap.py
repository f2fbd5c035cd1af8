"""Overlap checks for calls that go through a copy or a loop, where the library never sees the caller's whole arrays."""

from types import SimpleNamespace
from typing import Any

import numpy as np

from ._native import View

# NumPy's search is exact but exponential at worst. Slices of one buffer take a few steps.
_SEARCH_STEPS = 100_000


def refuse_overlap(out: View, **inputs: View | None) -> None:
    if _repeats_elements(out):
        raise ValueError(
            f"out has shape {out.shape} and strides {out.strides}, so its elements overlap: pass a contiguous array"
        )
    for name, view in inputs.items():
        if view is not None and _share_memory(out, view):
            raise ValueError(f"out overlaps {name} in memory: pass another array as out, or leave it out")


def _repeats_elements(view: View) -> bool:
    """False if each dimension steps over all that the finer ones reach, as in any slice or transpose."""
    reach = 0
    for stride, extent in sorted(zip(map(abs, view.strides), view.shape, strict=True)):
        if extent > 1 and stride <= reach and 0 not in view.shape:
            return True
        reach += stride * (extent - 1)
    return False


def _share_memory(a: View, b: View) -> bool:
    if a.device != b.device or 0 in a.shape + b.shape:
        return False
    try:
        return np.shares_memory(_addresses(a), _addresses(b), max_work=_SEARCH_STEPS)  # type: ignore[arg-type, unused-ignore]
    except np.exceptions.TooHardError:
        return True


def _addresses(view: View) -> np.ndarray[Any, Any]:
    """An array at the view's addresses. It may lie on a GPU, so it must never be read."""
    interface = {
        "version": 3,
        "data": (view.address, True),
        "typestr": f"|V{view.element_bytes}",
        "shape": view.shape,
        "strides": tuple(stride * view.element_bytes for stride in view.strides),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
