"""What Kachel needs of an array library. A device is a GPU's index or CPU, and `name` is the argument's."""

import math
from abc import ABC, abstractmethod
from typing import Any

from .._native import Type, View

DLPACK_VERSION = (1, 0)


class Framework(ABC):
    name: str

    @abstractmethod
    def view(self, name: str, array: Any) -> View:
        """The array's own memory, fit to be used on `stream`. Raises ValueError if that does not hold its values."""

    @abstractmethod
    def empty(self, shape: tuple[int, ...], type_: Type, device: int) -> View:
        """A new dense array from the framework's allocator, fit to be written on `stream`."""

    def empty_by_columns(self, shape: tuple[int, ...], type_: Type, device: int) -> View:
        """The same with the last dimension the slowest, where the framework has such arrays."""
        columns = self.empty((shape[-1], math.prod(shape[:-1])), type_, device)
        return self.view("the result", columns.array.T.reshape(shape))

    @abstractmethod
    def contiguous(self, array: Any) -> Any:
        """The same values, dense and in row-major order."""

    @abstractmethod
    def has_device(self, device: int) -> bool:
        """Whether the framework can make arrays there."""

    def assign(self, out: Any, values: Any) -> None:
        out[...] = values

    def current_gpu(self) -> int:
        """What "cuda" means without an index."""
        return 0

    def stream(self, device: int) -> int:
        """The address of the stream that work on this device goes to."""
        return 0

    def finish(self, device: int) -> None:
        """Makes the work just put on `stream` precede whatever the framework does next."""

    def mark_written(self, out: Any) -> None:
        """Tells the framework that the array has changed behind its back."""

    def refuse_class(self, name: str, array_class: type) -> None:
        """Raises TypeError for a subclass whose values are not simply those in its memory."""

    def refuse_gradient(self, name: str, array: Any) -> None:
        """Raises ValueError if the caller expects derivatives to flow through the array."""

    def refuse_read_only(self, out: Any) -> None:
        """Raises ValueError if the array must not be written."""
