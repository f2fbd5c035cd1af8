"""Memory and the order of work on one device."""

import math
from typing import Any

import numpy as np

from . import _native
from ._devices import CPU
from ._dtypes import element_type, numpy_dtype
from ._frameworks import NUMPY, Framework
from ._native import Type, View


class Place:
    """A device as a framework sees it. Where that has no arrays, memory is the driver's and the stream the default."""

    def __init__(self, framework: Framework, device: int) -> None:
        self.device = device
        self.framework = framework if framework.has_device(device) else NUMPY if device == CPU else None
        self.stream = self.framework.stream(device) if self.framework else 0

    def empty(self, shape: tuple[int, ...], type_: Type) -> View:
        if self.framework:
            return self.framework.empty(shape, type_, self.device)
        owner, address = _native.allocate(math.prod(shape) * numpy_dtype(type_).itemsize, self.device)
        return View(owner, address, type_, self.device, shape, None)

    def allocate(self, size: int) -> View:
        return self.empty((size,), Type.uint8)

    def begin(self) -> None:
        """Without a current stream, the work that matters may be on any."""
        if not self.framework:
            _native.synchronize(self.device)

    def finish(self) -> None:
        if self.framework:
            self.framework.finish(self.device)
        else:
            _native.synchronize(self.device)

    def upload(self, name: str, array: np.ndarray[Any, Any]) -> View:
        """The array's values on this device. On the CPU they are not copied."""
        if self.device == CPU:
            return NUMPY.view(name, array)
        # A transposed array goes as it lies, which spares the host a copy.
        dense = array if array.flags.f_contiguous else np.ascontiguousarray(array)
        memory = self.allocate(dense.nbytes)
        _native.upload(memory, dense.ctypes.data, dense.nbytes, self.stream)
        strides = [stride // dense.itemsize for stride in dense.strides]
        return View(memory, memory.address, element_type(name, dense.dtype), self.device, dense.shape, strides)

    def download(self, dense: View) -> np.ndarray[Any, Any]:
        """What `empty` has made, in host memory. An array of NumPy is not copied."""
        array: np.ndarray[Any, Any] = (
            dense.array if self.framework is NUMPY else np.empty(dense.shape, numpy_dtype(dense.type))
        )
        if array is not dense.array:
            _native.download(array.ctypes.data, dense, array.nbytes, self.stream)
        return array
