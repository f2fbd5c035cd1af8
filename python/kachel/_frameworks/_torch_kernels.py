"""One custom operator of PyTorch launches all kernels of users' own, so that torch.compile keeps them in its graph."""

from collections.abc import Sequence
from typing import Any

import torch

from .._kernel import KERNELS
from ._torch import FRAMEWORK

# These are the operator's lists, by the role of an array and the kind of a number.
_LISTS = {"input": 0, "updated": 1, "integer": 2, "flag": 2, "float": 3}

_library = torch.library.Library("kachel", "FRAGMENT")


@torch.compiler.assume_constant_result
def _parameters(key: str, device: int) -> tuple[tuple[str, str], ...]:
    """Gives each parameter's name and its key in _LISTS. A graph must know what the kernel writes, so this compiles."""
    if key not in KERNELS:
        raise RuntimeError(f"the graph launches {key}: call kachel.kernel with its source and constants first")
    parameters = KERNELS[key]._operator_on(device).parameters
    return tuple((each.name, each.kind if each.role == "value" else each.role) for each in parameters)


@torch.compiler.disable
def _launch_untraced(key: str, values: tuple[Any, ...]) -> None:
    KERNELS[key]._launch(values)


def launch_in_graph(key: str, values: tuple[Any, ...]) -> None:
    """torch.compile traces this function in the place of the extension's `run`."""
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    if not tensors:
        _launch_untraced(key, values)
        return
    device = tensors[0].device
    lists: list[list[Any]] = [[], [], [], []]
    for (name, kind), value in zip(_parameters(key, -1 if device.type == "cpu" else device.index), values, strict=True):
        if isinstance(value, torch.Tensor):
            FRAMEWORK.refuse_gradient(name, value)
        lists[_LISTS[kind]].append(int(bool(value)) if kind == "flag" else value)
    torch.ops.kachel.own_kernel.default(key, *lists)


def _launch(key: str, *lists: Sequence[Any]) -> None:
    items = [iter(each) for each in lists]
    parameters = _parameters(key, lists[_LISTS["updated"]][0].get_device())
    KERNELS[key]._launch(tuple(next(items[_LISTS[kind]]) for _, kind in parameters))


_library.define(
    "own_kernel(str key, Tensor[] inputs, Tensor(a!)[] outputs, SymInt[] integers, float[] floats) -> ()",
    tags=[torch.Tag.pt2_compliant_tag],
)
_library.impl("own_kernel", _launch, "CompositeExplicitAutograd")
torch.library.register_fake("kachel::own_kernel", lambda *_: None, lib=_library)
