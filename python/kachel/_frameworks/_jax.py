"""JAX, in eager mode.

JAX does not give out the stream that it computes on, and reuses an array's memory in that stream's order alone. So a
call waits for its inputs, runs on the default stream, and waits for that before any of its arrays can be dropped.
"""

from typing import Any

import jax
import jax.numpy as jnp

from .. import _native
from .._devices import CPU
from .._dtypes import element_type, numpy_dtype
from .._native import Type, View
from ._base import Framework, ReadOnlyError

_EAGER_ONLY = "Kachel is eager only: call it outside jax.jit, jax.grad and jax.vmap"


def _jax_device(device: int) -> Any:
    """None if JAX does not have it."""
    try:
        candidates = jax.local_devices(backend="cpu" if device == CPU else "gpu")
    except RuntimeError:
        return None
    return next((each for each in candidates if device in (CPU, each.local_hardware_id)), None)


class Jax(Framework):
    name = "JAX"

    def view(self, name: str, array: Any) -> View:
        if isinstance(array, jax.core.Tracer):
            raise ValueError(f"{name} is being traced by JAX, and {_EAGER_ONLY}")
        type_ = element_type(name, array.dtype)
        if len(array.devices()) != 1:
            raise ValueError(f"{name} is spread over {len(array.devices())} devices: put it on one")
        return View.from_dlpack(array, array.block_until_ready().__dlpack__(), type_)

    def empty(self, shape: tuple[int, ...], type_: Type, device: int) -> View:
        # Nothing else has seen the new array yet, so writing it does not break its immutability.
        return self.view("the result", jnp.zeros(shape, numpy_dtype(type_), device=_jax_device(device)))

    def empty_strided(self, shape: tuple[int, ...], strides: tuple[int, ...], type_: Type, device: int) -> View:
        return self.empty(shape, type_, device)

    def contiguous(self, array: Any) -> Any:
        # Only an array with a custom layout gets here. A flat array has no choice of layout.
        return array.ravel().reshape(array.shape)

    def has_device(self, device: int) -> bool:
        return _jax_device(device) is not None

    def finish(self, device: int) -> None:
        _native.synchronize(device)

    def refuse_read_only(self, out: Any) -> None:
        raise ReadOnlyError.of(out, "a JAX array, which is immutable", "leave it out, and use the result")


FRAMEWORK = Jax()
