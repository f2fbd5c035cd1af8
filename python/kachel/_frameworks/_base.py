"""What Kachel needs of an array library. A device is a GPU's index or CPU, and `name` is the argument's."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from .._native import Operator, Type, View

DLPACK_VERSION = (1, 0)


class ReadOnlyError(ValueError):
    """The extension passes no name with an array that it is to write, so the message says "out" until it is renamed."""

    array: Any = None
    cause = ""

    @classmethod
    def of(cls, array: Any, cause: str, advice: str) -> "ReadOnlyError":
        error = cls(f"out is {cause}: {advice}")
        error.array, error.cause = array, cause
        return error

    def rename(self, operator: Operator, arguments: Sequence[Any]) -> None:
        """An operator's other outputs are all called "out"."""
        parameters = [each for each in operator.parameters if each.role != "result"]
        for parameter, argument in zip(parameters, arguments, strict=False):
            if argument is self.array and parameter.role == "updated":
                self.args = (f"{parameter.name} is {self.cause}, and the call writes to it: pass a writable array",)


class Framework(ABC):
    name: str
    shortcuts: Any = None  # what the extension needs to do the common cases without these methods

    @abstractmethod
    def view(self, name: str, array: Any) -> View:
        """The array's own memory, fit to be used on `stream`. Raises ValueError if that does not hold its values."""

    @abstractmethod
    def empty(self, shape: tuple[int, ...], type_: Type, device: int) -> View:
        """A new dense array from the framework's allocator, fit to be written on `stream`."""

    def empty_strided(self, shape: tuple[int, ...], strides: tuple[int, ...], type_: Type, device: int) -> View:
        """The same with its dimensions in memory as these strides order them, where the framework has such arrays."""
        order = sorted(range(len(shape)), key=lambda dim: -strides[dim])
        dense = self.empty(tuple(shape[dim] for dim in order), type_, device)
        if order == sorted(order):
            return dense
        return self.view("the result", dense.array.transpose([order.index(dim) for dim in range(len(shape))]))

    def empty_result(self, shape: tuple[int, ...], strides: tuple[int, ...], type_: Type, device: int) -> View:
        """Where the framework lacks a float8 type, the array holds its bits as uint8."""
        if type_ in (Type.fp8, Type.bf8):
            with contextlib.suppress(RuntimeError, TypeError, ValueError):  # any other failure comes again below
                return self.empty_strided(shape, strides, type_, device)
            type_ = Type.uint8
        return self.empty_strided(shape, strides, type_, device)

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
        """Raises ReadOnlyError if the array must not be written."""
