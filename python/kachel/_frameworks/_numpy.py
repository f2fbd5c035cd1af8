"""NumPy: arrays on the CPU, with bfloat16 and float8 from ml_dtypes."""

from typing import Any

import numpy as np

from .._devices import CPU
from .._dtypes import element_type, numpy_dtype
from .._native import Type, View
from ._base import DLPACK_VERSION, Framework, ReadOnlyError


class NumPy(Framework):
    name = "NumPy"

    def view(self, name: str, array: Any) -> View:
        type_ = element_type(name, array.dtype)
        if not array.dtype.isnative:
            raise ValueError(f"{name} has the byte order {array.dtype.byteorder!r}: convert it to the native one")
        if not array.flags.aligned:
            raise ValueError(f"{name} has elements that are not aligned to their size: pass {name}.copy()")
        # NumPy's DLPack export knows no bfloat16 or float8.
        bits = np.asarray(array).view(f"u{array.itemsize}")
        return View.from_dlpack(array, bits.__dlpack__(max_version=DLPACK_VERSION), type_)

    def empty(self, shape: tuple[int, ...], type_: Type, device: int) -> View:
        array = np.empty(shape, numpy_dtype(type_))
        return View(array, array.ctypes.data, type_, CPU, shape, None)

    def contiguous(self, array: Any) -> Any:
        return np.ascontiguousarray(array)

    def has_device(self, device: int) -> bool:
        return device == CPU

    def refuse_class(self, name: str, array_class: type) -> None:
        if issubclass(array_class, np.ma.MaskedArray):
            raise TypeError(f"{name} is a masked array, and its mask would be ignored: pass {name}.filled(0)")

    def refuse_read_only(self, out: Any) -> None:
        if not out.flags.writeable:
            raise ReadOnlyError.of(out, "read-only", "pass a writable array, or leave it out")


FRAMEWORK = NumPy()
