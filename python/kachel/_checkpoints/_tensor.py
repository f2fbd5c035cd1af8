"""Stored tensors, which are read only when they are needed, and then piece by piece."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from .._plain import Array

# Small beside any layer, and large enough that Python's own time does not count.
_PIECE_BYTES = 128 * 1024


@dataclasses.dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    origin: str  # the file, for messages
    dtype: str  # as NumPy spells it, with ml_dtypes
    shape: tuple[int, ...]
    read_bytes: Callable[[int, int], Array]  # from a start, that many

    @classmethod
    def in_file(cls, name: str, file: Path, dtype: str, shape: Sequence[int], offset: int) -> "Tensor":
        def read_bytes(start: int, count: int) -> Array:
            data = np.fromfile(file, np.uint8, count, offset=offset + start)
            if len(data) != count:
                raise ValueError(f"{file}: it now ends within {name}. Do not change it while it is being loaded")
            return data

        return cls(name, str(file), dtype, tuple(shape), read_bytes)

    def error(self, cause: str) -> ValueError:
        return ValueError(f"{self.origin}: {self.name} {cause}")

    def read(self) -> Array:
        return self._elements(0, math.prod(self.shape)).reshape(self.shape)

    def read_bits(self) -> Array:
        return self.read().view(np.uint8)

    def pieces(self, row_length: int) -> Iterator[tuple[slice, Array]]:
        """The bytes of all elements, as rows of that many elements: which rows, and those."""
        rows = math.prod(self.shape) // row_length if row_length else 0
        step = max(1, _PIECE_BYTES // max(1, row_length * self.numpy_dtype().itemsize))
        for start in range(0, rows, step):
            count = min(step, rows - start)
            piece = self._elements(start * row_length, count * row_length)
            yield slice(start, start + count), piece.view(np.uint8).reshape(count, -1)

    def numpy_dtype(self) -> np.dtype[np.generic]:
        import ml_dtypes

        try:
            dtype: np.dtype[np.generic] = np.dtype(getattr(ml_dtypes, self.dtype, self.dtype))
        except TypeError as error:
            raise self.error(f"has the dtype {self.dtype}, which is not supported") from error
        return dtype

    def _elements(self, start: int, count: int) -> Array:
        dtype = self.numpy_dtype()
        return self.read_bytes(start * dtype.itemsize, count * dtype.itemsize).view(dtype)
