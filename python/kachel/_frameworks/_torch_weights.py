"""Packed weights as arguments of PyTorch's operators, which take only tensors and plain values.

A weight goes as the tensor of its packed bytes, and a text with its form. That makes it an input of the compiled graph:
layers of one form share their code, and a CUDA graph notices when the memory is another.
"""

import weakref
from typing import Any, NamedTuple

import torch

from .. import _native
from .._native import Format
from ._torch import FRAMEWORK


class Registered(NamedTuple):
    packed: _native.Weight
    form: str
    tensor: weakref.ref[Any]


_by_address: dict[int, Registered] = {}


def tensor_and_form(packed: _native.Weight) -> tuple[Any, str]:
    """A weight has one tensor, which keeps it alive, and whose version counts its updates."""
    with torch.inference_mode(False):  # or it would have no version
        memory = packed.memory_as_tensor()
    address = memory.data_ptr()
    if (known := _by_address.get(address)) is not None and (first := known.tensor()) is not None:
        return first, known.form
    # This is what torch._dynamo.mark_static_address sets. A CUDA graph then uses the bytes where they lie.
    memory._dynamo_static_input_type = "unguarded"
    info = packed.info
    flags = int(info.gated), int(info.two_level)
    form = " ".join(map(str, (_native.layout_of(packed), info.format.name, *flags, *info.shape)))
    _by_address[address] = Registered(packed, form, weakref.ref(memory, lambda _: _by_address.pop(address, None)))
    return memory, form


def info_in(form: str) -> _native.WeightInfo:
    _, format, gated, two_level, *shape = form.split()
    return _native.weight_info(Format[format], [int(extent) for extent in shape], gated == "1", two_level == "1")


def find_packed(memory: Any) -> _native.Weight | None:
    known = _by_address.get(memory.data_ptr())
    return None if known is None else known.packed


def packed_in(memory: Any) -> _native.Weight:
    packed = find_packed(memory)
    if packed is None:
        raise _copied_apart()
    return packed


def packed_in_copy(memory: Any, form: str) -> _native.Weight:
    """PyTorch may copy any input of an operator. The bytes say all that a weight of the same form leaves open."""
    view = FRAMEWORK.view("w", memory)
    for known in list(_by_address.values()):
        if known.form == form and known.packed.device == view.device:
            return _native.weight_at(view, known.packed, FRAMEWORK.stream(view.device))
    raise _copied_apart()


def _copied_apart() -> RuntimeError:
    return RuntimeError(
        "this layer's buffer was copied apart from its packed weight, and a copy is no weight: move a "
        "kachel.nn.Linear with .to(), copy it with copy.deepcopy, and do not offload its buffer"
    )
