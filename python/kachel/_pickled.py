"""A packed weight for pickle. It goes in the stored form, since the packed order belongs to a device and a release."""

import importlib
from typing import Any

import numpy as np

from . import _native
from ._checkpoints import _stored
from ._checkpoints._tensor import Tensor
from ._devices import parse_device
from ._frameworks import Framework
from ._plain import Array
from ._weight import PackedWeight

_LAYER = "weight"


def state_of(w: PackedWeight) -> dict[str, Any]:
    parts = _stored.encode(w._plain())
    return {
        "parts": {part: (array.dtype.name, array.shape, array.tobytes()) for part, array in parts.items()},
        "framework": type(w._origin).__module__,
        # An empty tensor names a layer's device, so that the map_location of torch.load moves it with the bias.
        "device": w.device if w._tensor is None else w._tensor.new_empty(0),
    }


def restore(state: dict[str, Any]) -> tuple[_native.Weight, Framework]:
    framework = importlib.import_module(state["framework"]).FRAMEWORK
    device = parse_device(getattr(state["device"], "device", state["device"]), framework.current_gpu)
    tensors = [_as_stored(f"{_LAYER}.{part}", *form) for part, form in state["parts"].items()]
    layer = _stored.Stored().layers({tensor.name: tensor for tensor in tensors})[_LAYER]
    return layer.pack(framework, device)._packed, framework


def _as_stored(name: str, dtype: str, shape: tuple[int, ...], data: bytes) -> Tensor:
    def read_bytes(start: int, count: int) -> Array:
        return np.frombuffer(data, np.uint8)[start : start + count].copy()

    return Tensor(name, "the pickle", dtype, shape, read_bytes)
