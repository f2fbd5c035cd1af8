"""Kernels of one's own, written in the tile layer."""

import hashlib
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from . import _native
from ._call import is_in_graph, outside_graphs
from ._frameworks._base import ReadOnlyError
from ._kernel_source import KernelSource
from ._native import CompileError, Finding

_SCALARS = (int, float, np.generic)

# A graph names a kernel by its key, which depends on nothing but its text. Compiled kernels are never unloaded.
KERNELS: dict[str, "Kernel"] = {}


class Resources(NamedTuple):
    """What a GPU's compiler reports of a thread. `notes` tell of a serialised wgmma or an ignored setmaxnreg."""

    registers: int
    spill_bytes: int
    stack_frame_bytes: int
    notes: list[str]


class Kernel:
    """What `kachel.kernel` returns. It compiles for each target at its first call there."""

    def __init__(self, name: str, source: KernelSource) -> None:
        self.name = name
        self.arguments = tuple(source.members)
        self._source = source
        self._key = f"{name}:{hashlib.sha256(source.text.encode()).hexdigest()}"
        twin = KERNELS.get(self._key)
        self._native: _native.OwnKernel = (
            _native.OwnKernel(source.symbol, source.text, source.members) if twin is None else twin._native
        )
        KERNELS[self._key] = self

    def __repr__(self) -> str:
        return f"<kachel kernel {self.name}({', '.join(self.arguments)})>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Kernel, (self.name, self._source)

    def __call__(
        self,
        /,
        *arguments: Any,
        blocks: int,
        cluster: int = 1,
        shared_bytes: int = 0,
        overlap: bool = False,
        persistent: bool = False,
        **named: Any,
    ) -> None:
        """Launches the kernel on the arrays' device, in their framework's current stream.

        Args:
            arguments: an array or a number for each member of the class's Arguments, in order or by name.
            blocks: how many blocks to start.
            cluster: the blocks in a cluster, which need sm90.
            shared_bytes: a block's shared memory. With 0 it is the class's kSharedBytes, if it has one.
            overlap: makes a programmatic dependent launch. The kernel must call wait_for_previous_kernel().
            persistent: starts no more blocks than the device holds at once.
        """
        if named or len(arguments) != len(self.arguments):
            arguments = self._in_order(arguments, named)
        values = (*arguments, blocks, cluster, shared_bytes, overlap, persistent)
        if is_in_graph():
            from ._frameworks._torch_kernels import launch_in_graph

            launch_in_graph(self._key, values)
        else:
            self._launch(values)

    def resources(self, gpu: str) -> Resources:
        """Compiles for a GPU such as "sm_90a", "sm_80" or "gfx942", which this machine need not have."""
        try:
            return Resources(*self._native.resources(gpu))
        except CompileError as error:
            raise CompileError(self._source.explain_compile_error(str(error))) from None

    def _in_order(self, arguments: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, ...]:
        rest = self.arguments[len(arguments) :]
        if len(arguments) > len(self.arguments) or sorted(rest) != sorted(named):
            given = f"{len(arguments)} by position" + (f", and {', '.join(named)} by name" if named else "")
            raise TypeError(f"{self.name} takes ({', '.join(self.arguments)}), and got {given}")
        return (*arguments, *[named[name] for name in rest])

    def _operator_on(self, device: int) -> _native.Operator:
        try:
            return self._native.operator_on(device)
        except CompileError as error:
            raise CompileError(self._source.explain_compile_error(str(error))) from None

    def _device_of(self, values: tuple[Any, ...]) -> int:
        for name, value in zip(self.arguments, values, strict=False):
            if not isinstance(value, _SCALARS):
                return _native.device_of(name, value)
        raise TypeError(f"{self.name} got no array, and so has no device: pass one for each array that it declares")

    def _launch(self, values: tuple[Any, ...]) -> None:
        operator = self._operator_on(self._device_of(values))
        try:
            _native.run(operator, values, "")
        except ReadOnlyError as error:
            error.rename(operator, values)
            raise
        except Finding as finding:
            raise Finding(self._source.explain_finding(str(finding))) from None


@outside_graphs
def kernel(source: str | os.PathLike[str], name: str, /, **constants: Any) -> Kernel:
    """Makes a kernel class of the tile layer callable with arrays and numbers.

    CPU arrays run on the simulator, under the checker, and a fault raises `Finding`. GPU arrays run on their GPU.

    Args:
        source: C++ text, or the `pathlib.Path` of a file. It may include Kachel's device headers, and no others.
        name: the class. Its Arguments declare each array as an InArray, OutArray, InMap or OutMap.
        constants: integers, floats, bools and dtypes, each of which becomes a constexpr value ahead of the source.
    """
    if isinstance(source, os.PathLike):
        return Kernel(name, KernelSource(Path(source).read_text(encoding="utf-8-sig"), str(source), name, constants))
    if not isinstance(source, str):
        raise TypeError(f"source is of type {type(source).__name__}: pass C++ text, or a pathlib.Path")
    return Kernel(name, KernelSource(source, None, name, constants))
