"""Finds the modules of a model that use transformers' experts interface, and makes their replacements."""

import copy
from collections.abc import Callable
from typing import Any

import torch

from .._join import stack
from .._weight import PackedWeight
from . import _model
from ._experts import Experts
from ._float_experts import BIAS_OF, WEIGHTS, FloatLayout
from ._gates import OwnGate, OwnNorm, fused_name

_INTERFACE = "transformers.integrations.moe"


def uses_interface(module: Any) -> bool:
    """Then its flags and its gate say all that it computes. A subclass with a forward of its own has left it."""
    return getattr(type(module).forward, "__globals__", {}).get("__name__") == _INTERFACE


def layout_of(module: Any) -> FloatLayout:
    """For float experts and packed ones."""
    if isinstance(module, Experts):
        return module._layout
    gated = getattr(module, "has_gate", True)
    return FloatLayout(gated, module.is_transposed, gated and not getattr(module, "is_concatenated", True))


def float_tensors(module: Any) -> dict[str, Any]:
    """The weights, and the biases if it has any, by their names in `Experts`."""
    names = [*WEIGHTS, *(BIAS_OF.values() if module.has_bias else ())]
    return {name: module._parameters.get(layout_of(module).float_name(name)) for name in names}


def shapes_of(module: Any) -> dict[str, tuple[int, ...]]:
    """Those of the tensors that it has, or will have, as an `Experts`."""
    if isinstance(module, Experts):
        held = {name: getattr(module, name) for name in (*WEIGHTS, *BIAS_OF.values())}
        return {name: tuple(each.shape) for name, each in held.items() if each is not None}
    return {name: tuple(layout_of(module).as_rows(each).shape) for name, each in float_tensors(module).items()}


def why_not_replaceable(module: Any) -> str | None:
    """None for float experts whose class computes what an `Experts` does."""
    kind = type(module).__name__
    if not uses_interface(module):
        return f"{kind} does not use the experts interface of transformers"
    tensors = float_tensors(module)
    if {*module._parameters, *module._buffers} != set(map(layout_of(module).float_name, tensors)):
        return f"this {kind} holds other tensors than its weights and biases"
    if not all(_model.is_plain_dense(each) and each.element_size() > 1 for each in tensors.values()):
        return f"the weights of this {kind} are not plain dense tensors"
    shapes = shapes_of(module)
    if any(len(shapes[name]) != 3 for name in WEIGHTS) or not shapes["w1"][0] == shapes["w2"][0] > 0:
        return f"the weights of this {kind} do not have one matrix each for every expert"
    if shapes["w1"][1] != shapes["w2"][2] * (1 + layout_of(module).gated):
        return f"the first weight of this {kind} does not give the inputs of the second"
    return None


def check_replaceable(name: str, module: Any, advice: str) -> None:
    _model.check_replaceable(name, module, advice, why_not_replaceable)


def pack_experts(layout: FloatLayout, name: str, values: Any, packer: Callable[..., PackedWeight]) -> PackedWeight:
    """Packs a float weight one expert at a time. `packer` takes a matrix, which it may move, and `gated`."""
    gated = layout.gated and name == "w1"
    return stack([packer(layout.gate_first(name, each, 0), gated=gated) for each in layout.as_rows(values.detach())])


def packed_like(dense: Any, w1: PackedWeight, w2: PackedWeight) -> Experts:
    """A module with the dense one's biases, gate, norm, mode, hooks and attributes."""
    layout, tensors, shell = layout_of(dense), float_tensors(dense), _without_tensors(dense)
    bias1, gate = tensors.get("bias1"), OwnGate(shell, layout)
    if bias1 is not None and layout.reorders("bias1"):
        bias1 = torch.nn.Parameter(layout.gate_first("bias1", bias1.detach(), -1), bias1.requires_grad)
    norm = OwnNorm(shell) if getattr(dense, "has_post_expert_norm", False) else None
    layer = Experts(w1, w2, bias1, tensors.get("bias2"), activation=fused_name(gate, w1.shape[1]) or gate, norm=norm)
    layer._layout = layout
    # The model's own methods find whatever children the replacement has, and those keep their names.
    layer._modules.update(dense._modules)
    shell._modules = layer._modules
    _model.take_over(layer, dense)
    return layer


def tied_like(model: Any, names: list[str], w1: PackedWeight, w2: PackedWeight) -> dict[str, Experts]:
    """The replacements of modules that share their weights."""
    by_module = {dense: packed_like(dense, w1, w2) for dense in dict.fromkeys(map(model.get_submodule, names))}
    first, *others = by_module.values()
    for layer in others:
        layer._store1, layer._store2 = first._stores
    return {name: by_module[model.get_submodule(name)] for name in names}


def _without_tensors(dense: Any) -> Any:
    shell = copy.copy(dense)
    shell._parameters = {}
    # What accelerate has set on the module would keep the float weights alive.
    for name in ("forward", "_old_forward", "_hf_hook"):
        vars(shell).pop(name, None)
    return shell
